"""Rotary embeddings whose frequencies depend on the longest sample of a call: dynamic RoPE and longrope."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..hf.structure import text_config
from ..hf.unwrap import base_model


@dataclass(frozen=True)
class Switch:
    kind: str
    length: int  # the frequencies change for samples longer than this

    def separates(self, short: int, long: int) -> bool:
        """Whether samples of these lengths get different frequencies when each is run alone."""
        return short < long and long > self.length and (self.kind != "longrope" or short <= self.length)


@dataclass(frozen=True)
class Rope:
    switches: list[Switch]
    caches: list[Any]  # modules that remember the longest call so far

    @staticmethod
    def of(model: nn.Module) -> "Rope":
        caches = [module for module in model.modules() if "dynamic" in str(vars(module).get("rope_type"))]
        return Rope(list(_switches(text_config(base_model(model)))), caches)

    def start_call(self, shortest: int, longest: int) -> None:
        """Makes the frequencies depend on this call alone, and warns if its samples should not share them."""
        for module in self.caches:
            for name, original in [*vars(module).items(), *module.named_buffers()]:
                if name.endswith("original_inv_freq"):
                    prefix = name.removesuffix("original_inv_freq")  # a layer type, or nothing
                    setattr(module, f"{prefix}inv_freq", original.to(getattr(module, f"{prefix}inv_freq").device))
                    setattr(module, f"{prefix}max_seq_len_cached", module.original_max_seq_len)
        for switch in self.switches:
            if switch.separates(shortest, longest):
                warnings.warn(
                    f"A sample passes {switch.length} tokens, so the whole batch gets its {switch.kind} frequencies "
                    "and shorter samples score differently than alone; put them in another batch.",
                    stacklevel=2,
                )


def _switches(config: Any) -> Iterator[Switch]:
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in rope, *(value for value in rope.values() if isinstance(value, dict)):  # or by layer type
        kind = settings.get("rope_type") or ""
        if kind == "longrope":
            yield Switch(kind, settings["original_max_position_embeddings"])
        elif "dynamic" in kind:
            yield Switch(kind, config.max_position_embeddings)
