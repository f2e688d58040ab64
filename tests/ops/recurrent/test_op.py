"""The convolution and recurrence operators on their references."""

import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from openrlhf_actor.layers.metadata import AttentionMetadata
from openrlhf_actor.layout import pack, read_batch
from openrlhf_actor.ops.recurrent import backends, encode_tree, reference
from openrlhf_actor.ops.recurrent.tree import levels

from ...hybrids import forked_batch, repeating
from .oracle import KINDS, assert_exact, draw, run


def metadata_of(*batch):
    layout = pack(read_batch(*batch), share=True)
    metadata = AttentionMetadata(layout.segments, torch.device("cpu"))
    metadata.prepare_tree()
    return metadata, layout.input_ids.size


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("share", "repeated"), [(False, 0), (True, 0), (True, 30), (True, 1024)])
def test_matches_float64(kind, share, repeated, device):
    with repeating(repeated):
        assert_exact(kind, forked_batch(), share, device)


@given(
    st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=7), min_size=1, max_size=6),
    st.sampled_from(["convolution", "delta rule"]),
    st.integers(0, 4),
)
def test_any_tree(samples, kind, repeated):
    sequences = torch.nn.utils.rnn.pad_sequence([torch.tensor(sample) for sample in samples], batch_first=True)
    with repeating(repeated):
        assert_exact(kind, (sequences, sequences > 0))


def test_a_prompt_runs_once_and_short_forks_take_no_launch():
    sequences = torch.zeros(8, 1300, dtype=torch.long)
    for row in range(8):  # the responses part one after another
        sequences[row, 1200 + 3 * row :] = row + 1
    plan = levels(metadata_of(sequences)[0].tree, torch.device("cpu"))
    assert [sorted(level.lengths) for level in plan.sequences] == [[1200], [*range(3, 19, 3), *[100] * 8]]


@pytest.mark.parametrize("kind", ["convolution", "delta rule"])
def test_the_registration_agrees_with_the_function(kind):
    metadata, tokens = metadata_of(*forked_batch(scale=1))
    given = draw(kind, tokens)
    inputs = list(given.values()) if "x" in given else [given[name] for name in ("v", "q", "k", "g", "beta")]
    operator = torch.ops.openrlhf_actor.convolution if "x" in given else torch.ops.openrlhf_actor.recurrence
    torch.library.opcheck(operator.default, (inputs, metadata.tree, None, True))


def test_a_sample_that_a_ring_cuts_is_one_sequence():
    segments = pack(read_batch(torch.zeros(1, 5000, dtype=torch.long)), ranks=4).segments
    plan = levels(encode_tree(*segments.tree, segments.cu_seqlens_q[-1], 4), torch.device("cpu"))
    assert [sorted(level.lengths) for level in plan.sequences] == [[1, 1, 1, 1, 5000]]  # each rank has a filler


def test_tokens_that_do_not_fit_the_tree_are_refused():
    metadata, tokens = metadata_of(*forked_batch(scale=1))
    with pytest.raises(ValueError, match=f"{tokens + 1} rows for {tokens} tokens"):
        run(metadata, draw("delta rule", tokens + 1))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(backends, "uses_kernels", lambda tensor: True)
    monkeypatch.setattr(backends, "_LENGTHS", (2, 67, 300, 1))
    backends._checked.cache_clear()
    yield
    backends._checked.cache_clear()


def test_a_missing_library_is_named(as_on_a_gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "openrlhf_actor.ops.recurrent.fla", None)
    with pytest.raises(ImportError, match=r"pip install 'fla-core.*packing_samples=False"):
        assert_exact("delta rule", forked_batch(scale=1))


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("convolution", lambda history: None, "convolution is wrong.*output"),
        ("convolution", lambda history: history.detach() + 0 * history, "gradient of history"),
        ("delta rule", lambda state: None, "recurrence is wrong.*output"),
        ("mamba-2", lambda state: state.detach() + 0 * state, "gradient of initial_state"),
    ],
)
def test_a_kernel_that_loses_its_prefix_raises(kind, change, message, as_on_a_gpu, monkeypatch):
    def broken(function):
        return lambda *args: function(*args[:-3], None if args[-3] is None else change(args[-3]), *args[-2:])

    kernels = SimpleNamespace(convolution=broken(reference.convolution), recurrence=broken(reference.recurrence))
    monkeypatch.setattr(backends, "_load", lambda: kernels)
    with repeating(0), pytest.raises(RuntimeError, match=message):
        assert_exact(kind, forked_batch(scale=1))


@pytest.mark.parametrize("kind", KINDS)
def test_a_right_kernel_is_accepted(kind, as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(backends, "_load", lambda: reference)
    with repeating(0):
        assert_exact(kind, forked_batch(scale=1), dtype=torch.bfloat16, tolerance=0.02)
