"""Remembers by checksum which weights equal their checkpoint's, so that a save need not read it to find out."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..distributed import zero3
from .stored import stamp

_ROW = 1021  # 64-bit words; a prime, so that the rows do not line up with a weight's own


@dataclass
class Origin:
    """What is known of where a model's weights came from."""

    cache_dir: Any = None  # of the hub's files
    # By the `stamp` of a checkpoint's files and then by name, the checksum of a weight that was found equal to theirs.
    checksums: dict[Any, dict[str, bytes]] = field(default_factory=dict)


def origin(base: Any) -> Origin:
    return vars(base).setdefault("_actor_origin", Origin())


def record(base: Any, files: list[str], skip: set[int]) -> None:
    """Notes that the parameters of `base`, but for the ids in `skip`, were just read from `files`. Collective."""
    origin(base).checksums[stamp(files)] = {
        name: checksum(whole_value(parameter))
        for name, parameter in base.named_parameters(remove_duplicate=False)
        if not parameter.is_meta and id(parameter) not in skip and not hasattr(parameter, "device_mesh")
    }


def whole_value(tensor: Any) -> Tensor:
    """Returns a weight gathered from ZeRO-3, or unpacked from 4 bits. It may share memory with the weight."""
    if getattr(tensor, "quant_state", None) is None:
        return zero3.whole(tensor)
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(tensor.data, tensor.quant_state)


def checksum(tensor: Tensor) -> bytes:
    """Hashes the row and column sums of a tensor's bits. They are summed where it lies, and alike on every device."""
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    data = data.clone() if data.storage_offset() % 8 or data.data_ptr() % 8 else data
    end = len(data) - len(data) % (8 * _ROW)
    parts = [data[end:]]
    if end:
        words = data[:end].view(torch.int64).view(-1, _ROW)
        parts += [words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8)]
    sums = torch.cat(parts).cpu().numpy().tobytes()
    return hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode() + sums).digest()
