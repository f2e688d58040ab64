"""Lists each segment's keys, from this rank's tokens or from the whole ring's, and runs the kernel on them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ring import Pending, Ring
from .plan import Options, Plan

_FETCH_BYTES = 256 << 20  # gathered at a time, unless one head is larger


def attend(q: Tensor, k: Tensor, v: Tensor, plan: Plan, options: Options) -> Tensor:
    """This rank's q (N, Hq, D), k (N, Hkv, D) and v (N, Hkv, Dv) to (N, Hq, Dv)."""
    if plan.ring is not None:
        tracked = torch.is_grad_enabled()
        return _OverRing.apply(q, k, v, options.sinks, plan, options._replace(sinks=None), tracked)
    if (keys := plan.on(q.device).keys) is not None:
        k, v = _Listed.apply(k, v, keys)
    return plan.kernel(q, k, v, plan, options)


def _unlist(grad_k: Tensor, grad_v: Tensor, keys: Tensor, slots: int) -> Tensor:
    """Sums the gradients of a key's copies in fp32; a prompt may have hundreds. Returns (slots, Hkv, D + Dv)."""
    listed = grad_k.new_empty(*grad_k.shape[:2], grad_k.shape[2] + grad_v.shape[2], dtype=torch.float32)
    listed[:, :, : grad_k.shape[2]], listed[:, :, grad_k.shape[2] :] = grad_k, grad_v
    return listed.new_zeros(slots, *listed.shape[1:]).index_add_(0, keys, listed)


class _Listed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, k: Tensor, v: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        ctx.keys, ctx.slots = keys, len(k)
        return k.index_select(0, keys), v.index_select(0, keys)

    @staticmethod
    def backward(ctx: Any, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor | None, ...]:
        total = _unlist(grad_k, grad_v, ctx.keys, ctx.slots).to(grad_k.dtype)
        return *total.split([grad_k.shape[2], grad_v.shape[2]], 2), None


def heads_per_fetch(kv_heads: int, bytes_per_head: int) -> int:
    """At least two fetches where there are two heads, so that one travels while the other is used."""
    return max(1, min(_FETCH_BYTES // bytes_per_head, -(-kv_heads // 2)))


def _fetch(k: Tensor, v: Tensor, ring: Ring, keys: Tensor) -> Iterator[tuple[slice, list[Tensor]]]:
    """A few heads' listed keys and values at a time. The next gather is under way while the caller works."""
    step = heads_per_fetch(k.shape[1], ring.size * (k.nbytes + v.nbytes) // k.shape[1])

    def start(first: int) -> Pending:
        return ring.start_gather(torch.cat([k[:, first : first + step], v[:, first : first + step]], 2))

    def listed(gathered: Tensor) -> list[Tensor]:
        return [part.index_select(0, keys) for part in gathered.split([k.shape[2], v.shape[2]], 2)]

    pending = [start(0)]
    for first in range(0, k.shape[1], step):
        if first + step < k.shape[1]:
            pending.append(start(first + step))
        yield slice(first, first + step), listed(pending.pop(0)())


class _View(NamedTuple):
    """A saved tensor that was a view of the listed keys (0) or values (1)."""

    of: int
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


class _Tape:
    """One kernel call's autograd graph, holding no tensor.

    Kernels are reached through their public, differentiable entry points, which save the keys they are given.
    The tape notes those instead, to be fetched again, and hands whatever else is saved to its owner.
    """

    def __init__(self) -> None:
        # The hooks hold these lists, not the tape: a cycle through the graph would never be collected.
        self.listed: list[Tensor] = []
        self.saved: list[Tensor] = []

    def record(self, q: Tensor, kv: list[Tensor], plan: Plan, options: Options, saved: list[Tensor]) -> Tensor:
        """Runs the kernel, and appends to `saved` what its backward will need besides `kv`."""
        storages = [t.untyped_storage().data_ptr() for t in kv]
        fetched, restored, sink = self.listed, self.saved, [saved]

        def pack(t: Tensor) -> _View | int:
            if (storage := t.untyped_storage().data_ptr()) in storages:
                return _View(storages.index(storage), t.shape, t.stride(), int(t.storage_offset()))
            sink[0].append(t.detach())
            return len(sink[0]) - 1

        def unpack(note: _View | int) -> Tensor:
            return restored[note] if isinstance(note, int) else fetched[note.of].as_strided(*note[1:])

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            root = q.new_empty(0, requires_grad=True)
            inputs = _Attach.apply(root, q, *kv, *([] if options.sinks is None else [options.sinks]))
            options = options._replace(sinks=inputs[3] if len(inputs) == 4 else None)
            out = plan.kernel(inputs[0], inputs[1], inputs[2], plan, options)
            self.inputs = [torch.autograd.graph.get_gradient_edge(t) for t in inputs]
            self.output = torch.autograd.graph.get_gradient_edge(out)
        sink.clear()
        return out.detach()

    def replay(self, grad: Tensor, kv: list[Tensor], saved: Sequence[Tensor]) -> tuple[Tensor, ...]:
        self.listed[:], self.saved[:] = kv, saved
        try:
            return torch.autograd.grad([self.output], self.inputs, [grad], retain_graph=True)
        finally:
            self.listed.clear()
            self.saved.clear()


class _Attach(torch.autograd.Function):
    """Makes tensors differentiable without making them leaves, which their graph would keep alive."""

    @staticmethod
    def forward(ctx: Any, root: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(t.detach() for t in tensors)


class _OverRing(torch.autograd.Function):
    """Gathers keys and values in forward and again in backward, so that only local tensors are saved."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, plan: Any, options: Options, tracked: bool
    ) -> Tensor:
        ctx.plan, ctx.tapes, ctx.group = plan, [], q.shape[1] // k.shape[1]
        saved, outputs = [k, v], []
        for kv_heads, kv in _fetch(k, v, plan.ring, plan.on(q.device).keys):
            heads = slice(kv_heads.start * ctx.group, kv_heads.stop * ctx.group)
            part = options._replace(sinks=None if sinks is None else sinks.detach()[heads])
            if tracked and any(ctx.needs_input_grad):
                ctx.tapes.append(_Tape())
                outputs.append(ctx.tapes[-1].record(q.detach()[:, heads], kv, plan, part, saved))
            else:
                outputs.append(plan.kernel(q[:, heads], *kv, plan, part))
        ctx.save_for_backward(*saved)
        return torch.cat(outputs, 1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        k, v = saved[:2]
        ring, keys = ctx.plan.ring, ctx.plan.on(grad.device).keys
        by_query, by_sink, by_key = [], [], []
        pending: list[Pending] = []
        for tape, (kv_heads, kv) in zip(ctx.tapes, _fetch(k, v, ring, keys), strict=True):
            heads = slice(kv_heads.start * ctx.group, kv_heads.stop * ctx.group)
            grad_q, grad_k, grad_v, *grad_sinks = tape.replay(grad[:, heads], kv, saved)
            by_query.append(grad_q)
            by_sink += grad_sinks
            if pending:  # it travelled during this replay; waiting frees its full-length buffer
                by_key.append(pending.pop()())
            pending.append(ring.start_scatter(_unlist(grad_k, grad_v, keys, ring.size * len(k))))
        total = torch.cat([*by_key, pending.pop()()], 1).to(k.dtype)
        by_k, by_v = total.split([k.shape[2], v.shape[2]], 2)
        return torch.cat(by_query, 1), by_k, by_v, torch.cat(by_sink) if by_sink else None, None, None, None
