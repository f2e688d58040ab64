"""Puts this package's Actor into an installed OpenRLHF, in memory."""

import importlib
import sys
from typing import Any

from ..arguments import check_flag
from . import workers
from .drop_in import Actor


def patch_openrlhf(*, trust_remote_code: bool = False) -> None:
    """Makes OpenRLHF build and recognise this package's Actor, here and in Ray workers. Call it before `ray.init`.

    OpenRLHF's modules may be imported before or after. Its critic and reward models are left as they are.
    """
    trust_remote_code = check_flag("trust_remote_code", trust_remote_code)
    if _home().Actor is not Actor:
        workers.follow_ray_init(trust_remote_code)
        replace_actor(trust_remote_code)
    elif Actor.trusts_remote_code != trust_remote_code:
        raise ValueError(
            f"trust_remote_code={trust_remote_code}, but OpenRLHF is already patched with {not trust_remote_code}; "
            "pass one value in every call."
        )


def replace_actor(trust_remote_code: bool) -> None:
    """In this process, under every name that OpenRLHF's modules, or the running script, have imported it by."""
    theirs = _home().Actor
    Actor.kinds, Actor.trusts_remote_code = (*Actor.kinds, theirs), trust_remote_code
    for name, module in list(sys.modules.items()):
        if name == "__main__" or name.partition(".")[0] == "openrlhf":
            names = getattr(module, "__dict__", {})
            names.update({key: Actor for key, value in names.items() if value is theirs})


def _home() -> Any:
    try:
        return importlib.import_module("openrlhf.models.actor")
    except ImportError as error:
        raise ImportError(
            f"patch_openrlhf needs OpenRLHF, which does not import ({error}); pip install openrlhf==0.11.2."
        ) from error
