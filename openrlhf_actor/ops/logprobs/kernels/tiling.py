"""Tile sizes for each GPU. They are fixed, so there is no autotuning and the bits never change."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch


@dataclass(frozen=True)
class Gpu:
    """The properties of a GPU that decide its tiling."""

    capability: int  # 90 for Hopper
    num_sms: int
    shared_bytes: int  # the most that one block may ask for


@dataclass(frozen=True)
class Tiling:
    """The launch configuration of `matmul.sweep`."""

    block_m: int  # rows of hidden
    block_n: int  # vocabulary columns
    block_k: int  # elements of the hidden size
    num_warps: int
    num_stages: int
    tma: bool = False
    blocks_per_sm: int = 2  # blocks launched for each multiprocessor


_INTERPRETER = Gpu(90, 3, 227 << 10)  # takes Hopper's path in 16 bits, and the one without TMA in fp32


@cache
def gpu_info(device: torch.device) -> Gpu:
    """Returns the properties of `device`, and raises if the kernels do not support it."""
    if device.type == "cpu":
        return _INTERPRETER
    found: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip or found.major < 8:
        raise RuntimeError(f"{device} is a {found.name}; the kernels need an NVIDIA GPU, Ampere or later.")
    return Gpu(10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin)


def choose_tiling(gpu: Gpu, dtype: torch.dtype, aligned: bool, capped: bool) -> Tiling:
    """Returns the launch configuration for a GPU and a dtype.

    `aligned` says that the operands' rows start on 16 bytes, as TMA needs; `capped`, that there is a softcap.
    """
    if dtype == torch.float32 and gpu is _INTERPRETER:  # its time goes by the number of tiles
        return Tiling(64, 256, 256, num_warps=4, num_stages=1)
    if dtype == torch.float32:
        return Tiling(64, 64, 32, num_warps=4, num_stages=3)
    if aligned and gpu.capability >= 90 and gpu.shared_bytes >= 227 << 10:
        # A softcap's epilogue needs more registers than the wide tile leaves.
        return Tiling(128, 128 if capped else 256, 64, num_warps=8, num_stages=3, tma=True, blocks_per_sm=1)
    return Tiling(128, 128, 64 if gpu.shared_bytes >= 160 << 10 else 32, num_warps=8, num_stages=3)


def group_size(tile: Tiling, row_bytes: int) -> int:
    """Returns how many row tiles cross the vocabulary together, from 8 to 32."""
    # As many as fit in 16 MiB of L2, so that the weight is read less often.
    return 1 << min(5, max(3, ((16 << 20) // (tile.block_m * row_bytes)).bit_length() - 1))
