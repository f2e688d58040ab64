"""`Actor.reference`: the model with its adapter off, or with the adapter that it started from."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from torch import nn

from ..hf.structure import adapter_layers
from ..hf.unwrap import unwrapped
from ..layers import lora
from ..layers.lora_linear import LeanForward
from ..layers.on_module import has_forward
from ..layers.switches import REFERENCE, Switches, refuse_foreign_recomputation, switched
from .initial import InitialAdapter

_SECOND_ACTOR = "load the reference as a second Actor"


class Reference:
    """Remembers where a model's adapter came from, and what it was. Building it is collective if that is sharded."""

    def __init__(self, model: nn.Module) -> None:
        origin = lora.take_origin(model)
        self._warns = origin == "folder"
        self._initial = InitialAdapter(model, is_new=origin == "new")

    def context(self, owner: nn.Module, model: nn.Module, adapter: str | None) -> AbstractContextManager[None]:
        """A block in which `model` is the reference policy, and it and its `owner` are in evaluation mode."""
        if adapter is not None and not (isinstance(adapter, str) and adapter in ("off", "initial")):
            raise (ValueError if isinstance(adapter, str) else TypeError)(
                f'adapter={adapter!r} is unknown; pass "off" for the base model, or "initial" for the adapter as it '
                "was loaded."
            )
        if adapter is None and self._warns:
            self._warns = False
            warnings.warn(
                "reference() turns the loaded adapter off, which leaves the bare base model; pass "
                'adapter="initial" for the policy that was loaded, or adapter="off" if the base model is meant.',
                stacklevel=3,
            )
        return self._block(owner, model, adapter or "off")

    @contextmanager
    def _block(self, owner: nn.Module, model: nn.Module, adapter: str) -> Iterator[None]:
        self._check(model, adapter)
        layers = adapter_layers(model)
        # peft's `disable_adapter` also rewrites `requires_grad`, which FSDP reads and a trainer may have set.
        switches: Switches = [(layer, "_disable_adapters", True) for layer in layers]
        switches += [(layer, REFERENCE, adapter) for layer in layers]
        switches += [(module, "training", False) for module in (owner, *unwrapped(model).modules())]
        if adapter == "initial":
            switches += self._initial.switches(model)
        with ExitStack() as stack, switched(switches), torch.no_grad():
            for layer in layers:
                if not has_forward(layer, LeanForward):  # which checks by itself: a hook would rule out compiling
                    stack.enter_context(layer.register_forward_pre_hook(refuse_foreign_recomputation))
            yield

    def _check(self, model: nn.Module, adapter: str) -> None:
        does = "turns an adapter off" if adapter == "off" else "goes back to an adapter's first weights"
        if reason := lora.why_no_reference(model):
            raise ValueError(f"reference() {does}, but {reason}; {_SECOND_ACTOR}.")
        if adapter == "off" and (reason := lora.why_base_is_gone(model)):
            raise ValueError(f'reference() {does}, but {reason}; pass adapter="initial", or {_SECOND_ACTOR}.')
        if adapter == "initial" and (reason := self._initial.why_unavailable(model)):
            raise ValueError(f"reference() {does}, but {reason}; {_SECOND_ACTOR}.")
