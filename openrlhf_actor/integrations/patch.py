"""Puts this package's Actor, and on request its value models, into an installed OpenRLHF, in memory."""

import sys

from ..checks import check_flag
from . import ring, vllm_sync
from . import value_models as values
from .drop_in import Actor, openrlhf_module, replace_actor
from .imports import import_hook
from .ray import follow_ray_init

_ACTOR = "openrlhf.models.actor"
# Each function reads only the module that it is given: the others may be halfway through their import.
_PATCHES = {
    "openrlhf.models.ring_attn_utils": ring.patch_slicing,
    "openrlhf.models.model": ring.patch_value_models,
    "openrlhf.utils.deepspeed.deepspeed": ring.patch_strategy,
    "openrlhf.trainer.ray.ppo_actor": vllm_sync.patch_trainer,
}
_VALUE_PATCHES = {
    "openrlhf.models.model": values.patch_builder,
    "openrlhf.utils.deepspeed.deepspeed_utils": values.patch_offload,
    "openrlhf.utils.deepspeed.deepspeed": values.patch_strategy,
}


def patch_openrlhf(*, trust_remote_code: bool = False, value_models: bool = False) -> None:
    """Makes OpenRLHF build and recognise this package's Actor, here and in Ray workers. Call it before `ray.init`.

    Its vLLM sync then sends merged weights under the checkpoint's names, and the Actor's ring needs no
    `ring_flash_attn`. OpenRLHF's modules may be imported before or after.

    Args:
        trust_remote_code: let this package's models run a checkpoint's own code.
        value_models: also build this package's `Critic` and `RewardModel` in the place of OpenRLHF's.
    """
    options = {
        "trust_remote_code": check_flag("trust_remote_code", trust_remote_code),
        "value_models": check_flag("value_models", value_models),
    }
    if openrlhf_module().Actor is not Actor:
        modules = [_ACTOR, *(_PATCHES | _VALUE_PATCHES if value_models else _PATCHES)]
        patch = import_hook(modules, **options)
        follow_ray_init(patch)
        patch()
        return
    earlier = {"trust_remote_code": Actor.trusts_remote_code, "value_models": set(values.KINDS) <= set(Actor.kinds)}
    for name, value in options.items():
        if value != earlier[name]:
            raise ValueError(
                f"{name}={value}, but OpenRLHF is already patched with {earlier[name]}; pass one value in every call."
            )


def patch_module(name: str, trust_remote_code: bool, value_models: bool) -> None:
    """Patches one of OpenRLHF's modules, which has been imported."""
    if name == _ACTOR:
        replace_actor(trust_remote_code, values.KINDS if value_models else ())
    if name in _PATCHES:
        _PATCHES[name](sys.modules[name])
    if value_models and name in _VALUE_PATCHES:
        _VALUE_PATCHES[name](sys.modules[name])
