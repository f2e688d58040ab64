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
        super().__init__(*args, **completed(options, "Actor"))


def completed(options: dict[str, Any], built: str) -> dict[str, Any]:
    """Returns `options` with the patch's `trust_remote_code`, and without a flash-attn 2 that does not import."""
    options = {"trust_remote_code": Actor.trusts_remote_code, **options}
    if options.get("attn_implementation") == "flash_attention_2":  # their default, which packing also forces
        try:
            require("flash_attention_2")
        except ImportError as error:
            options["attn_implementation"] = None
            warnings.warn(
                f"flash-attn 2 does not import ({error.__cause__}), so the {built} uses PyTorch's own attention.",
                stacklevel=3,
            )
    return options


def replace_actor(trust_remote_code: bool, others: tuple[type, ...]) -> None:
    """Replaces OpenRLHF's Actor in this process. Instances of `others` then pass for Actors too."""
    theirs = openrlhf_module().Actor
    Actor.kinds, Actor.trusts_remote_code = (*Actor.kinds, theirs, *others), trust_remote_code
    rebind(theirs, Actor)


def rebind(theirs: object, ours: object) -> None:
    """Puts `ours` under every name that OpenRLHF's modules, or the running script, have for `theirs`."""
    for name, module in list(sys.modules.items()):
        if name == "__main__" or name.partition(".")[0] == "openrlhf":
            names = getattr(module, "__dict__", {})
            names.update({key: ours for key, value in names.items() if value is theirs})


def openrlhf_module() -> Any:
    try:
        return importlib.import_module("openrlhf.models.actor")
    except ImportError as error:
        raise ImportError(
            f"patch_openrlhf needs OpenRLHF, which does not import ({error}); pip install openrlhf==0.11.2."
        ) from error
