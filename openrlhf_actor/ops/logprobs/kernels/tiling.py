"""Tile sizes for each GPU. They are fixed, so there is no autotuning and the bits never change."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch


@dataclass(frozen=True)
class Gpu:
    capability: int  # 90 for Hopper
    processors: int
    shared_bytes: int  # the most that one block may ask for


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tma: bool = False
    resident: int = 2  # blocks launched for each multiprocessor


_INTERPRETER = Gpu(90, 3, 227 << 10)  # takes Hopper's path in 16 bits, and the one without TMA in fp32


@cache
def describe(device: torch.device) -> Gpu:
    if device.type == "cpu":
        return _INTERPRETER
    found: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip or found.major < 8:
        raise RuntimeError(f"{device} is a {found.name}; the kernels need an NVIDIA GPU, Ampere or later.")
    return Gpu(10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin)


def choose(gpu: Gpu, dtype: torch.dtype, aligned: bool, capped: bool) -> Tiling:
    """`aligned` says that the operands' rows start on 16 bytes, as TMA needs."""
    if dtype == torch.float32 and gpu is _INTERPRETER:  # its time goes by the number of tiles
        return Tiling(64, 256, 256, warps=4, stages=1)
    if dtype == torch.float32:
        return Tiling(64, 64, 32, warps=4, stages=3)
    if aligned and gpu.capability >= 90 and gpu.shared_bytes >= 227 << 10:
        # A softcap's epilogue needs more registers than the wide tile leaves.
        return Tiling(128, 128 if capped else 256, 64, warps=8, stages=3, tma=True, resident=1)
    return Tiling(128, 128, 64 if gpu.shared_bytes >= 160 << 10 else 32, warps=8, stages=3)


def group(tile: Tiling, row_bytes: int) -> int:
    """Row tiles that walk the vocabulary together: as many as fit in 16 MiB of L2, so the weight is read less often."""
    return 1 << min(5, max(3, ((16 << 20) // (tile.rows * row_bytes)).bit_length() - 1))
