"""Tells every rank of a group when one has failed, so that all raise and none waits.

This works between collectives. A rank that fails inside one, as when it runs out of memory in a sharded forward,
cannot reach the others; that is left to the group's timeout and to the launcher.
"""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_NUMBERS = 4  # that a rank can share beside its status
_MESSAGE_BYTES = 2048


class RankError(ValueError, RuntimeError):
    """Another rank failed. It is of both kinds, as that rank's own error may be."""


@dataclass
class Exchange:
    """Numbers that the ranks share as they leave a `together` block."""

    mine: Sequence[int] = ()
    everyone: list[list[int]] = field(default_factory=list)  # by rank; filled in after the block


def world() -> Any:
    """The default process group, or None in a process that is alone."""
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


@contextmanager
def together(group: Any, call: str, device: torch.device | None = None) -> Iterator[Exchange]:
    """Runs a block on every rank of `group`. If it raises on one, the others raise `RankError` as they leave it.

    Args:
        group: a process group, or None for this rank alone.
        call: what the user called, for the message.
        device: this rank's GPU, for a group that needs one. By default the current one.
    """
    exchange = Exchange()
    try:
        yield exchange
    except Exception as error:
        share(group, call, device, error=error)
        raise
    exchange.everyone = share(group, call, device, exchange.mine)


def share(
    group: Any, call: str, device: torch.device | None, numbers: Sequence[int] = (), error: Exception | None = None
) -> list[list[int]]:
    """Returns every rank's `numbers`, in one collective. If one passes an `error`, the others raise `RankError`."""
    if group is None or dist.get_world_size(group) == 1:
        return [list(numbers)]
    status = [error is not None, zlib.crc32(call.encode()), *numbers, *[0] * (_NUMBERS - len(numbers))]
    rows = _all_gather(torch.tensor(status, dtype=torch.int64), group, device)
    if failed := [rank for rank, row in enumerate(rows) if row[0]]:
        text = b"" if error is None else f"{type(error).__name__}: {error}".encode(errors="replace")
        padded = torch.tensor(list(text[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)), dtype=torch.uint8)
        message = bytes(_all_gather(padded, group, device)[failed[0]]).decode(errors="replace").rstrip()
        if error is None:
            raise RankError(f"{call} failed on another rank. Rank {failed[0]} of the group raised {message}")
    elif others := [rank for rank, row in enumerate(rows) if row[1] != status[1]]:
        raise RankError(f"This rank is in {call}, and ranks {others} are not; make the same calls on every rank.")
    return [row[2 : 2 + len(numbers)] for row in rows]


def _all_gather(local: Tensor, group: Any, device: torch.device | None) -> list[list[int]]:
    kind = dist.distributed_c10d._get_object_coll_device(group)  # the CPU, if the group can use it
    local = local.to(device if device is not None and device.type == kind else kind)
    parts = local.new_empty(dist.get_world_size(group), len(local))
    dist.all_gather(list(parts), local, group)
    return parts.tolist()
