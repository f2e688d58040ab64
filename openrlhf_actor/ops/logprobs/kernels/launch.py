"""Launches the Triton kernels. `reference.py` has the same functions and constants, and documents them."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from ... import triton_utils
from ...triton_utils import with_unit_stride
from .. import reference
from ..softmax import GROUP_SIZE, LogitTransform, RowStats
from . import divergence, matmul, selected, streaming, tiling, top_k

BLOCK_ROWS = 16384
CHUNK_COLUMNS = 8192
EXP_SCRATCH_BYTES = 5 << 28  # 4,096 rows of the largest common vocabularies
_STREAM_BLOCK = 4096  # elements that one block of a streaming kernel holds
_PAIR_BLOCK, _PAIR_WARPS = 2048, 4  # the same, and its warps, for a kernel that reads two matrices
_MAX_RANKED = 16384  # the longest row that `top_k.largest` holds in registers
_RANKED_PER_WARP = 2048
_MAX_COMPARED = 4096  # `selected.without_repeats` compares every pair of a row's ids, so longer rows are sorted
_GROUP_TILE = {"BM": 128, "num_warps": 4, "num_stages": 3}
_SCORES_TILE = {"BN": 64, "num_warps": 4, "num_stages": 3}
_SCORES_BYTES = 256  # of each row of the weight, in one step
# Without `maxnreg`, the assembler saves registers by waiting for each row before it asks for the next.
_ROW_SUMS_TILE = {"ROWS": 8, "BLOCK": 512, "num_warps": 2, "maxnreg": 80}


def _aligned(matrix: Tensor) -> bool:
    """Returns whether the rows of `matrix` start on 16 bytes and do not overlap, as TMA needs."""
    row_bytes = matrix.stride(0) * matrix.element_size()
    return matrix.data_ptr() % 16 == 0 and row_bytes % 16 == 0 and matrix.stride(0) >= matrix.shape[1]


def label_scores(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, transform: LogitTransform
) -> Tensor:
    tiling.gpu_info(hidden.device)
    hidden, weight, bias = (
        with_unit_stride(hidden),
        with_unit_stride(weight),
        None if bias is None else with_unit_stride(bias),
    )
    rows, hidden_size = hidden.shape
    out = hidden.new_empty(rows, dtype=torch.float32)
    args = hidden, weight, bias, labels, out, rows, hidden.stride(0), weight.stride(0), transform.tanh_scale
    block_k = 32 if hidden.dtype == torch.float32 else 64
    triton_utils.run(matmul.label_scores, (cdiv(rows, 64),), hidden, *args, H=hidden_size, BM=64, BK=block_k)
    return out


def _sweep(
    mode: Any,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transform: LogitTransform,
    labels: Tensor | None = None,
    shift: Tensor | None = None,
    coefs: Tensor | None = None,
    out: Tensor | None = None,
    maxima: Tensor | None = None,
) -> Tensor:
    """Launches `matmul.sweep` in `mode`. Returns each column tile's reductions, (tiles, fields, N)."""
    hidden, weight, bias = (
        with_unit_stride(hidden),
        with_unit_stride(weight),
        None if bias is None else with_unit_stride(bias),
    )
    (rows, hidden_size), columns = hidden.shape, len(weight)
    gpu = tiling.gpu_info(hidden.device)
    tile = tiling.choose_tiling(gpu, hidden.dtype, _aligned(hidden) and _aligned(weight), transform.softcap is not None)
    fields = {matmul.MAXIMUM.value: 1, matmul.SUMS.value: 2, matmul.GRADIENT.value: 0}[mode.value]
    partial = hidden.new_empty(cdiv(columns, tile.block_n), fields, rows, dtype=torch.float32)

    def operand(matrix: Tensor | None, *block: int) -> Any:
        return TensorDescriptor.from_tensor(matrix, list(block)) if tile.tma and matrix is not None else matrix

    triton_utils.run(
        matmul.sweep,
        (min(cdiv(rows, tile.block_m) * len(partial), gpu.num_sms * tile.blocks_per_sm),),
        hidden,
        operand(hidden, tile.block_m, tile.block_k),
        operand(weight, tile.block_n, tile.block_k),
        bias,
        labels,
        shift,
        coefs,
        partial if fields else None,
        operand(out, tile.block_m, tile.block_n),
        maxima,
        rows,
        columns,
        hidden.stride(0),
        weight.stride(0),
        0 if out is None else out.stride(0),
        transform.scale_log2,
        transform.tanh_scale,
        H=hidden_size,
        MODE=mode.value,
        TMA=tile.tma,
        BM=tile.block_m,
        BN=tile.block_n,
        BK=tile.block_k,
        GROUP=tiling.group_size(tile, hidden_size * hidden.element_size()),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )
    return partial


def max_scores(hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: LogitTransform) -> Tensor:
    return _sweep(matmul.MAXIMUM, hidden, weight, bias, transform).amax((0, 1))


def exp_sums(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    shift: Tensor,
    transform: LogitTransform,
    out: Tensor | None,
    maxima: Tensor | None = None,
) -> Tensor:
    return _sweep(matmul.SUMS, hidden, weight, bias, transform, labels, shift, out=out, maxima=maxima).sum(0)


def gradient_coefs(stats: RowStats, transform: LogitTransform, grad_outputs: Tensor) -> Tensor:
    rows, capped = grad_outputs.shape[1], transform.softcap is not None
    out, linear = stats.shift.new_empty(3, rows), transform.scale / transform.temperature
    args = *(tensor.contiguous() for tensor in (*stats, grad_outputs)), out, rows, transform.scale_log2, linear
    if rows:
        triton_utils.run(streaming.gradient_coefs, (cdiv(rows, 128),), out, *args, CAPPED=capped, BLOCK=128)
    return out


def recompute_gradient(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    shift: Tensor,
    coefs: Tensor,
    transform: LogitTransform,
    out: Tensor,
) -> None:
    _sweep(matmul.GRADIENT, hidden, weight, bias, transform, labels, shift, coefs.contiguous(), out)


def gradient_from_exp(saved_exp: Tensor, index: Tensor, labels: Tensor, coefs: Tensor, out: Tensor) -> None:
    rows, columns = out.shape
    args = (
        saved_exp,
        index,
        labels,
        coefs.contiguous(),
        out,
        rows,
        cdiv(columns, 16) * 16,
        saved_exp.stride(0),
        out.stride(0),
    )
    triton_utils.run(
        streaming.gradient_from_exp,
        (rows, cdiv(columns, _STREAM_BLOCK)),
        saved_exp,
        *args,
        BLOCK=_STREAM_BLOCK,
        num_warps=8,
    )


def _over_logits(kernel: Any, splits: int, logits: Tensor, transform: LogitTransform, *tensors: Tensor | None) -> None:
    """Launches a streaming kernel on logits (A, B, V), with `splits` programs for each row."""
    tiling.gpu_info(logits.device)
    logits = with_unit_stride(logits)
    outer, inner, vocab_size = logits.shape
    if outer * inner:
        align = 8 if vocab_size % 8 == logits.stride(0) % 8 == logits.stride(1) % 8 == 0 else 1
        args = (
            logits,
            *tensors,
            outer * inner,
            inner,
            logits.stride(0) // align,
            logits.stride(1) // align,
            transform.scale_log2,
        )
        triton_utils.run(
            kernel, (outer * inner, splits), logits, *args, V=vocab_size, ALIGN=align, BLOCK=_STREAM_BLOCK, num_warps=8
        )


def logit_sums(logits: Tensor, labels: Tensor, transform: LogitTransform, maxima: Tensor | None = None) -> Tensor:
    out = logits.new_zeros(4, len(labels), dtype=torch.float32)
    _over_logits(streaming.logit_sums, 1, logits, transform, labels, out, maxima)
    return out


def logit_gradient(
    logits: Tensor, labels: Tensor, shift: Tensor, coefs: Tensor, transform: LogitTransform, out: Tensor
) -> None:
    _over_logits(
        streaming.logit_gradient, cdiv(logits.shape[-1], _STREAM_BLOCK), logits, transform, labels, shift, coefs, out
    )


def scale_rows(matrix: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    matrix, out = with_unit_stride(matrix), matrix.new_empty(matrix.shape, dtype=dtype)
    triton_utils.run_by_row(streaming.scale_rows, out, matrix, factors, out, matrix.stride(0))
    return out


def selected_scores(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, transform: LogitTransform
) -> Tensor:
    tiling.gpu_info(hidden.device)
    hidden, weight, ids = with_unit_stride(hidden), with_unit_stride(weight), ids.contiguous()
    bias, out = None if bias is None else with_unit_stride(bias), hidden.new_empty(ids.shape, dtype=torch.float32)
    args = hidden, weight, bias, ids, out, ids.shape[1], hidden.stride(0), weight.stride(0), transform.tanh_scale
    grid, block_k = (len(ids), cdiv(ids.shape[1], _SCORES_TILE["BN"])), _SCORES_BYTES // hidden.element_size()
    triton_utils.run(selected.scores, grid, hidden, *args, H=hidden.shape[1], BK=block_k, **_SCORES_TILE)
    return out


def without_repeats(ids: Tensor) -> Tensor:
    if ids.shape[1] > _MAX_COMPARED:
        return reference.without_repeats(ids)
    ids, out = ids.contiguous(), ids.new_empty(ids.shape)
    grid = len(ids), cdiv(ids.shape[1], 128)
    triton_utils.run(selected.without_repeats, grid, ids, ids, out, ids.shape[1], BLOCK=128, STEP=16, num_warps=1)
    return out


def weighted_row_sums(matrix: Tensor, index: Tensor, factors: Tensor, offsets: Tensor, out: Tensor, add: bool) -> None:
    matrix, (rows, width) = with_unit_stride(matrix), out.shape
    args = matrix, index, factors, offsets, out, matrix.stride(0)
    grid = rows, cdiv(width, _ROW_SUMS_TILE["BLOCK"])
    triton_utils.run(selected.weighted_row_sums, grid, out, *args, ADD=add, WIDTH=width, **_ROW_SUMS_TILE)


def clear_columns(chunk: Tensor, ids: Tensor, first_column: int) -> None:
    args = chunk, ids.contiguous(), ids.shape[1], first_column, chunk.shape[1], chunk.stride(0)
    triton_utils.run(selected.clear_columns, (len(ids), cdiv(ids.shape[1], 128)), chunk, *args, BLOCK=128)


def largest(values: Tensor, k: int) -> Tensor:
    rows, width = values.shape
    if width > _MAX_RANKED:
        return reference.largest(values, k)
    values, out = with_unit_stride(values), values.new_empty(rows, k, dtype=torch.int64)
    block = max(128, next_power_of_2(width))
    options = {"WIDTH": width, "BLOCK": block, "num_warps": max(1, block // _RANKED_PER_WARP)}
    triton_utils.run(top_k.largest, (rows,), values, values, out, k, values.stride(0), **options)
    return out


def group_scores(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, groups: Tensor, transform: LogitTransform
) -> Tensor:
    hidden, weight = with_unit_stride(hidden), with_unit_stride(weight)
    bias, (rows, width) = None if bias is None else with_unit_stride(bias), groups.shape
    out = hidden.new_empty(rows, width * GROUP_SIZE, dtype=torch.float32)
    ordered, order = groups.flatten().to(torch.int16 if len(weight) < GROUP_SIZE << 15 else torch.int32).sort()
    args = hidden, weight, bias, ordered, order, out, len(order), width, len(weight), hidden.stride(0), weight.stride(0)
    options = {"H": hidden.shape[1], "BK": 32 if hidden.dtype == torch.float32 else 64, **_GROUP_TILE}
    grid = (cdiv(len(order), _GROUP_TILE["BM"]),)
    triton_utils.run(top_k.group_scores, grid, hidden, *args, transform.tanh_scale, **options)
    return out


def _over_pair(kernel: Any, splits: int, z_p: Tensor, z_q: Tensor, *args: Any, **constants: Any) -> None:
    """Launches one of the divergence's kernels, with `splits` programs for each row."""
    tiling.gpu_info(z_p.device)
    z_p, z_q = with_unit_stride(z_p), with_unit_stride(z_q)
    args = z_p, z_q, *z_p.shape, z_p.stride(0), z_q.stride(0), *args
    # A fused multiply-add would round the two models' terms differently, and equal models must give exactly 0.
    options = {"BLOCK": _PAIR_BLOCK, "num_warps": _PAIR_WARPS, "enable_fp_fusion": False}
    triton_utils.run(kernel, (len(z_p), splits), z_p, *args, **constants, **options)


def norms_and_kl(z_p: Tensor, z_q: Tensor, scale_p: float, scale_q: float) -> Tensor:
    out = z_p.new_empty(5, len(z_p), dtype=torch.float32)
    _over_pair(divergence.norms_and_kl, 1, z_p, z_q, scale_p, scale_q, out)
    return out


def kl_to_mixture(z_p: Tensor, z_q: Tensor, scale_p: float, scale_q: float, norms: Tensor, beta: float) -> Tensor:
    splits = cdiv(z_p.shape[1], _PAIR_BLOCK)
    partial = z_p.new_empty(2, len(z_p), splits, dtype=torch.float32)
    _over_pair(
        divergence.kl_to_mixture, splits, z_p, z_q, scale_p, scale_q, norms.contiguous(), 1 - beta, beta, partial
    )
    return partial.sum(2)


def divergence_gradient(
    z_p: Tensor,
    z_q: Tensor,
    scale_p: float,
    scale_q: float,
    stats: Tensor,
    beta: float,
    capped: bool,
    factors: Tensor | None,
    out: Tensor,
) -> None:
    args = z_p, z_q, scale_p, scale_q, stats.contiguous(), 1 - beta, beta, factors, out, out.stride(0)
    mode = divergence.FORWARD_KL if beta == 0 else divergence.REVERSE_KL if beta == 1 else divergence.MIXTURE
    _over_pair(divergence.gradient, cdiv(z_p.shape[1], _PAIR_BLOCK), *args, MODE=mode.value, CAPPED=capped)
