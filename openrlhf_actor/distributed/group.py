"""Collectives over a ring attention group."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Pending = Callable[[], Tensor]  # waits for a collective and returns its result


@dataclass(frozen=True)
class Ring:
    group: Any
    rank: int
    size: int

    @staticmethod
    def of(group: object) -> "Ring":
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"ring_attn_group={group!r} is not a process group that holds this rank; "
                "pass one from torch.distributed.new_group, or None."
            )
        return Ring(group, dist.get_rank(group), dist.get_world_size(group))

    def start_gather(self, local: Tensor) -> Pending:
        """Every rank's (N, ...) tensor, end to end."""
        whole = local.new_empty(self.size * len(local), *local.shape[1:])
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed in PyTorch 2.13
        return _pending(gather(whole, local.contiguous(), group=self.group, async_op=True), whole)

    def start_scatter(self, whole: Tensor) -> Pending:
        """This rank's part of the sum of every rank's tensor: the transpose of a gather."""
        local = whole.new_empty(len(whole) // self.size, *whole.shape[1:])
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return _pending(scatter(local, whole.contiguous(), group=self.group, async_op=True), local)

    def gather(self, local: Tensor) -> Tensor:
        """Differentiable. Backward sums over the ring, so an average over ranks gives the one-rank gradient."""
        return _Gather.apply(local, self)

    def agree(self, call: bytes | None, device: torch.device) -> None:
        """Raises on every rank unless all describe the same `call`. A rank whose input was bad passes None."""
        if dist.get_backend(self.group) == "nccl" and device.type != "cuda":
            device = torch.device("cuda")
        mine = 0 if call is None else 1 + int.from_bytes(hashlib.sha256(call).digest()[:7], "little")
        calls = self.start_gather(torch.tensor([mine], device=device))().tolist()
        if call is None:
            return  # the caller raises its own error
        if 0 in calls:
            raise ValueError(f"Rank {calls.index(0)} of ring_attn_group rejected its input; its error says why.")
        if differing := [rank for rank, other in enumerate(calls) if other != calls[0]]:
            raise ValueError(
                f"Ranks {differing} of ring_attn_group were called with another batch or other options than rank 0; "
                "give every rank of a ring the same sequences, masks, flags and temperature."
            )


def _pending(work: Any, result: Tensor) -> Pending:
    def wait() -> Tensor:
        work.wait()  # under NCCL the stream waits, not the host
        return result

    return wait


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, ring: Ring) -> Tensor:
        ctx.ring = ring
        return ring.start_gather(local)()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.ring.start_scatter(grad)(), None
