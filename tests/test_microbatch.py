import itertools
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from openrlhf_actor import microbatch, split_batch
from openrlhf_actor.distributed import errors
from openrlhf_actor.layout import pack, read_batch

from .layout.test_layout import batches


@given(batches(), st.integers(12, 40), st.booleans())
def test_every_row_is_placed_once_within_the_budget(tensors, budget, shared):
    sequences, mask, _ = tensors
    parts = split_batch(sequences, mask, max_tokens=budget, shared=shared)
    assert sorted(row for part in parts for row in part) == list(range(len(sequences)))
    for part in parts:
        assert pack(read_batch(sequences[part], mask[part]), share=shared).input_ids.size <= budget


@pytest.mark.parametrize(("shared", "budget"), [(False, 130), (True, 70)])
def test_rows_with_a_common_prompt_stay_together(shared, budget):
    prompts = torch.randint(100, (3, 20))
    prompts[:, :5] = 7  # a system prompt
    sequences = torch.cat([prompts.repeat(4, 1), torch.arange(120).view(12, 10)], 1)
    parts = split_batch(sequences, max_tokens=budget, shared=shared)
    assert sorted(parts) == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]


def test_a_row_over_the_budget_is_named():
    with pytest.raises(ValueError, match="max_tokens=2 is less than the 3 tokens of row 2"):
        split_batch(torch.ones(3, 3).long(), torch.ones(3, 3).tril(), max_tokens=2)


@pytest.mark.parametrize("spare", [1, 10], ids=["by budget", "to match another rank"])
def test_the_work_grows_in_proportion_to_the_micro_batches(spare, monkeypatch):
    def lines_run(count):
        lines = itertools.count()

        def trace(frame, event, arg):
            next(lines)
            return trace if frame.f_code.co_filename == microbatch.__file__ else None

        monkeypatch.setattr(errors, "share", lambda group, call, device, numbers: [list(numbers), [count, count]])
        sequences, before = torch.randint(1000, (count, 4)), sys.gettrace()
        sys.settrace(trace)
        try:
            parts = split_batch(sequences, max_tokens=4 * spare)
        finally:
            sys.settrace(before)
        assert sorted(parts) == [[row] for row in range(count)]
        return next(lines)

    assert lines_run(3000) < 15 * lines_run(300)
