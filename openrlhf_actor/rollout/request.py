"""One call of `Actor.generate`: what it asks for, and whether the model can serve it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..checks import check_count, check_flag, check_positive, check_token_ids
from ..hf.structure import model_name, text_config
from ..hf.unwrap import base_model
from ..layout import Batch, read_batch
from ..layout.batch import ranges
from ..probe import Capabilities


@dataclass(frozen=True)
class Request:
    max_new_tokens: int
    n: int
    do_sample: bool
    temperature: float
    top_k: int | None
    top_p: float | None
    eos_token_id: int | Sequence[int] | Tensor | None
    pad_token_id: int | None
    pad_to_max: bool
    min_p: float | None
    suppress_tokens: Sequence[int] | Tensor | None
    stop_strings: str | Sequence[str] | None
    tokenizer: Any
    generator: torch.Generator | None
    return_support: bool
    return_routed_experts: bool
    progress: bool
    policy_temperature: float  # the Actor's own

    @property
    def suppressed(self) -> list[int]:
        given = [] if self.suppress_tokens is None else _listed(self.suppress_tokens)
        return [check_count("suppress_tokens", token) for token in given]

    @property
    def strings(self) -> list[str]:
        return [] if self.stop_strings is None else _listed(self.stop_strings)

    @property
    def support_width(self) -> int:
        return int(self.top_k or 0) if self.return_support else 0

    def check(self, capabilities: Capabilities) -> None:
        check_count("max_new_tokens", self.max_new_tokens, 1)
        check_count("n", self.n, 1)
        for name in "do_sample", "pad_to_max", "return_support", "return_routed_experts", "progress":
            check_flag(name, getattr(self, name))
        if self.temperature == 0:
            raise ValueError("temperature=0 is not a distribution; for greedy decoding pass do_sample=False instead.")
        check_positive("temperature", self.temperature)
        if isinstance(self.top_k, Integral) and self.top_k < 1:
            raise ValueError(f"top_k={self.top_k!r} keeps no token; pass at least 1, or None to keep them all.")
        if self.top_k is not None:
            check_count("top_k", self.top_k, 1)
        if self.top_p is not None and check_positive("top_p", self.top_p) > 1:
            raise ValueError(f"top_p={self.top_p!r} is out of range; pass a probability above 0, or None.")
        if self.pad_token_id is not None:
            check_count("pad_token_id", self.pad_token_id)
        if self.min_p not in (None, 0) and check_positive("min_p", self.min_p) > 1:
            raise ValueError(f"min_p={self.min_p!r} is out of range; pass a share of the top probability, 0 to 1.")
        if self.return_support and self.top_k is None:
            raise ValueError("return_support=True needs a bound on the ids that a token is drawn from; pass top_k too.")
        if self.generator is not None and not isinstance(self.generator, torch.Generator):
            raise TypeError(f"generator={self.generator!r} is no generator; pass a torch.Generator, or None.")
        if not all(isinstance(text, str) and text for text in self.strings):
            raise ValueError(f"stop_strings={self.stop_strings!r} is not usable; pass strings that are not empty.")
        if self.strings and not callable(getattr(self.tokenizer, "decode", None)):
            raise ValueError("stop_strings are looked for in decoded text; pass the model's tokenizer as tokenizer.")
        if (limit := capabilities.limits.labels) is not None:
            if (highest := max(self.suppressed, default=0)) >= limit:
                raise ValueError(
                    f"suppress_tokens holds {highest}, outside the model's vocabulary of {limit}; "
                    "take the ids from the model's own tokenizer."
                )
            if len(set(self.suppressed)) == limit:
                raise ValueError("suppress_tokens holds the whole vocabulary; leave a token to sample.")

    def special_tokens(self, capabilities: Capabilities) -> tuple[list[int], int]:
        """The ids that end a response, and the id of padding."""
        given = self.eos_token_id
        eos = _declared(capabilities, "eos_token_id")
        if given is not None:
            eos = [check_count("eos_token_id", token) for token in _listed(given)]
            if (limit := capabilities.limits.labels) is not None and max(eos, default=0) >= limit:
                raise ValueError(
                    f"eos_token_id={given!r} is outside the model's vocabulary of {limit}, so nothing would stop; "
                    "take it from the model's own tokenizer."
                )
        if self.pad_token_id is not None:
            return eos, int(self.pad_token_id)
        return eos, [*_declared(capabilities, "pad_token_id"), *eos, 0][0]

    def prompts(self, input_ids: Tensor, attention_mask: Tensor | None, capabilities: Capabilities) -> Batch:
        """The prompts' real tokens, with one sample for each row."""
        check_token_ids("input_ids", input_ids)
        try:
            batch = read_batch(input_ids, attention_mask, limits=replace(capabilities.limits, labels=None))
        except ValueError as error:  # worded for forward
            message = str(error).replace("sequences", "input_ids")
            raise ValueError(message.removesuffix(" Give sample boundaries in packed_seq_lens.")) from None
        (rows, width), lengths = batch.shape, batch.lengths
        if len(lengths) < rows:
            empty = np.setdiff1d(np.arange(rows), batch.batch_index // width)[0]
            raise ValueError(f"attention_mask leaves row {empty} with no token to continue; give it one, such as BOS.")
        _check_room(capabilities, int(lengths.min()), int(lengths.max()), self.max_new_tokens)
        return batch


def left_padded(prompts: Batch, n: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Token ids and a bool mask, both (B * n, P), with each row's real tokens moved to its end."""
    (rows, width), lengths = prompts.shape, prompts.lengths
    ids, mask = np.zeros((rows, width), np.int64), np.zeros((rows, width), bool)
    columns = ranges(np.arange(1, rows + 1) * width - lengths, lengths)
    ids.reshape(-1)[columns], mask.reshape(-1)[columns] = prompts.tokens, True
    placed = [torch.from_numpy(array).to(device).repeat_interleave(n, 0) for array in (ids, mask)]
    return placed[0], placed[1]


def _listed(ids: Any) -> list[Any]:
    ids = ids.tolist() if isinstance(ids, Tensor | np.ndarray) else ids
    return list(ids) if isinstance(ids, list | tuple | set | range) else [ids]


def _declared(capabilities: Capabilities, name: str) -> list[int]:
    """The checkpoint's own ids. A chat model's generation config lists more ways to stop than its config."""
    base = base_model(capabilities.model)
    for config in getattr(base, "generation_config", None), base.config, text_config(base):
        if ids := [token for token in _listed(getattr(config, name, None)) if token is not None and token >= 0]:
            return ids
    return []


def _check_room(capabilities: Capabilities, shortest: int, longest: int, new: int) -> None:
    problem = f"A prompt of {longest} tokens and max_new_tokens={new} make {longest + new}"
    if (limit := capabilities.limits.positions) is not None and longest + new > limit:
        raise ValueError(f"{problem}, but the model has {limit} positions; shorten either.")
    for switch in capabilities.rope.switches:
        if switch.separates(shortest, longest + new):
            raise ValueError(
                f"{problem}, and past {switch.length} tokens {model_name(capabilities.model)} changes its "
                f"{switch.kind} frequencies for the whole batch, so forward would score another distribution than was "
                "sampled; shorten either."
            )
