"""What the probe found, and whether that still holds."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from ..hf.structure import output_layer
from ..hf.unwrap import base_model, outermost, unwrapped
from ..layers.rope import Rope
from ..layout import Limits
from ..ops.logprobs import LogitTransform


@dataclass(frozen=True)
class Capabilities:
    """What the probe found out about a model."""

    model: nn.Module  # unwrapped
    packing: bool
    configs: list[Any]
    fingerprint: list[Any]
    limits: Limits
    query_width: int
    rope: Rope
    dropout_settings: list[tuple[Any, str]]
    logit_transform: LogitTransform | None  # what follows the output layer; None: only the real logits will do
    head_modules: list[nn.Module]  # the output layer, and the modules that hand its result on to `model`
    hooks_on_logits: set[int]  # ids of hooks on the model that were seen to use its logits; a forward may add more
    embedded_as: dict[int, int] | None  # the id that a sampled placeholder is embedded by; None: not by an id alone
    has_aux_loss: bool
    aux_top_k: int | None  # of `load_balancing_loss`, if that is the model's aux_loss

    def describes(self, model: nn.Module, packing: bool) -> bool:
        """Whether these findings still hold for `model`."""
        return packing == self.packing and fingerprint(model, self.configs) == self.fingerprint

    @property
    def has_active_dropout(self) -> bool:
        """Whether a forward would now draw random numbers, for dropout or router jitter."""
        return self.model.training and any(getattr(owner, name) > 0 for owner, name in self.dropout_settings)


def fingerprint(model: nn.Module, configs: list[Any]) -> list[Any]:
    """What users change between calls, and `Capabilities` depend on."""
    settings = [(config._attn_implementation, getattr(config, "vocab_size", None)) for config in configs]
    base = base_model(model)
    own, adapters = any(config is base.config for config in configs), list(getattr(base, "peft_config", {}).values())
    forwards = [vars(module).get("forward") for module in (unwrapped(model), base)]
    scales = [
        value
        for owner in (base, *configs)
        for name, value in vars(owner).items()
        if type(value) in (int, float) and ("logit" in name or "lm_head" in name)
    ]
    return [outermost(model), unwrapped(model), output_layer(model), own, settings, adapters, forwards, scales]
