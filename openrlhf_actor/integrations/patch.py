"""Puts this package's Actor into an installed OpenRLHF, in memory."""

import sys

from ..checks import check_flag
from . import ring, vllm_sync
from .drop_in import Actor, openrlhf_module, replace_actor
from .imports import import_hook
from .ray import follow_ray_init

_ACTOR = "openrlhf.models.actor"
# Each function changes only the module that it is given: the others may be halfway through their import.
_PATCHES = {
    "openrlhf.models.ring_attn_utils": ring.patch_slicing,
    "openrlhf.models.model": ring.patch_value_models,
    "openrlhf.utils.deepspeed.deepspeed": ring.patch_strategy,
    "openrlhf.trainer.ray.ppo_actor": vllm_sync.patch_trainer,
}


def patch_openrlhf(*, trust_remote_code: bool = False) -> None:
    """Makes OpenRLHF build and recognise this package's Actor, here and in Ray workers. Call it before `ray.init`.

    Its vLLM sync then sends merged weights under the checkpoint's names, and the Actor's ring needs no
    `ring_flash_attn`. OpenRLHF's modules may be imported before or after. It keeps its own critic and reward models.
    """
    trust_remote_code = check_flag("trust_remote_code", trust_remote_code)
    if openrlhf_module().Actor is not Actor:
        patch = import_hook([_ACTOR, *_PATCHES], trust_remote_code=trust_remote_code)
        follow_ray_init(patch)
        patch()
    elif Actor.trusts_remote_code != trust_remote_code:
        raise ValueError(
            f"trust_remote_code={trust_remote_code}, but OpenRLHF is already patched with {not trust_remote_code}; "
            "pass one value in every call."
        )


def patch_module(name: str, trust_remote_code: bool) -> None:
    """Patches one of OpenRLHF's modules, which has been imported."""
    if name == _ACTOR:
        replace_actor(trust_remote_code)
    else:
        _PATCHES[name](sys.modules[name])
