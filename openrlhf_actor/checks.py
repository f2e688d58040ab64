"""Checks on single arguments, shared by every public entry point. Errors call the argument `name`."""

import math
from numbers import Integral, Real

import torch

# Far enough inside the fused head's limit on ratios, 1e15, to leave room for a model's own scale or softcap.
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 1e-12, 1e12


def check_positive(name: str, value: object) -> float:
    """Returns `value` as a float if it is a finite number above 0, and raises otherwise."""
    if isinstance(value, bool) or not isinstance(value, Real | float | int):
        raise TypeError(f"{name}={value!r} has type {type(value).__name__}; pass a positive number.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name}={value!r} is out of range; pass a finite number above 0.")
    return float(value)


def check_temperature(name: str, value: object) -> float:
    """Returns `value` as a float if it is a temperature that fp32 kernels can apply, and raises otherwise."""
    temperature = check_positive(name, value)
    if not _MIN_TEMPERATURE <= temperature <= _MAX_TEMPERATURE:
        raise ValueError(
            f"{name}={value!r} is too extreme to apply in fp32; "
            f"pass a number from {_MIN_TEMPERATURE:g} to {_MAX_TEMPERATURE:g}."
        )
    return temperature


def check_count(name: str, value: object, minimum: int = 0) -> int:
    """Returns `value` as an int if it is an integer of at least `minimum`, and raises otherwise."""
    if isinstance(value, bool) or not isinstance(value, Integral | int):
        raise TypeError(f"{name}={value!r} has type {type(value).__name__}; pass an integer of at least {minimum}.")
    if int(value) < minimum:
        raise ValueError(f"{name}={value!r} is out of range; pass an integer of at least {minimum}.")
    return int(value)


def check_flag(name: str, value: object) -> bool:
    """Returns `value` as a bool if it is True, False, 1, 0 or None, and raises otherwise."""
    if value is not None and value not in (0, 1):
        raise TypeError(f"{name}={value!r} is not a flag; pass True or False.")
    return bool(value)


def check_tensor(name: str, value: object) -> torch.Tensor:
    """Returns `value` if it is a tensor, and raises otherwise."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} has type {type(value).__name__}; pass a torch.Tensor.")
    return value


def check_token_ids(name: str, value: object) -> torch.Tensor:
    """Returns `value` if it is a tensor of integers, and raises otherwise."""
    ids = check_tensor(name, value)
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"{name} has dtype {ids.dtype}; pass integer token ids (torch.int64).")
    return ids
