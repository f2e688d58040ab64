"""The engine on Qwen4's indexed attention, against the stock model with no cache."""

from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

from openrlhf_actor import Actor
from openrlhf_actor.rollout import engine, indexed, kv_cache, waves

from ..hybrids import QWEN4_MOE, forked_batch, hybrid_twins
from ..loading.helpers import stir_adapter, with_same_adapter
from ..slow import slow_but
from .oracle import assert_log_probs, ragged_prompts, served_by
from .test_engine import compiling, seeded, spy
from .test_gpu import GRAPHS

QWEN = "qwen4_text"
TWO_OF_EACH = {"layers": 4, "layer_types": ["linear_attention", "indexed_attention"] * 2}
LONG = {"max_new_tokens": 18, "n": 2, "eos_token_id": range(5)}  # far more tokens than a query keeps


@pytest.fixture(autouse=True)
def unwritten_slots_hold_nan(monkeypatch):
    allocate = kv_cache.LayerCache.__init__

    def spoiled(layer, *args):
        allocate(layer, *args)
        layer.keys.fill_(torch.nan), layer.values.fill_(torch.nan)

    monkeypatch.setattr(kv_cache.LayerCache, "__init__", spoiled)


@pytest.mark.parametrize("family", slow_but([QWEN, *QWEN4_MOE], QWEN))
def test_prompts_are_prefilled_once_and_rows_choose_their_own_keys(family):
    """The prompts end at every place in a group, and fork inside some."""
    (model, stock), (ids, mask) = hybrid_twins(family, **TWO_OF_EACH, indexer_n_heads=16), forked_batch(scale=3)
    with served_by("engine"), spy(engine.Engine, "prefill") as prefill, spy(engine.Engine, "decode") as decode:
        assert_log_probs(seeded(Actor(model), (ids, mask), **LONG), stock)
    assert [len(call.args[1]) for call in prefill.call_args_list[1:]] == [len(ids)]  # after the trial run
    assert len({len(call.args[1]) for call in decode.call_args_list[5:]}) > 1


def test_other_keys_would_show(monkeypatch):
    model, stock = hybrid_twins(QWEN)
    actor, update = Actor(model), indexed.IndexedStep.update_compressed_states
    actor.generate(*ragged_prompts(), max_new_tokens=1)
    monkeypatch.setattr(indexed.IndexedStep, "update_compressed_states", lambda *a, **k: -update(*a, **k))
    with pytest.raises(AssertionError, match="not close"):
        assert_log_probs(seeded(actor, ragged_prompts(), **LONG), stock, atol=0.01)


@pytest.mark.slow
def test_in_waves_with_an_adapter(monkeypatch):
    monkeypatch.setattr(waves, "MAX_ROWS", 5)
    model, stock = hybrid_twins(QWEN)
    actor = stir_adapter(Actor(model, packing_samples=True, lora_rank=4, target_modules="all-linear"), 0.03)
    with served_by("engine"), actor.reference():
        assert_log_probs(seeded(actor, forked_batch(scale=3), **LONG), stock)
    assert_log_probs(seeded(actor, forked_batch(scale=3), **LONG), with_same_adapter(stock, actor))


@pytest.mark.slow
def test_between_compiled_layers():
    torch.compiler.reset()
    model, stock = hybrid_twins(QWEN, **TWO_OF_EACH)
    with served_by("engine") as log:
        assert_log_probs(seeded(compiling(Actor(model), True), ragged_prompts(), **LONG), stock)
    assert "Decoding: compiled layers." in log


def test_a_step_reads_nothing_on_the_host():
    """A CUDA graph could not replay it. Fake tensors have no values to read."""
    attention = hybrid_twins(QWEN)[0].model.layers[1].self_attn
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        attended = mock.Mock(keys=torch.empty(60, 2, 8), values=torch.empty(60, 2, 8))
        pooled = mock.Mock(keys=torch.empty(60, 12), values=torch.empty(60, 8))
        step = indexed.IndexedStep(attention, attended, pooled, torch.empty(3, 4, dtype=torch.int64), 20)
        assert step.run(torch.empty(1, 3, 32), (torch.empty(1, 3, 2),) * 2)[0].shape == (1, 3, 32)


def test_one_long_prompt_does_not_pad_many_short_ones():
    lengths = [2, 2, 9, 2, 2, 2, 30]
    assert list(engine.chunks(lengths, 20)) == [(0, 6), (6, 7)]
    assert list(engine.chunks(lengths, 20, padded=True)) == [(0, 2), (2, 4), (4, 6), (6, 7)]


@pytest.mark.gpu
def test_in_a_cuda_graph():
    model, stock = hybrid_twins(QWEN, "cuda")
    with served_by("engine") as log:
        rollout = seeded(Actor(model), ragged_prompts("cuda"), **LONG)
    assert GRAPHS in log
    assert_log_probs(rollout, stock, atol=1e-3)
