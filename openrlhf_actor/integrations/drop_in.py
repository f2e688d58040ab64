"""The class that takes the place of `openrlhf.models.Actor`."""

import warnings
from typing import Any, ClassVar

from .. import actor
from ..attention.kernels import require_kernel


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
                require_kernel("flash_attention_2")
            except ImportError as error:
                options["attn_implementation"] = None
                warnings.warn(
                    f"flash-attn 2 does not import ({error.__cause__}), so the Actor uses PyTorch's own attention.",
                    stacklevel=2,
                )
        super().__init__(*args, **options)
