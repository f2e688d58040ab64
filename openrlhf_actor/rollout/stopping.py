"""Finds where responses end. It runs on the host, and may be some steps behind the device."""

from typing import Any

import numpy as np

from ..layout.batch import Indices
from .request import Request


class Stops:
    """The length of each response: through its first EOS, or the token that completes a stop string."""

    def __init__(self, request: Request, eos: list[int], last_tokens: Indices, progress: Any) -> None:
        """`last_tokens` (rows,) are those of the prompts. `progress` is a bar over rows times `max_new_tokens`."""
        self._limit, self._eos, self._progress = int(request.max_new_tokens), eos, progress
        self._strings, self._tokenizer = request.strings, request.tokenizer
        # A token holds at least one byte, so a stop string spans no more tokens than this.
        self._reach = max((len(text.encode()) for text in self._strings), default=0)
        self._history = np.zeros((len(last_tokens), 1 + self._limit if self._strings else 1), np.int64)
        self._history[:, 0] = last_tokens
        self.lengths = np.zeros(len(last_tokens), np.int64)  # so far
        self.finished = np.zeros(len(last_tokens), bool)

    def read(self, rows: Indices, start: int, tokens: Indices) -> None:
        """Takes in the `tokens` (len(rows), K) that `rows` have from column `start` on."""
        live = ~self.finished[rows]
        rows, tokens, stop = rows[live], tokens[live], start + tokens.shape[1]
        ends = np.isin(tokens, self._eos)
        if self._strings:
            self._history[rows, 1 + start : 1 + stop] = tokens
            for index, row in enumerate(rows):
                if self._has_string(row, start, stop):
                    first = next(end for end in range(start + 1, stop + 1) if self._has_string(row, start, end))
                    ends[index, first - start - 1] = True
        ends[:, -1] |= stop == self._limit
        ended = ends.any(1)
        self._progress.update(int((np.where(ended, self._limit, stop) - self.lengths[rows]).sum()))
        self.lengths[rows], self.finished[rows] = np.where(ended, start + 1 + ends.argmax(1), stop), ended

    def restart(self, rows: Indices) -> None:
        """Forgets what `rows` have sampled."""
        self._progress.update(-int(np.where(self.finished[rows], self._limit, self.lengths[rows]).sum()))
        self.lengths[rows], self.finished[rows] = 0, False

    def _has_string(self, row: int, start: int, stop: int) -> bool:
        """Whether the response's first `stop` tokens hold a stop string, given that its first `start` do not."""
        # One more token goes in front, or a tokenizer might drop the space that the first one starts with.
        tokens = self._history[row, max(0, start - self._reach) : 1 + stop].tolist()
        text = self._text(tokens)
        if not any(string in text for string in self._strings):
            return False
        text = text.removeprefix(self._text(tokens[:1]))
        return any(string in text for string in self._strings)

    def _text(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)
