"""Keeps a model ready to be scored and sampled, whatever a trainer does to it between calls."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from . import logs
from .distributed.errors import share
from .distributed.sharding import Sharding
from .hf.structure import model_name
from .hf.unwrap import base_model
from .layers import attention, compilable, leaves
from .layers.metadata import CannotPack
from .probe import Capabilities, probe


class Preparation:
    """Holds a model's `Capabilities`, and what has been logged about it."""

    def __init__(self, changes: list[str]) -> None:
        self._changes = changes  # what loading did to the layers, in words
        self._said: set[str] = set()
        self._capabilities: Capabilities | None = None
        self._awaits_backward = False
        with self.reporting():
            pass

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        attention.register()  # the model may have been unpickled in a new process

    def reporting(self) -> AbstractContextManager[None]:
        """A block in which this model's choices are logged, each once."""
        with logs.reporting(self._said):
            for change in self._changes:  # in case logging was set up after the model
                logs.report(change)
        return logs.reporting(self._said)

    @contextmanager
    def calling(self, model: nn.Module) -> Iterator[Sharding]:
        """Surrounds a call of the model, so that it uses the current weights and leaves none gathered."""
        sharding = Sharding.of(model)
        if self._awaits_backward:
            sharding.release()
        self._awaits_backward = bool(sharding.fsdp_units) and torch.is_grad_enabled()
        try:
            with self.reporting(), compilable.outside_inference_mode(model):
                leaves.gather_layers_whole(model)
                yield sharding
        finally:
            if not torch.is_grad_enabled():
                sharding.release()

    def note_backward_of(self, results: Iterable[Tensor]) -> None:
        """Leaves it to FSDP what stays gathered, once a gradient reaches one of these results of a call."""
        for result in results:
            if self._awaits_backward and result.requires_grad:
                result.register_hook(lambda _: setattr(self, "_awaits_backward", False))

    @torch.compiler.disable
    def capabilities(self, model: nn.Module, sharding: Sharding, device: torch.device, packing: bool) -> Capabilities:
        """Probes the model if it is new or has changed. That is collective when its weights are sharded."""
        if self._capabilities is None or not self._capabilities.describes(model, packing):
            share(sharding.group, f"the probe of a new model with packing_samples={packing}", device)
            self._capabilities = _probe_with_attention(model, device, packing)
        return self._capabilities


def _probe_with_attention(model: nn.Module, device: torch.device, packing: bool) -> Capabilities:
    """Puts this package's attention back if packing needs it, and takes it out of a model that it does not suit."""
    base = base_model(model)
    try:
        if packing and not attention.is_installed(base):
            attention.install(base, None, packing)
        return probe(model, device, packing)
    except CannotPack as reason:
        attention.uninstall(base)
        if packing:
            raise reason.about(model_name(model)) from reason
        logs.report(f"This package's attention was taken out of {model_name(model)}: {reason}.")
        return probe(model, device, packing)


def compute_device(model: nn.Module, sharding: Sharding, given: object) -> torch.device:
    """Where a call runs: where its engine computes, or else where the caller's tensor is."""
    return sharding.device or (given if isinstance(given, Tensor) else next(model.parameters())).device
