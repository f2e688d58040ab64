"""The base of the callables that this package sets on a module."""

import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn


class OnModule:
    """A callable that a module holds in the place of `inner`. It follows the module through deepcopy and pickle."""

    __slots__ = ("inner", "module")

    def __init__(self, module: nn.Module, inner: Any) -> None:
        self.__setstate__((module, inner))

    def __getstate__(self) -> tuple[Any, Any]:
        return self.module(), self.inner

    def __setstate__(self, state: tuple[Any, Any]) -> None:
        module, self.inner = state
        # Weak, or the module's weights would outlive the model until the next garbage collection.
        self.module: Any = type(None) if module is None else weakref.ref(module)


def set_forward(module: nn.Module, forward: Any) -> None:
    """Makes the module compute `forward`, an `OnModule`."""
    # As a method: torch.compile tells those apart by their code, but would compile anew for each callable object.
    vars(module)[_slot(module)] = forward.__call__


def forward_switch(module: nn.Module, forward: Any) -> tuple[nn.Module, str, Any]:
    """`set_forward` for a block, as `switched` takes it."""
    return module, _slot(module), forward.__call__


def add_forward(module: nn.Module, kind: type[OnModule]) -> None:
    """Puts a `kind` around the module's `forward`, unless one is there."""
    if not has_forward(module, kind):
        set_forward(module, kind(module, vars(module).get(_slot(module))))


def has_forward(module: nn.Module, kind: type[OnModule]) -> bool:
    return any(isinstance(forward, kind) for forward in forwards(module))


def remove_forward(module: nn.Module, kind: type[OnModule]) -> None:
    """Undoes `add_forward`. Under accelerate's device hooks it stays, since they need something to call."""
    if isinstance(forward := getattr(vars(module).get("forward"), "__self__", None), kind):
        del vars(module)["forward"]
        if forward.inner is not None:
            vars(module)["forward"] = forward.inner


def forwards(module: nn.Module) -> Iterator[Any]:
    """What has been set as the module's `forward`, from the outside in, up to the first that is not an `OnModule`."""
    forward = vars(module).get(_slot(module))
    while isinstance(owner := getattr(forward, "__self__", None), OnModule):
        yield owner
        forward = owner.inner
    if callable(forward):
        yield forward


def _slot(module: nn.Module) -> str:
    return "_old_forward" if "_old_forward" in vars(module) else "forward"  # accelerate's device hooks call the first
