"""The one compiled function that all decoder layers share, with its recomputation inside.

Dynamo takes the layer as an argument, so layers of one kind use one graph, in every model of the process.
"""

import logging
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from .. import logs
from ..ops import attention, recurrent  # noqa: F401  (they define the operators)
from .compile_settings import DYNAMO, INDUCTOR, with_dynamo_settings
from .memory import Keep, is_projection

_OURS = torch.ops.openrlhf_actor
_ATTENTION = (_OURS.attention.default, _OURS.recurrence.default)
_COLLECTIVE = (_OURS.convolution.default, _OURS.all_gather.default)  # on a ring, where the ranks must repeat them alike
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_TYPICAL_TOKENS = 16_384  # kernels are laid out for at least this many, however small the first batch is
_MARKED = "_openrlhf_actor_marked"  # on a tensor
_DYNAMO = DYNAMO | {
    "recompile_limit": 256,  # for all models together; `LayerCompiler` stops one that keeps compiling
    "record_runtime_overhead": False,  # the profiler's marks cost the host in every call, profiled or not
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,  # the `kernels` package sets and resets a variable
}
_AUTOGRAD = {"force_non_lazy_backward_lowering": True}  # a backward that cannot compile shows in the forward
_INDUCTOR = INDUCTOR | {
    "fallback_random": True,  # PyTorch's own dropout
    "triton.mix_order_reduction": False,  # it compiles again when the token count crosses a threshold
}
compiled_graphs = 0  # in this process


def _policy(keep: Keep, context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    # Never a view of a weight, which would hold on to memory that ZeRO-3 has released.
    if op in _PRODUCTS:
        inputs, outputs = args[-1].shape
        is_narrow = 16 * outputs <= inputs  # as an adapter's first product is, which costs no memory to speak of
        kept = {Keep.ATTENTION: is_narrow, Keep.PROJECTIONS: is_projection(inputs, outputs), Keep.PRODUCTS: True}
        saved = kept.get(keep, False)
    else:
        saved = (keep is not Keep.INPUT and op in _ATTENTION) or (keep is Keep.PRODUCTS and op in _COLLECTIVE)
    return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.MUST_RECOMPUTE


_CONTEXTS = {keep: partial(create_selective_checkpoint_contexts, partial(_policy, keep)) for keep in Keep}


def _recomputed(forward: Any, module: nn.Module, code: int, contexts: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if code == -1:  # so that Dynamo guards on it
        return None
    return checkpoint(lambda: forward(module, *args, **kwargs), use_reentrant=False, context_fn=contexts)


def _backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    from torch._functorch import config
    from torch._functorch._aot_autograd import graph_compile
    from torch._inductor.compile_fx import compile_fx

    global compiled_graphs
    compiled_graphs += 1
    # Backward must not write over what was saved, or retain_graph would raise. PyTorch's setting for that,
    # `donated_buffer`, would have to stay off for the whole process.
    no_donations: Any = mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", lambda *_: [])
    with config.patch(_AUTOGRAD), no_donations:
        return compile_fx(graph, inputs, config_patches=_INDUCTOR)


@cache
def _function() -> Callable[..., Any]:
    # Older PyTorch warns about any selective checkpoint in a graph.
    logging.getLogger("torch._higher_order_ops.wrap").addFilter(lambda record: "context_fn" not in str(record.msg))
    compiled = torch.compile(_recomputed, backend=lambda *args: _backend(*args), fullgraph=True, dynamic=False)
    return with_dynamo_settings(compiled, _DYNAMO)


@cache
def _see_through(linear: Callable[..., Tensor]) -> None:
    """Has graphs use PyTorch's `linear` where ZeRO-3 has put its own, which older PyTorch cannot trace."""

    # That one exists to save a weight and not its transpose, which `_policy` sees to.
    def plain(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch._C._nn.linear(input, weight, bias)

    if linear.__module__ == "deepspeed.runtime.zero.linear":
        torch.compiler.substitute_in_graph(linear, skip_signature_check=True)(plain)


def run(
    forward: Callable[..., Any], module: nn.Module, code: int, keep: Keep, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Returns `forward(module, *args, **kwargs)` from a graph that serves any number of tokens.

    The hidden states (B, T, H) are the first of `args`, or else the keyword `hidden_states`. They need a gradient if
    a weight is to get one. `code` is the module's `code_key`.
    """
    hidden = args[0] if args else kwargs["hidden_states"]
    records = torch.is_grad_enabled() and (hidden.requires_grad or _need_gradients((*args, *kwargs.values())))
    # A forward without gradients runs the training graph too, and drops what it saves. A graph of its own would be
    # fused differently, and PPO's first ratio would no longer be exactly 1.
    if not (records and hidden.requires_grad):
        hidden = hidden.detach().requires_grad_()
        args, kwargs = ((hidden, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": hidden})
    _mark_dynamic((*args, *kwargs.values()), *hidden.shape[:2])
    _see_through(nn.functional.linear)
    before, start = compiled_graphs, time.perf_counter()
    with torch.enable_grad():
        output = _function()(forward, module, code, _CONTEXTS[keep], args, kwargs)
    if compiled_graphs != before:
        seconds = time.perf_counter() - start
        logs.logger.info(f"Layers: compiled {type(module).__name__} in {seconds:.1f} s; they keep {keep.value}.")
    if records:
        return output
    return output.detach() if isinstance(output, Tensor) else tuple(t if t is None else t.detach() for t in output)


def _need_gradients(values: tuple[Any, ...]) -> bool:
    return any(_need_gradients(v) if isinstance(v, tuple) else getattr(v, "requires_grad", False) for v in values)


def _mark_dynamic(values: tuple[Any, ...], rows: int, tokens: int) -> None:
    """Marks the axes of rows and of tokens in hidden states, rotations, positions and dense masks."""
    for value in values:
        if isinstance(value, tuple):
            _mark_dynamic(value, rows, tokens)
        elif isinstance(value, Tensor) and vars(value).get(_MARKED) != (rows, tokens):  # all layers share rotations
            vars(value)[_MARKED] = rows, tokens
            has_features = value.is_floating_point() and value.dim() < 4
            for axis, size in enumerate(value.shape[: value.dim() - has_features]):
                if axis == 0 and size == rows > 1:
                    torch._dynamo.mark_dynamic(value, axis)
                elif size == tokens:  # the CPU's sums and a padded batch's attention depend on the real length
                    hint = max(tokens, _TYPICAL_TOKENS) if rows == 1 and value.is_cuda else None
                    torch._dynamo.mark_dynamic(value, axis, hint_override=hint)
