"""`linear_divergence`: the divergence between a student's and a teacher's distributions."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...checks import check_count
from . import chunks
from .backend import backend_for
from .backward import Gradients, fp16_scale
from .chunks import Saved, matmul_into, scratch_view, spans, weighted_column_sums
from .head import Head
from .linear import DEFAULT_SAVED_BYTES
from .operands import check_floats, check_gathered, check_transform
from .softmax import LN2, LogitTransform


def linear_divergence(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    beta: float = 1.0,
    temperature: float = 1.0,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_temperature: float | None = None,
    teacher_bias: Tensor | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    max_saved_bytes: int = DEFAULT_SAVED_BYTES,
) -> Tensor:
    """Computes the divergence between the distributions of two linear heads, over the whole vocabulary.

    Each head's distribution is that of `linear_logprobs`. With the student's `p` and the teacher's `q`, `beta=0` is
    KL(q || p), `beta=1` is KL(p || q), and between them it is `beta * KL(q || m) + (1 - beta) * KL(p || m)`, with
    `m = beta * q + (1 - beta) * p`.

    Args:
        hidden: (..., H) in bf16, fp16 or fp32.
        weight: (V, H) in the same dtype, unless autocast is on.
        teacher_hidden: (..., H'). The teacher's width and dtype may differ from the student's. It gets no gradient.
        teacher_weight: (V, H').
        beta: from 0 to 1.
        temperature: divides the logits, after the scale and the softcap.
        bias: (V,) or None. It may hold -inf, to ban a token.
        logit_scale: multiplies the student's logits, before the softcap.
        softcap: the bound on their magnitude, or None for no bound.
        teacher_temperature: None is `temperature`.
        teacher_bias: as `bias`.
        teacher_logit_scale: as `logit_scale`.
        teacher_softcap: as `softcap`.
        max_saved_bytes: memory that forward may keep so that backward recomputes less.

    Returns:
        The divergence of each row in nats: fp32 (...), and differentiable.
    """
    beta, budget = check_beta("beta", beta), check_count("max_saved_bytes", max_saved_bytes)
    student = Head.linear(hidden, weight, bias, check_transform(logit_scale, softcap, temperature))
    temperature = temperature if teacher_temperature is None else teacher_temperature
    transform = check_transform(teacher_logit_scale, teacher_softcap, temperature, "teacher_")
    check_floats("teacher_hidden", teacher_hidden, hidden.device)
    teacher = Head.linear(teacher_hidden, teacher_weight, teacher_bias, transform, "teacher_")
    if teacher_hidden.shape[:-1] != hidden.shape[:-1]:
        raise ValueError(
            f"teacher_hidden has shape {tuple(teacher_hidden.shape)} but hidden has {tuple(hidden.shape)}; "
            "pass the same rows, so that only the last size differs."
        )
    if teacher.vocab_size != student.vocab_size:
        raise ValueError(
            f"teacher_weight has a vocabulary of {teacher.vocab_size} but weight has {student.vocab_size}; use models "
            "with one tokenizer, and slice off the rows that only pad a vocabulary."
        )
    return divergence(student, teacher, beta, budget).view(hidden.shape[:-1])


def check_beta(name: str, value: object) -> float:
    """Returns `value` as a float if it is a number from 0 to 1, and raises otherwise."""
    if isinstance(value, bool) or not isinstance(value, Real | float | int):
        raise TypeError(f"{name}={value!r} has type {type(value).__name__}; pass a number from 0 to 1.")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"{name}={value!r} is out of range; pass 0 (forward KL), 1 (reverse KL) or a number between.")
    return float(value)


@torch.compiler.disable
def divergence(student: Head, teacher: Head, beta: float, budget: int) -> Tensor:
    """Returns the divergence (N,) between two checked heads, either of which may be logits."""
    hidden, weight, bias = (None if tensor is None else tensor.detach() for tensor in teacher[:3])
    saves = student.differentiable and student.weight is not None
    return _Divergence.apply(*student, hidden, weight, bias, teacher.transform, beta, budget, saves, student.trained)


class _Divergence(torch.autograd.Function):
    """Saves as `linear_logprobs` does, with the logits' gradient, up to a factor for each row, in the place of E."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        student, teacher, (beta, budget, saves, trained) = Head(*args[:4]), Head(*args[4:8]), args[8:]
        hidden = student.hidden
        _, *buffers = chunks.allocate(hidden, student.vocab_size, budget if saves else 0, trained)
        stats, values = (hidden.new_empty(*fields, len(hidden), dtype=torch.float32) for fields in ([5], []))
        if len(hidden):
            with torch.autocast(hidden.device.type, enabled=False):
                _forward(student, teacher, beta, budget, chunks.unflatten(stats, *buffers), values)
        ctx.save_for_backward(*student[:3], *teacher[:3], stats, *buffers)
        ctx.settings = student.transform, teacher.transform, beta
        return values

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_values: Tensor) -> tuple[Tensor | None, ...]:
        tensors, (transform, teacher_transform, beta) = ctx.saved_tensors, ctx.settings
        student, teacher = Head._make([*tensors[:3], transform]), Head._make([*tensors[3:6], teacher_transform])
        if student.weight is not None:
            check_gathered("weight", student.weight)
        needed = [tensor if need else None for tensor, need in zip(student[:3], ctx.needs_input_grad, strict=False)]
        if not grad_values.any():  # a divergence that is only logged may get a gradient of zeros
            return *(None if tensor is None else torch.zeros_like(tensor) for tensor in needed), *(None,) * 9
        factors = grad_values * _constant_factor(transform, beta)
        with torch.autocast(factors.device.type, enabled=False):
            grads = _backward(student, teacher, beta, chunks.unflatten(*tensors[6:]), factors, needed)
        return *grads, *(None,) * 9


def _constant_factor(transform: LogitTransform, beta: float) -> float:
    """Returns what `divergence_gradient` leaves out of the raw logits' gradient."""
    return transform.scale / transform.temperature * (1 if beta == 0 else LN2 if beta == 1 else LN2 * (1 - beta))


def _forward(student: Head, teacher: Head, beta: float, budget: int, saved: Saved, values: Tensor) -> None:
    """Fills `values` (N,) and `saved`, from the fp32 scores of one block of whole rows at a time."""
    backend, columns = backend_for(student.hidden), slice(0, student.vocab_size)
    scales = student.transform.scale_log2, teacher.transform.scale_log2
    frozen, capped = bool(saved.exp_times_weight.numel()), student.transform.softcap is not None
    blocks = list(student.blocks((8 + frozen * student.hidden.element_size()) * student.vocab_size, budget))
    scratches = [head.scratch(blocks[0].stop, columns.stop) for head in (student, teacher)]
    gradient_scratch = student.hidden.new_empty(scratches[0].shape if frozen else 0)
    for block in blocks:
        z_p, z_q = student.scores(block, columns, scratches[0]), teacher.scores(block, columns, scratches[1])
        if beta == 0:
            swapped = backend.norms_and_kl(z_q, z_p, *scales[::-1])
            stats = torch.cat([swapped[2:4], swapped[:2], swapped[4:]])
        else:
            stats = backend.norms_and_kl(z_p, z_q, *scales)
        if 0 < beta < 1:
            stats[4], from_teacher = backend.kl_to_mixture(z_p, z_q, *scales, stats[:4], beta)
            values[block] = (1 - beta) * stats[4] + beta * from_teacher
        else:
            values[block] = stats[4]
        saved.stats[:, block] = stats
        out = scratch_view(gradient_scratch, block, columns) if frozen else saved.saved_exp[block, columns]
        if width := out.shape[1]:
            backend.divergence_gradient(z_p[:, :width], z_q[:, :width], *scales, stats, beta, capped, None, out)
        if frozen and student.weight is not None:
            matmul_into(saved.exp_times_weight[block], out, student.weight, add=False)
    values.mul_(LN2).clamp_(min=0)


def _backward(
    student: Head, teacher: Head, beta: float, saved: Saved, factors: Tensor, needed: list[Tensor | None]
) -> Gradients:
    """Computes the gradients of the tensors in `needed`: hidden, weight and bias, or None. `saved` is only read."""
    backend, hidden, weight = backend_for(student.hidden), student.hidden, student.weight
    if saved.exp_times_weight.numel():
        return Gradients(backend.scale_rows(saved.exp_times_weight, factors, hidden.dtype), None, None)
    if weight is None:
        grads = Gradients(hidden.new_empty(hidden.shape), None, None)
        _recompute(student, teacher, beta, saved.stats, factors, 0, grads)
        return grads
    grads = Gradients(
        None if needed[0] is None else hidden.new_zeros(hidden.shape, dtype=torch.float32),
        None if needed[1] is None else weight.new_empty(weight.shape),
        None if needed[2] is None else weight.new_zeros(len(weight), dtype=torch.float32),
    )
    matrix = saved.saved_exp[:, : len(weight)]
    if matrix.numel():
        columns = slice(0, matrix.shape[1])
        if grads.hidden is not None:
            matmul_into(grads.hidden, matrix, weight[columns], add=False)
            grads.hidden.mul_(factors[:, None])
        if grads.weight is not None:
            matmul_into(grads.weight[columns], matrix.T, backend.scale_rows(hidden, factors, hidden.dtype), add=False)
        if grads.bias is not None:
            grads.bias[columns] = weighted_column_sums(factors, matrix)
    if matrix.shape[1] < len(weight):
        _recompute(student, teacher, beta, saved.stats, factors, matrix.shape[1], grads)
    return grads


def _recompute(
    student: Head, teacher: Head, beta: float, stats: Tensor, factors: Tensor, start: int, grads: Gradients
) -> None:
    """Builds the logits' gradient from column `start` on, one chunk at a time, and multiplies each into `grads`."""
    backend, hidden, weight = backend_for(student.hidden), student.hidden, student.weight
    scales, capped = (student.transform.scale_log2, teacher.transform.scale_log2), student.transform.softcap is not None
    # No entry exceeds 2 * KL + 2, in bits.
    narrow = hidden.dtype == torch.float16 and weight is not None
    grad_scale = fp16_scale(factors.abs() * (2 if beta == 0 else 2 * stats[4] + 2)) if narrow else 1.0
    factors, blocks = factors * grad_scale, list(spans(0, len(hidden), backend.BLOCK_ROWS))
    width = min(student.vocab_size, backend.CHUNK_COLUMNS // 2 * min(8, backend.BLOCK_ROWS // blocks[0].stop))
    scratches = [head.scratch(blocks[0].stop, width) for head in (student, teacher)]
    gradient_scratch = hidden.new_empty(scratches[0].shape)
    for columns in spans(start, student.vocab_size, width):
        accumulator = None if grads.weight is None else torch.empty_like(grads.weight[columns], dtype=torch.float32)
        for block in blocks:
            z_p, z_q = student.scores(block, columns, scratches[0]), teacher.scores(block, columns, scratches[1])
            into_logits = weight is None and grads.hidden is not None
            chunk = grads.hidden[block, columns] if into_logits else scratch_view(gradient_scratch, block, columns)  # type: ignore[index]
            backend.divergence_gradient(z_p, z_q, *scales, stats[:, block], beta, capped, factors[block], chunk)
            if grads.hidden is not None and weight is not None:
                matmul_into(grads.hidden[block], chunk, weight[columns], add=True, alpha=1 / grad_scale)
            if accumulator is not None:
                matmul_into(accumulator, chunk.T, hidden[block], add=block.start > 0, alpha=1 / grad_scale)
            if grads.bias is not None:
                grads.bias[columns].add_(chunk.sum(0, dtype=torch.float32), alpha=1 / grad_scale)
        if grads.weight is not None and accumulator is not None:
            grads.weight[columns] = accumulator
