"""Lists each segment's keys, from this rank's tokens or from the whole ring's, and runs the kernel on them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...distributed.group import Pending, Ring
from ..dispatch import uses_triton
from . import reference
from .segments import Options, Plan

_FETCH_BYTES = 256 << 20  # gathered at a time, unless one head is larger


def attend(q: Tensor, k: Tensor, v: Tensor, plan: Plan, options: Options) -> Tensor:
    """This rank's q (N, Hq, D), k (N, Hkv, D) and v (N, Hkv, Dv) to (N, Hq, Dv)."""
    depth = -(-max(q.shape[2], v.shape[2]) // 8) * 8
    if not q.shape[2] == v.shape[2] == depth:  # before the gather, or the padded copy of all keys would be saved
        wide_q, wide_k, wide_v = (pad(t, (0, depth - t.shape[2])) for t in (q, k, v))
        return attend(wide_q, wide_k, wide_v, plan, options)[:, :, : v.shape[2]]
    if plan.ring is not None:
        tracked = torch.is_grad_enabled()
        return _OverRing.apply(q, k, v, options.sinks, plan, options._replace(sinks=None), tracked)
    if plan.segments.kv_indices is not None:
        k, v = _Listed.apply(k, v, plan)
    return plan.kernel(q, k, v, plan, options)


def _side_by_side(both: Tensor, depth: int) -> list[Tensor]:
    """Views keys and values, each (K, heads, depth), in rows that hold both."""
    return [part.unflatten(1, (-1, depth)) for part in both.chunk(2, 1)]


def _unlist(grad_k: Tensor, grad_v: Tensor, plan: Plan, dtype: torch.dtype) -> Tensor:
    """Sums the gradients of each slot's copies, in fp32 and in a fixed order. Rows hold keys, then values."""
    sum_rows = reference.sum_rows
    if uses_triton(grad_k):
        from .kernels import sum_rows
    order, bounds = plan.copies(grad_k.device)
    both = grad_k.new_empty(len(bounds) - 1, 2 * grad_k.shape[1] * grad_k.shape[2], dtype=dtype)
    for part, out in zip((grad_k, grad_v), both.chunk(2, 1), strict=True):
        sum_rows(part.flatten(1), order, bounds, out)
    return both


class _Listed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, k: Tensor, v: Tensor, plan: Any) -> tuple[Tensor, Tensor]:
        ctx.plan, keys = plan, plan.on(k.device).keys
        return k.index_select(0, keys), v.index_select(0, keys)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor | None, ...]:
        return *_side_by_side(_unlist(grad_k, grad_v, ctx.plan, grad_k.dtype), grad_k.shape[2]), None


def _parcels(k: Tensor, v: Tensor, ring: Ring) -> tuple[list[slice], list[Tensor]]:
    """The heads of each fetch, and what this rank sends of them: rows that hold keys, then values."""
    heads = k.shape[1]
    fit = _FETCH_BYTES * heads // (ring.size * (k.nbytes + v.nbytes))
    step = max(1, min(fit, -(-heads // 2)))  # at least two fetches, so that there is something to overlap
    spans = [slice(first, first + step) for first in range(0, heads, step)]
    return spans, [torch.cat([t[:, span].flatten(1) for t in (k, v)], 1) for span in spans]


def _fetch(parcels: Sequence[Tensor], plan: Plan, ring: Ring, depth: int) -> Iterator[list[Tensor]]:
    """Each parcel's listed keys and values. The next gather is under way while the caller works."""
    keys: Any = plan.on(parcels[0].device).keys
    pending = [ring.start_gather(parcels[0])]
    for following in range(1, len(parcels) + 1):
        if following < len(parcels):
            pending.append(ring.start_gather(parcels[following]))
        yield _side_by_side(pending.pop(0)().index_select(0, keys), depth)


class _View(NamedTuple):
    """A saved tensor that was a view of the listed keys and values, which share one storage."""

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
        storage = kv[0].untyped_storage().data_ptr()
        fetched, restored, sink = self.listed, self.saved, [saved]

        def pack(t: Tensor) -> _View | int:
            if t.untyped_storage().data_ptr() == storage:
                return _View(t.shape, t.stride(), int(t.storage_offset()))
            sink[0].append(t.detach())
            return len(sink[0]) - 1

        def unpack(note: _View | int) -> Tensor:
            return restored[note] if isinstance(note, int) else fetched[0].as_strided(*note)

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
        spans, parcels = _parcels(k, v, plan.ring)
        ctx.plan, ctx.tapes, ctx.spans, ctx.shape = plan, [], spans, k.shape
        saved, outputs, group = list(parcels), [], q.shape[1] // k.shape[1]
        for span, kv in zip(spans, _fetch(parcels, plan, plan.ring, k.shape[2]), strict=True):
            heads = slice(span.start * group, span.stop * group)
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
        saved, plan, (_, kv_heads, depth) = ctx.saved_tensors, ctx.plan, ctx.shape
        by_query, by_sink, group = [], [], grad.shape[1] // kv_heads
        by_both = saved[0].new_empty(2, *ctx.shape)
        pending: list[tuple[slice, Pending]] = []

        def receive() -> None:
            span, wait = pending.pop()
            by_both[:, :, span] = wait().unflatten(1, (2, -1, depth)).transpose(0, 1)

        fetches = _fetch(saved[: len(ctx.spans)], plan, plan.ring, depth)
        for tape, span, kv in zip(ctx.tapes, ctx.spans, fetches, strict=True):
            grad_q, grad_k, grad_v, *grad_sinks = tape.replay(
                grad[:, span.start * group : span.stop * group], kv, saved
            )
            by_query.append(grad_q)
            by_sink += grad_sinks
            if pending:  # it travelled during this replay; waiting frees its full-length buffer
                receive()
            pending.append((span, plan.ring.start_scatter(_unlist(grad_k, grad_v, plan, torch.float32))))
        by_q = torch.cat(by_query, 1)  # while the last gradients travel
        receive()
        return by_q, *by_both, torch.cat(by_sink) if by_sink else None, None, None, None
