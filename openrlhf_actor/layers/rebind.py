"""Copies of a model's own functions that find other functions under some global names."""

import inspect
from types import CellType, FunctionType
from typing import Any


def global_names(function: Any) -> set[str]:
    """The names that the code of `function`, under its decorators, and its lambdas look up."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    parts = [] if code is None else [code, *filter(inspect.iscode, code.co_consts)]
    return {name for part in parts for name in part.co_names}


def rebound(function: Any, replacements: dict[str, Any]) -> FunctionType:
    """A copy of `function`, through its decorators, that sees `replacements` among its globals."""
    inner = getattr(function, "__wrapped__", None)
    names, cells = function.__globals__, function.__closure__ or ()
    if inner is None:
        # Given a module's name, Dynamo would look globals up in that module.
        names = {key: value for key, value in names.items() if key != "__name__"} | replacements
    else:
        cells = tuple(CellType(rebound(inner, replacements)) if c.cell_contents is inner else c for c in cells)
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
