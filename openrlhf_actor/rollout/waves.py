"""Splits a request into waves of rows that fit in memory."""

from dataclasses import dataclass

import numpy as np
import psutil
import torch

from ..layout.batch import Indices
from .request import Request

MAX_ROWS = 2048  # more are no faster for each token
PREFILL_TOKENS = 16384
_USABLE = 0.85  # of free memory; the rest is left for fragmentation and workspaces


def free_bytes(device: torch.device) -> int:
    """What this process may plan to allocate on `device`."""
    if device.type != "cuda":
        return int(_USABLE * psutil.virtual_memory().available)
    free, total = torch.cuda.mem_get_info(device)
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, active, split = (
        stats[f"{kind}_bytes"]["all"]["current"] for kind in ("reserved", "active", "inactive_split")
    )
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total
    return int(_USABLE * (min(free + reserved, allowed) - active - split))


def check_results_fit(request: Request, rows: int, device: torch.device) -> None:
    """Raises if there is no room for what `Draws` records, which waves do not make smaller."""
    column = rows * (28 + 8 * request.support_width)
    if (room := free_bytes(device) // column) < request.max_new_tokens:
        fix = f"pass max_new_tokens={room} or fewer, or fewer rows" if room > 0 else "pass fewer rows"
        raise ValueError(
            f"{rows} responses of max_new_tokens={request.max_new_tokens} need "
            f"{column * request.max_new_tokens / 2**20:,.1f} MiB of memory for the results alone; {fix}."
        )


@dataclass(frozen=True)
class Costs:
    """The bytes that a request takes."""

    slot: int  # in the cache, for each token of a prompt or a response
    token: int  # in one layer's activations, for each token of a forward
    row: int  # in logits, sampling and a hybrid model's states
    new_tokens: int

    def of(self, lengths: Indices, n: int) -> int:
        """For prompts of these `lengths` with `n` responses each, in one wave."""
        prefill = max(min(PREFILL_TOKENS, int(lengths.sum())), int(lengths.max())) * self.token
        return prefill + int(lengths.sum()) * self.slot + len(lengths) * n * self._response

    @property
    def _response(self) -> int:
        return self.row + self.token + self.new_tokens * self.slot

    def why_too_large(self, longest: int, budget: int) -> str | None:
        """Why not even one response to a prompt of `longest` tokens fits, and what would."""
        if (needed := self.of(np.array([longest]), 1)) <= budget:
            return None
        room = self.new_tokens + (budget - needed) // self.slot
        tokens = (budget - self.row - self.token - self.slot) // (self.slot + self.token)
        if room >= 1:
            fix = f"pass max_new_tokens={room} or fewer"
        else:
            fix = f"a prompt of {tokens} tokens would leave room for one more" if tokens >= 1 else "free some"
        return (
            f"One response of max_new_tokens={self.new_tokens} to a prompt of {longest} tokens needs "
            f"{needed / 2**20:,.1f} MiB of memory, and {max(budget, 0) / 2**20:,.1f} MiB can be used; {fix}."
        )

    def plan(self, lengths: Indices, n: int, budget: int) -> tuple[list[Indices], int]:
        """The rows of each wave, and the most tokens in one forward of its prefill."""
        longest = int(lengths.max())
        spare = budget - self.of(np.array([longest]), 1)
        prefill = max(longest, min(PREFILL_TOKENS, int(lengths.sum()), spare // 4 // self.token))
        budget -= prefill * self.token
        prompt_bytes = np.repeat(lengths * self.slot, n)
        rows = np.arange(len(prompt_bytes))
        running = np.cumsum(self._response + prompt_bytes * (rows % n == 0))
        waves, start = [], 0
        while start < len(rows):
            # A wave that starts among a prompt's responses stores that prompt again.
            spent = running[start] - self._response - prompt_bytes[start]
            stop = min(start + MAX_ROWS, max(start + 1, int(np.searchsorted(running, spent + budget, "right"))))
            waves.append(rows[start:stop])
            start = stop
        return waves, prefill
