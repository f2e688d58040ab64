"""Keeps a model ready to be scored and sampled, whatever a trainer does to it between calls."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from . import logs
from .hf.structure import model_name
from .hf.unwrap import base_model
from .layers import attention
from .layers.metadata import CannotPack
from .probe import Capabilities, probe


class Preparation:
    """Holds a model's `Capabilities`, and what has been logged about it."""

    def __init__(self, changes: list[str]) -> None:
        self._changes = changes  # what loading did to the layers, in words
        self._said: set[str] = set()
        self._capabilities: Capabilities | None = None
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

    @torch.compiler.disable
    def capabilities(self, model: nn.Module, device: torch.device, packing: bool) -> Capabilities:
        """Probes the model if it is new or has changed. That is collective when its weights are sharded."""
        if self._capabilities is None or not self._capabilities.describes(model, packing):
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
