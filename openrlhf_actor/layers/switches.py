"""The attributes that choose what a module computes: its mode, its adapter weights and its routes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from ..hf.structure import is_adapter_layer

Switches = list[tuple[nn.Module, str, Any]]  # a module, the name of an attribute, and its value or `_UNSET`

REFERENCE = "_openrlhf_actor_reference"  # on an adapter layer inside `reference()`: "off" or "initial"
REPLAYING = "_openrlhf_actor_replaying"  # on an adapter layer or a router that is recomputed as its forward found it
ROUTES = "_openrlhf_actor_routes"  # on a router: its given experts (N, K); None between forwards that have some
_OF_AN_ADAPTER = ("_disable_adapters", "_active_adapter", "scaling", REFERENCE)
_UNSET = ...


@contextmanager
def switched(switches: Switches) -> Iterator[None]:
    """Sets instance attributes for a block.

    One with the name of a submodule hides it from `forward`, but not from `parameters` or `state_dict`.
    """
    before = [(module, name, vars(module).get(name, _UNSET)) for module, name, _ in switches]
    try:
        _set(switches)
        yield
    finally:
        _set(before)


class Snapshot:
    """What makes `root` compute again what it would compute now.

    It is taken for every layer of every forward and lives until backward. So it holds a few flat lists: a tuple for
    each attribute would be thousands of objects a step, which bring on Python's full garbage collections.
    """

    def __init__(self, root: nn.Module) -> None:
        self._modules = all_modules(root)
        self._adapters = [module for module in self._modules if module._modules and is_adapter_layer(module)]
        self._modes = [module.training for module in self._modules]
        self._routes = {module: vars(module)[ROUTES] for module in self._modules if ROUTES in vars(module)}
        # peft rescales an adapter in place. A dict of plain numbers is no work for the collector.
        self._values = [value.copy() if type(value) is dict else value for _, _, value in self._adapter_switches()]

    def replayed(self) -> AbstractContextManager[None]:
        """A block in which the switches are as they were."""
        switches: Switches = [(layer, REPLAYING, True) for layer in self._adapters]
        for router in [module for module in self._modules if ROUTES in vars(module)]:
            switches += [(router, REPLAYING, True), (router, ROUTES, self._routes.get(router))]
        if [module.training for module in self._modules] != self._modes:
            switches += [(module, "training", mode) for module, mode in zip(self._modules, self._modes, strict=True)]
        for (layer, name, now), before in zip(self._adapter_switches(), self._values, strict=True):
            if now is not before and (type(now) not in (dict, list) or now != before):
                switches.append((layer, name, before))
        return switched(switches) if switches else nullcontext()

    def _adapter_switches(self) -> Iterator[tuple[nn.Module, str, Any]]:
        for layer in self._adapters:
            attributes = vars(layer)
            for name in *_OF_AN_ADAPTER, *layer.adapter_layer_names:
                yield layer, name, attributes.get(name, _UNSET)


def refuse_foreign_recomputation(layer: nn.Module, *_: Any) -> None:
    """Raises if checkpointing that is not this package's recomputes a policy's layer as the reference's."""
    if torch.compiler.is_compiling() or torch._C._current_graph_task_id() == -1 or REPLAYING in vars(layer):
        return
    raise RuntimeError(
        "backward() inside reference() would recompute the policy's layers with the reference's adapter; call it "
        "after the block, or turn checkpointing on with actor.gradient_checkpointing_enable()."
    )


def all_modules(root: nn.Module) -> list[Any]:
    """`root.modules()` in another order and with repeats, several times faster: it builds no names."""
    modules: list[Any] = [root]
    for module in modules:
        for child in module._modules.values():
            if child is not None:
                modules.append(child)
    return modules


def _set(switches: Switches) -> None:
    for module, name, value in switches:
        if value is _UNSET:
            vars(module).pop(name, None)
        else:
            vars(module)[name] = value
