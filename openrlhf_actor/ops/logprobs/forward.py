"""The fused head's forward: one sweep over the vocabulary, and two more for rows that overflow."""

from collections.abc import Callable

import torch
from torch import Tensor

from .backend import backend_for
from .chunks import Problem, Saved, corner, product, round_up, spans
from .softmax import Rows, summarise

# Past this sum a row is redone with its true maximum as the shift. fp32 would hold 2**127,
# but `hidden * gradient / sum` must stay clear of underflow too.
_LARGEST_SUM = 2.0**64


def forward(problem: Problem, saved: Saved) -> tuple[Tensor, Tensor]:
    """Fills `saved` and returns log-probs and entropy. A row's shift is its label's score, unless that overflows."""
    backend, rows = backend_for(problem.hidden), Rows(*saved.rows)
    saved.rows[:2] = backend.label_scores(problem.hidden, problem.weight, problem.bias, problem.labels, problem.form)
    largest = _sweep(problem, saved)
    scores = summarise(rows, problem.form)  # queued before the host waits, on the next line
    if all(wait() <= _LARGEST_SUM for wait in largest):
        return scores
    overflowed = (~(rows.others <= _LARGEST_SUM)).nonzero()
    for part in spans(0, len(overflowed), backend.BLOCK_ROWS // 8):
        _redo(problem, saved, overflowed[part, 0])
    return summarise(rows, problem.form)


def _redo(problem: Problem, saved: Saved, index: Tensor) -> None:
    """Sweeps the rows in `index` again, shifted by their maximum."""
    few = problem.only(index)
    again = Saved(saved.rows[:, index], saved.kept[index], saved.pulled[index])
    Rows(*again.rows).shift.copy_(backend_for(few.hidden).max_scores(few.hidden, few.weight, few.bias, few.form))
    _sweep(few, again)
    saved.rows[:, index], saved.kept[index], saved.pulled[index] = again


def _sweep(problem: Problem, saved: Saved) -> list[Callable[[], float]]:
    """Returns each block's largest sum, on its way to the host."""
    if not saved.pulled.numel():
        return [_sweep_block(problem, saved.rows, block, saved.kept[block]) for block in problem.blocks()]
    # Whole rows at a time: one deep product is much faster than a product for each slab.
    tokens, vocabulary = len(problem.hidden), len(problem.weight)
    most = backend_for(problem.hidden).PULL_BYTES
    fit = min(most, max(problem.budget, most // 8)) // (vocabulary * problem.hidden.element_size())
    height = min(tokens, 1 << max(0, fit.bit_length() - 1))
    scratch, largest = problem.hidden.new_empty(height, round_up(vocabulary)), []
    for block in spans(0, tokens, height):
        slab = corner(scratch, block, slice(0, vocabulary))
        largest.append(_sweep_block(problem, saved.rows, block, slab))
        product(saved.pulled[block], slab, problem.weight, add=False)
    return largest


def _sweep_block(problem: Problem, fields: Tensor, block: slice, slab: Tensor) -> Callable[[], float]:
    """Fills the block's sums, and `slab` with as many columns of E as it has."""
    backend, form, vocabulary = backend_for(problem.hidden), problem.form, len(problem.weight)
    rows, kept = Rows(*fields[:, block]), min(slab.shape[1], vocabulary)
    parts = [(slice(0, kept), slab[:, :kept]), (slice(kept, vocabulary), None)]
    sums = [backend.exp_sums(*problem.tile(block, c), rows.shift, form, out) for c, out in parts if c.start < c.stop]
    fields[2:, block] = sum(sums[1:], sums[0])
    largest = _send_to_host(rows.others.max())
    if kept:
        # With the label's term inside the slab, dW needs no scatter, and so no atomics.
        value = -rows.others if form.softcap is None else rows.others * (rows.label**2 - 1)
        labels = problem.labels[block, None]
        column = labels.clamp(max=kept - 1)
        slab.scatter_(1, column, value[:, None].to(slab.dtype).where(labels < kept, slab.gather(1, column)))
    return largest


def _send_to_host(value: Tensor) -> Callable[[], float]:
    """The result waits for `value` alone, so the host goes on while the device works on what was queued after it."""
    if not value.is_cuda:
        return value.item
    copy = value.to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(value.device).record_event()

    def wait() -> float:
        arrived.synchronize()
        return copy.item()

    return wait
