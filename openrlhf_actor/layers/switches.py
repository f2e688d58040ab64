"""The attributes that choose what a module computes: its mode, and which adapter weights it uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ..hf.structure import is_adapter_layer

Switches = list[tuple[nn.Module, str, Any]]  # a module, the name of an attribute, and its value or `_UNSET`

REFERENCE = "_openrlhf_actor_reference"  # on an adapter layer inside `reference()`: "off" or "initial"
REPLAYING = "_openrlhf_actor_replaying"  # on an adapter layer that is recomputed as its forward found it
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


def current(root: nn.Module) -> Switches:
    """The switches that make `root` compute again what it would compute now."""
    modules = all_modules(root)
    switches: Switches = [(module, "training", module.training) for module in modules]
    for module in [module for module in modules if module._modules and is_adapter_layer(module)]:
        names = *_OF_AN_ADAPTER, *module.adapter_layer_names
        switches += [(module, name, _snapshot(vars(module).get(name, _UNSET))) for name in names]
        switches.append((module, REPLAYING, True))
    return switches


def changed(switches: Switches) -> Switches:
    """Those of `switches` that are not in place."""
    return [switch for switch in switches if switch[0].__dict__.get(switch[1], _UNSET) is not switch[2]]


def all_modules(root: nn.Module) -> list[Any]:
    """`root.modules()` in another order and with repeats, several times faster: it builds no names."""
    modules: list[Any] = [root]
    for module in modules:
        if module._modules:
            modules += [child for child in module._modules.values() if child is not None]
    return modules


def _snapshot(value: Any) -> Any:
    return value.copy() if type(value) in (dict, list) else value  # peft rescales an adapter in place


def _set(switches: Switches) -> None:
    for module, name, value in switches:
        if value is _UNSET:
            vars(module).pop(name, None)
        else:
            vars(module)[name] = value
