"""The fused head's forward: one sweep over the vocabulary, and two more for rows that overflow."""

from collections.abc import Callable

import torch
from torch import Tensor

from .backend import backend_for
from .chunks import Problem, Saved, matmul_into, round_up, scratch_view, spans
from .softmax import RowStats, log_probs_and_entropy

# Past this sum a row is redone with its true maximum as the shift. fp32 would hold 2**127,
# but `hidden * gradient / sum` must stay clear of underflow too.
_MAX_SUM_EXP = 2.0**64


def forward(problem: Problem, saved: Saved) -> tuple[Tensor, Tensor]:
    """Computes log-probabilities and entropy, both (N,), and fills `saved`.

    A row's shift is its label's score, or its largest score if the first choice overflows.
    """
    return start_forward(problem, saved)()


def start_forward(problem: Problem, saved: Saved) -> Callable[[], tuple[Tensor, Tensor]]:
    """Queues the sweep of `forward`, and returns a function that waits for it and does the rest."""
    backend, stats = backend_for(problem.hidden), RowStats(*saved.stats)
    saved.stats[:2] = backend.label_scores(
        problem.hidden, problem.weight, problem.bias, problem.labels, problem.transform
    )
    largest = _sweep(problem, saved)
    scores = log_probs_and_entropy(stats, problem.transform)

    def finish() -> tuple[Tensor, Tensor]:
        if all(wait() <= _MAX_SUM_EXP for wait in largest):
            return scores
        overflowed = (~(stats.sum_exp <= _MAX_SUM_EXP)).nonzero()
        for part in spans(0, len(overflowed), backend.BLOCK_ROWS // 8):
            _sweep_from_max(problem, saved, overflowed[part, 0])
        return log_probs_and_entropy(stats, problem.transform)

    return finish


def _sweep_from_max(problem: Problem, saved: Saved, index: Tensor) -> None:
    """Sweeps the rows in `index` again with their largest score as the shift, and overwrites them in `saved`."""
    subset = problem.select_rows(index)
    subset_saved = Saved(saved.stats[:, index], saved.saved_exp[index], saved.exp_times_weight[index])
    maximum = backend_for(subset.hidden).max_scores(subset.hidden, subset.weight, subset.bias, subset.transform)
    RowStats(*subset_saved.stats).shift.copy_(maximum)
    _sweep(subset, subset_saved)
    saved.stats[:, index], saved.saved_exp[index], saved.exp_times_weight[index] = subset_saved


def _sweep(problem: Problem, saved: Saved) -> list[Callable[[], float]]:
    """Fills `saved` from the shifts in it. Returns, for each block, a function that waits for its largest sum_exp."""
    if not saved.exp_times_weight.numel():
        return [_sweep_block(problem, saved.stats, block, saved.saved_exp[block]) for block in problem.blocks()]
    # Whole rows at a time: one product over the vocabulary is much faster than one for each chunk.
    num_rows, vocab_size = len(problem.hidden), len(problem.weight)
    max_bytes = backend_for(problem.hidden).EXP_SCRATCH_BYTES
    max_rows = min(max_bytes, max(problem.budget, max_bytes // 8)) // (vocab_size * problem.hidden.element_size())
    block_rows = min(num_rows, 1 << max(0, max_rows.bit_length() - 1))
    scratch, largest = problem.hidden.new_empty(block_rows, round_up(vocab_size)), []
    for block in spans(0, num_rows, block_rows):
        chunk = scratch_view(scratch, block, slice(0, vocab_size))
        largest.append(_sweep_block(problem, saved.stats, block, chunk))
        matmul_into(saved.exp_times_weight[block], chunk, problem.weight, add=False)
    return largest


def _sweep_block(problem: Problem, all_stats: Tensor, block: slice, chunk: Tensor) -> Callable[[], float]:
    """Writes one block's sums to `all_stats` (4, N), and the first K columns of its E to `chunk` (block, K).

    Returns a function that waits for the block's largest sum_exp.
    """
    backend, transform, vocab_size = backend_for(problem.hidden), problem.transform, len(problem.weight)
    stats, num_saved = RowStats(*all_stats[:, block]), min(chunk.shape[1], vocab_size)
    parts = [(slice(0, num_saved), chunk[:, :num_saved]), (slice(num_saved, vocab_size), None)]
    maxima = None if problem.maxima is None else problem.maxima[block]
    sums = [
        backend.exp_sums(*problem.tile(block, columns), stats.shift, transform, out, maxima)
        for columns, out in parts
        if columns.start < columns.stop
    ]
    all_stats[2:, block] = sum(sums[1:], sums[0])
    largest = async_item(stats.sum_exp.max())
    if num_saved:
        # With the label's term inside the chunk, the weight's gradient needs no scatter, and so no atomics.
        value = -stats.sum_exp if transform.softcap is None else stats.sum_exp * (stats.label_score**2 - 1)
        labels = problem.labels[block, None]
        column = labels.clamp(max=num_saved - 1)
        chunk.scatter_(1, column, value[:, None].to(chunk.dtype).where(labels < num_saved, chunk.gather(1, column)))
        problem.clear_excluded(chunk[:, :num_saved], block, 0)
    return largest


def async_item(value: Tensor) -> Callable[[], float]:
    """Starts copying the scalar `value` to the host, and returns a function that waits for it."""
    # Unlike `item()`, the wait does not cover work that is queued later, so the device stays busy.
    if not value.is_cuda:
        return value.item
    copy = value.to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(value.device).record_event()

    def wait() -> float:
        arrived.synchronize()
        return copy.item()

    return wait
