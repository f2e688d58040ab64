"""Checks on the operators' arguments."""

import torch
from torch import Tensor

from ...checks import check_positive, check_temperature, check_tensor, check_token_ids
from .softmax import LogitTransform

IGNORE_INDEX = -100
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
# Backward forms `entropy_coef * d`, a product of two such ratios, and fp32 ends at 3e38.
# That leaves a factor of 1e8 for the spread of the logits times the incoming gradient.
_MIN_RATIO, _MAX_RATIO = 1e-15, 1e15


def check_transform(logit_scale: object, softcap: object, temperature: object, prefix: str = "") -> LogitTransform:
    """Returns the three arguments as a `LogitTransform` if the kernels can apply it in fp32, and raises otherwise."""
    scale_name, softcap_name, temperature_name = f"{prefix}logit_scale", f"{prefix}softcap", f"{prefix}temperature"
    transform = LogitTransform(
        temperature=check_temperature(temperature_name, temperature),
        scale=check_positive(scale_name, logit_scale),
        softcap=None if softcap is None else check_positive(softcap_name, softcap),
    )
    # The kernels see only these ratios, never one of the three alone.
    _check_ratio(scale_name, transform.scale, temperature_name, transform.temperature)
    if transform.softcap is not None:
        _check_ratio(softcap_name, transform.softcap, temperature_name, transform.temperature)
        _check_ratio(scale_name, transform.scale, softcap_name, transform.softcap)
    return transform


def _check_ratio(name: str, value: float, other_name: str, other: float) -> None:
    """Raises if `value / other` is outside the range in which the kernels are right."""
    if not _MIN_RATIO <= value / other <= _MAX_RATIO:
        no_cap = ", or softcap=None for no cap" if "softcap" in name + other_name else ""
        raise ValueError(
            f"{name}={value!r} and {other_name}={other!r} are too far apart to apply in fp32; "
            f"pass values whose ratio is from {_MIN_RATIO:g} to {_MAX_RATIO:g}{no_cap}."
        )


def check_floats(name: str, value: object, device: torch.device | None = None) -> Tensor:
    """Returns `value` if it is a tensor of a supported dtype and device, and on `device` if that is given."""
    tensor = check_tensor(name, value)
    if tensor.dtype not in _FLOATS:
        raise TypeError(f"{name} has dtype {tensor.dtype}; cast it to bfloat16, float16 or float32.")
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} is on {tensor.device}; move it to the CPU or a CUDA device.")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device} but hidden is on {device}; move them to one device.")
    return tensor


def check_operands(hidden: Tensor, weight: Tensor, bias: Tensor | None, prefix: str = "") -> tuple[Tensor, Tensor]:
    """Checks dtypes, devices and shapes. Returns hidden and weight, cast if autocast is on.

    Errors put `prefix` before the three names.
    """
    device = check_floats(f"{prefix}hidden", hidden).device
    for name, parameter in [("weight", weight)] + ([] if bias is None else [("bias", bias)]):
        check_floats(prefix + name, parameter, device)
        if not torch.compiler.is_compiling():
            check_gathered(prefix + name, parameter)
    if weight.ndim != 2 or 0 in weight.shape or hidden.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"{prefix}weight has shape {tuple(weight.shape)} and {prefix}hidden {tuple(hidden.shape)}; "
            "pass weight as (vocabulary, H) and hidden as (..., H), with neither size 0."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"{prefix}bias has shape {tuple(bias.shape)}; pass one value for each token, shape ({len(weight)},)."
        )
    if torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
        return hidden.to(dtype), weight.to(dtype)
    if hidden.dtype != weight.dtype:
        raise TypeError(
            f"{prefix}hidden is {hidden.dtype} but {prefix}weight is {weight.dtype}; cast one, or use torch.autocast."
        )
    return hidden, weight


def check_labels(labels: object, name: str, rows: Tensor) -> Tensor:
    """Checks for one label per row of `rows`, which errors call `name`. Returns them as int64 (N,)."""
    ids = check_token_ids("labels", labels)
    if rows.ndim == 0 or ids.shape != rows.shape[:-1]:
        raise ValueError(
            f"labels has shape {tuple(ids.shape)} but {name} has {tuple(rows.shape)}; "
            f"pass one label for each row, shape {tuple(rows.shape[:-1])}."
        )
    if ids.device != rows.device and not ids.is_cpu:
        raise ValueError(f"labels is on {ids.device} but {name} is on {rows.device}; move it there, or to the CPU.")
    return ids.reshape(-1).long().contiguous()


def to_device(labels: Tensor, device: torch.device) -> Tensor:
    """Copies `labels` to `device` without waiting for it."""
    # The clone is not pinned, so the caller may overwrite `labels` at once.
    return labels if labels.device == device else labels.clone().to(device, non_blocking=True)


def check_gathered(name: str, tensor: Tensor) -> None:
    """Raises if `tensor` is a parameter that ZeRO-3 or FSDP has sharded and not gathered."""
    # A kernel launched on it would read memory that is not there.
    partitioned = hasattr(tensor, "ds_id") and tensor.numel() == 0
    if partitioned or hasattr(tensor, "device_mesh") or (tensor.numel() and not tensor.untyped_storage().nbytes()):
        raise ValueError(
            f"{name} (shape {tuple(tensor.shape)}) is sharded by ZeRO-3 or FSDP and not gathered; "
            "call the operator inside the forward of the module that owns it."
        )


def check_range(labels: Tensor, vocab_size: int) -> bool:
    """Raises on a label outside the vocabulary, and returns whether any is -100. Waits for the labels' device."""
    if not labels.numel():
        return False
    low, high = torch.stack(labels.aminmax()).tolist()
    if low < 0 or high >= vocab_size:
        bad = labels[(labels != IGNORE_INDEX) & ((labels < 0) | (labels >= vocab_size))]
        if bad.numel():
            raise ValueError(
                f"labels holds {int(bad[0])}, outside the vocabulary of {vocab_size}; "
                f"use ids from 0 to {vocab_size - 1}, or {IGNORE_INDEX} to skip a row."
            )
    return low < 0


@torch.library.custom_op("openrlhf_actor::in_range", mutates_args=())
def in_range(labels: Tensor, vocab_size: int) -> Tensor:
    """Runs `check_range` as a node of a compiled graph, and returns a copy of `labels`."""
    check_range(labels, vocab_size)
    return labels.clone()


@in_range.register_fake
def _(labels: Tensor, vocab_size: int) -> Tensor:
    return torch.empty_like(labels)
