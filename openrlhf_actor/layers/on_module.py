"""The base of the callables that this package sets on a module."""

import weakref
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
