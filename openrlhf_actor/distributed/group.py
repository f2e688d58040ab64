"""Collectives over a ring attention group."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Pending = Callable[[], Tensor]  # waits for a collective and returns its result


@dataclass(frozen=True)
class Ring:
    """The process group that splits one packed batch, and this process's place in it."""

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

    @staticmethod
    def named(name: str) -> "Ring":
        """The ring with this `name`. An operator's arguments cannot hold the group itself."""
        return Ring.of(dist.distributed_c10d._resolve_process_group(name))  # type: ignore[arg-type]

    @property
    def name(self) -> str:
        return self.group.group_name

    def start_gather(self, local: Tensor) -> Pending:
        """Starts to join every rank's (N, ...) tensor end to end."""
        whole = local.new_empty(self.size * len(local), *local.shape[1:])
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed in PyTorch 2.13
        return _pending(gather(whole, local.contiguous(), group=self.group, async_op=True), whole)

    def start_scatter(self, whole: Tensor) -> Pending:
        """Starts to sum every rank's tensor, and to give each rank its part: the transpose of a gather."""
        local = whole.new_empty(len(whole) // self.size, *whole.shape[1:])
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return _pending(scatter(local, whole.contiguous(), group=self.group, async_op=True), local)

    def gather(self, local: Tensor) -> Tensor:
        """Joins every rank's (N, ...) tensor end to end, differentiably.

        Backward sums over the ring, so an average over ranks gives the one-rank gradient.
        """
        return _Gather.apply(local, self)

    def exchange(self, parts: Tensor) -> Tensor:
        """Sends row r of (size, ...) to rank r, and returns the rows that the ranks sent here, differentiably."""
        return _Exchange.apply(parts, self)


@torch.library.custom_op("openrlhf_actor::all_gather", mutates_args=())
def all_gather(local: Tensor, size: int, ring: str) -> Tensor:
    """`Ring.gather` as an operator, for compiled code. `ring` is the name of a ring of this `size`."""
    return Ring.named(ring).start_gather(local)()


@torch.library.custom_op("openrlhf_actor::reduce_scatter", mutates_args=())
def _reduce_scatter(whole: Tensor, size: int, ring: str) -> Tensor:
    return Ring.named(ring).start_scatter(whole)()


all_gather.register_fake(lambda local, size, _: local.new_empty(local.shape[0] * size, *local.shape[1:]))
_reduce_scatter.register_fake(lambda whole, size, _: whole.new_empty(whole.shape[0] // size, *whole.shape[1:]))
all_gather.register_autograd(
    lambda ctx, grad: (_reduce_scatter(grad, *ctx.ring), None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "ring", inputs[1:]),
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


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, ring: Ring) -> Tensor:
        ctx.ring, received = ring, parts.new_empty(parts.shape)
        dist.all_to_all_single(received, parts.contiguous(), group=ring.group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.ring.exchange(grad), None
