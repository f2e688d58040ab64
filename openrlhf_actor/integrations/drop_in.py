"""The class that takes the place of `openrlhf.models.Actor`."""

import importlib
import sys
import warnings
from typing import Any, ClassVar

from .. import actor
from ..ops.attention import require


class _StandsForAll(type):
    def __instancecheck__(cls, instance: object) -> bool:
        """OpenRLHF unwraps `.model` by this test, so an Actor built any other way must pass it too."""
        return isinstance(instance, Actor.kinds) if cls is Actor else super().__instancecheck__(instance)


class Actor(actor.Actor, metaclass=_StandsForAll):
    """`openrlhf_actor.Actor`, with the two options that OpenRLHF's scripts give no way to set."""

    kinds: ClassVar[tuple[type, ...]] = (actor.Actor,)
    trusts_remote_code: ClassVar[bool] = False

    def __init__(self, *args: Any, **options: Any) -> None:
        options.setdefault("trust_remote_code", self.trusts_remote_code)
        if options.get("attn_implementation") == "flash_attention_2":  # their default, which packing also forces
            try:
                require("flash_attention_2")
            except ImportError as error:
                options["attn_implementation"] = None
                warnings.warn(
                    f"flash-attn 2 does not import ({error.__cause__}), so the Actor uses PyTorch's own attention.",
                    stacklevel=2,
                )
        super().__init__(*args, **options)


def replace_actor(trust_remote_code: bool) -> None:
    """In this process, under every name that OpenRLHF's modules, or the running script, have imported it by."""
    theirs = openrlhf_module().Actor
    Actor.kinds, Actor.trusts_remote_code = (*Actor.kinds, theirs), trust_remote_code
    for name, module in list(sys.modules.items()):
        if name == "__main__" or name.partition(".")[0] == "openrlhf":
            names = getattr(module, "__dict__", {})
            names.update({key: Actor for key, value in names.items() if value is theirs})


def openrlhf_module() -> Any:
    try:
        return importlib.import_module("openrlhf.models.actor")
    except ImportError as error:
        raise ImportError(
            f"patch_openrlhf needs OpenRLHF, which does not import ({error}); pip install openrlhf==0.11.2."
        ) from error
