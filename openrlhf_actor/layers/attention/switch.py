"""Switches one model, and no other, to this package's attention."""

from typing import Any

from ...hf.clone import own_configs
from ...hf.structure import configs, has_activated_lora, model_name, text_config
from ...ops.attention import IMPLEMENTATIONS, require
from ..metadata import CannotPack
from . import mixers
from .interface import NAME, register

_BEFORE = "_openrlhf_actor_previous_attention"
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "attention", "moe", "mlp", "dense", "sparse"}


def special_layers(model: Any) -> set[str]:
    """The model's layer types other than plain attention and MLPs."""
    config = text_config(model)
    return set(getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or []) - _PLAIN_LAYERS


def why_cannot_pack(model: Any) -> str | None:
    """What the model's structure already rules out. Its behaviour is probed before the first forward."""
    if (kinds := special_layers(model)) and (reason := mixers.why_cannot_pack(model, kinds)):
        return reason
    if not model._can_set_attn_implementation():
        return "it does not use transformers' attention interface"
    if has_activated_lora(model):
        return "its activated LoRA adapter looks for one invocation in each row"
    return None


def check_choice(name: str | None, packing: bool) -> None:
    """Raises for an `attn_implementation` that is not installed, or cannot pack. Needs no model."""
    require(name)
    if packing and name not in (None, *IMPLEMENTATIONS):
        raise ValueError(
            f"attn_implementation={name!r} cannot run packed samples; "
            f"pass None or one of {sorted(IMPLEMENTATIONS)}, or packing_samples=False."
        )


def install(model: Any, name: str | None, packing: bool) -> None:
    """Installs this package's attention where packing needs it or it is the better default, else sets `name`."""
    reason = why_cannot_pack(model)
    if packing and reason:
        raise CannotPack(reason).about(model_name(model))
    # transformers runs a softcap or sinks eagerly, or leaves the softcap out.
    special = any(getattr(config, "attn_logit_softcapping", None) for config in configs(model)) or any(
        parameter.endswith(".sinks") for parameter, _ in model.named_parameters()
    )
    plain = not reason and not special_layers(model) and not model.config.sub_configs
    if packing or (special and plain and name in (None, "sdpa")):
        register()
        vars(model).setdefault(_BEFORE, "eager" if special else model.config._attn_implementation)
        _switch(model, NAME)
        mixers.install(model)
    elif name not in (None, model.config._attn_implementation):
        _switch(model, name)
        if model.config._attn_implementation != name:
            raise ValueError(f"{model_name(model)} cannot switch to attn_implementation={name!r}; leave it out.")


def uninstall(model: Any) -> None:
    """Gives a model that turned out not to suit this package's attention its own back."""
    if is_installed(model):
        _switch(model, vars(model).pop(_BEFORE, "eager"))
        mixers.uninstall(model)


def is_installed(model: Any) -> bool:
    return model.config._attn_implementation == NAME


def _switch(model: Any, name: str | None) -> None:
    own_configs(model)
    text = text_config(model)
    subs = {key: name for key in model.config.sub_configs if getattr(model.config, key, None) is text}
    model.set_attn_implementation({"": name, **subs} if subs else name)
