"""The engine on models with convolution and recurrent layers, against the stock model with no cache."""

import copy
import importlib.util
import inspect
import weakref
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from openrlhf_actor import Actor
from openrlhf_actor.ops.recurrent import backends
from openrlhf_actor.rollout import engine, state_cache, waves

from ..hybrids import HYBRIDS, forked_batch, hybrid_twins, long_run, repeating
from ..loading.helpers import stir_adapter, with_same_adapter
from ..oracle import one_at_a_time
from ..slow import slow_but
from .oracle import assert_greedy, assert_log_probs, ragged_prompts, served_by
from .test_engine import compiling, seeded, spy
from .test_gpu import GRAPHS

QWEN, COMPILED = "qwen3_5_text", "Decoding: compiled layers."
SERVED = [family for family in HYBRIDS if family != "llama4_text"]
TWO_MIXERS = {"layers": 3, "layer_types": ["linear_attention"] * 2 + ["full_attention"]}
ENDING = {"max_new_tokens": 12, "n": 3, "eos_token_id": range(15)}


@pytest.fixture(autouse=True)
def stock_code_in_plain_pytorch(monkeypatch):
    """With flash-linear-attention installed, the oracle would run its kernels: tuned for minutes, and in TF32."""
    for family in "qwen3_5", "qwen3_5_moe", "qwen3_next", "olmo_hybrid":
        source = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        for name in "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule":
            monkeypatch.setattr(source, name, inspect.unwrap(getattr(source, name)))


@pytest.mark.parametrize("packing", slow_but([False, True], False))
@pytest.mark.parametrize("family", slow_but(SERVED, QWEN, "lfm2", "bamba"))
def test_each_prompt_is_continued_as_if_alone(family, packing):
    """Two of the prompts are shorter than the convolution's window."""
    model, stock = hybrid_twins(family)
    actor = Actor(model, packing_samples=packing)
    before = [vars(module).get("forward") for module in model.modules()]
    with served_by("engine"):
        assert_log_probs(assert_greedy(actor, stock, limit=5, n=2), stock)
    assert [vars(module).get("forward") for module in model.modules()] == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "overrides"),
    [("mamba2", {"num_heads": 8}), ("zamba2", {"layers_block_type": ["mamba", "hybrid"], "use_mem_rope": True})],
    ids=["no attention", "zamba2"],
)
def test_other_kinds_of_mamba_2(family, overrides, monkeypatch):
    monkeypatch.setitem(HYBRIDS, family, overrides)
    model, stock = hybrid_twins(family)
    with served_by("engine"):
        assert_log_probs(assert_greedy(Actor(model), stock, limit=4, n=2), stock)


@pytest.mark.parametrize("repeated", slow_but([0, 1024], 0))
def test_prompts_with_common_prefixes_are_prefilled_once_and_start_from_their_own_states(repeated):
    model, stock = hybrid_twins(QWEN, **TWO_MIXERS)
    actor, (ids, mask) = Actor(model, packing_samples=True), forked_batch()
    actor.generate(ids[-1:], mask[-1:], max_new_tokens=1)
    with repeating(repeated), spy(engine.Engine, "_forward") as forward:
        rollout = actor.generate(ids, mask, max_new_tokens=4, n=2, eos_token_id=[])
    assert_log_probs(rollout, stock)
    widths = [call.args[2].shape[1] for call in forward.call_args_list]
    assert widths[0] < mask.sum() / 2 and widths[1:] == [16] * 3
    torch.testing.assert_close(actor(**rollout._asdict()), rollout.log_probs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("carried", ["windows", "states"])
def test_a_fault_in_what_is_carried_would_show_many_tokens_later(carried, monkeypatch):
    """So the other tests can fail, and so can the engine's own trial run."""
    model, stock = hybrid_twins(QWEN)
    actor, prefill = Actor(model), engine.Engine.prefill
    actor.generate(*ragged_prompts(), max_new_tokens=1)

    def swapping_rows(self, prompts, cache, most_tokens):
        logits = prefill(self, prompts, cache, most_tokens)
        for layer in getattr(cache.mixers, carried):
            layer.by_row.copy_(layer.by_row.roll(1, 0))
        return logits

    monkeypatch.setattr(engine.Engine, "prefill", swapping_rows)
    rollout = actor.generate(*ragged_prompts(), max_new_tokens=12, eos_token_id=[])
    last = one_at_a_time(stock, rollout.sequences, rollout.attention_mask)[0, :, -1]
    assert (last - rollout.log_probs[:, -1]).abs().max() > 0.01
    with served_by("loop") as log:
        Actor(copy.deepcopy(stock)).generate(*ragged_prompts(), max_new_tokens=1)
    assert any("other logits than its own forward" in line for line in log)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_rows_keep_their_states_when_others_are_dropped(as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        monkeypatch.setattr(engine.Engine, "_uses_graphs", True)
        monkeypatch.setattr(engine, "_LEAST_SPARED", 10)
        monkeypatch.setattr(engine.Graphs, "capture", lambda _, step, trusted: step)
    model, stock = hybrid_twins(QWEN)
    options = {"max_new_tokens": 28, "n": 6, "eos_token_id": range(7)} if as_on_a_gpu else ENDING
    with served_by("engine"), spy(engine.Engine, "decode") as decode:
        assert_log_probs(seeded(Actor(model), ragged_prompts(), **options), stock)
    assert len({len(call.args[1]) for call in decode.call_args_list[5:]}) > 1  # after the trial run


def test_states_count_towards_a_wave_and_are_freed_with_it(monkeypatch):
    model, stock = hybrid_twins(QWEN, linear_key_head_dim=64, linear_value_head_dim=64)
    actor, prompts, budget = Actor(model), ragged_prompts(), 1_900_000
    actor.generate(*prompts, max_new_tokens=1)
    monkeypatch.setattr(waves, "free_bytes", lambda device: budget)
    monkeypatch.setattr(waves, "PREFILL_TOKENS", 9)
    held, allocate = [], state_cache.Carried.__init__

    def note(carried, by_row):
        allocate(carried, by_row)
        held.append(weakref.ref(by_row))
        assert sum(tensor() is not None for tensor in held) <= 2  # of one wave

    monkeypatch.setattr(state_cache.Carried, "__init__", note)
    with spy(engine.Engine, "run") as run:
        assert_log_probs(seeded(actor, prompts, **ENDING), stock)
    assert [len(call.args[3]) for call in run.call_args_list] == [
        5,
        5,
        5,
    ]  # the keys and values alone would fit at once
    assert all(tensor() is None for tensor in held)  # with no garbage collection


@pytest.mark.parametrize("family", slow_but([QWEN, "qwen3_next", "olmo_hybrid"], QWEN))
def test_with_a_merged_adapter(family):
    model, stock = hybrid_twins(family)
    actor = stir_adapter(Actor(model, lora_rank=4, target_modules="all-linear"), 0.03)
    with served_by("engine"), actor.reference():
        assert_log_probs(actor.generate(*ragged_prompts(), max_new_tokens=3), stock)
    with served_by("engine") as log, mock.patch.object(actor._preparation, "_said", set()):
        assert_log_probs(actor.generate(*ragged_prompts(), max_new_tokens=4), with_same_adapter(stock, actor))
    assert any("Decoding: on merged" in line for line in log)


@pytest.mark.slow
def test_loaded_in_4_bits_with_an_adapter(tmp_path):
    pytest.importorskip("bitsandbytes")
    _, stock = hybrid_twins(QWEN, hidden_size=64, intermediate_size=64, head_dim=16, linear_value_head_dim=16)
    stock.save_pretrained(tmp_path)
    actor = Actor(tmp_path, load_in_4bit=True, lora_rank=4, target_modules="all-linear", device_map="cpu")
    stir_adapter(actor, 0.03)
    with served_by("engine") as log:
        rollout = actor.generate(*ragged_prompts(), **ENDING)
    assert any("Decoding: on merged" in line for line in log)
    with torch.no_grad():
        assert (actor(**rollout._asdict()) - rollout.log_probs)[rollout.action_mask].abs().mean() < 0.03  # bf16


@pytest.mark.slow
@pytest.mark.parametrize("packing", [False, True])
def test_each_kind_of_layer_compiles_once_for_all_rows_and_calls(packing):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("eager")
    model, stock = hybrid_twins(QWEN, **TWO_MIXERS)
    actor = compiling(Actor(model, packing_samples=packing), True)
    with mock.patch("torch._TorchCompileInductorWrapper.__call__", lambda _, *args, **__: counter(*args)):
        assert_log_probs(seeded(actor, ragged_prompts(), **ENDING), stock)
        assert_log_probs(actor.generate(torch.randint(3, 99, (4, 8)), max_new_tokens=3), stock)
    assert counter.frame_count == 2


@long_run
@pytest.mark.parametrize("family", [QWEN, "olmo_hybrid", "lfm2", "bamba"])
def test_inductor_keeps_the_writes_that_the_operators_do_not_declare(family):
    torch.compiler.reset()
    model, stock = hybrid_twins(family)
    with served_by("engine") as log:
        assert_log_probs(seeded(compiling(Actor(model), True), ragged_prompts(), **ENDING), stock)
    assert COMPILED in log


def test_a_later_layer_that_does_not_compile_advances_no_state_twice():
    torch.compiler.reset()
    model, stock = hybrid_twins(QWEN)
    mlp = model.model.layers[1].mlp
    mlp.forward = torch.compiler.disable(mlp.forward)
    with (
        mock.patch("openrlhf_actor.rollout.compiled.why_not_worthwhile", return_value=None),
        mock.patch("torch._TorchCompileInductorWrapper.__call__", lambda _, graph, *args, **__: graph.forward),
        served_by("engine") as log,
    ):
        assert_log_probs(Actor(model).generate(*ragged_prompts(), max_new_tokens=4), stock)
    assert COMPILED in log and any("compiling failed" in line for line in log)


def test_without_the_kernels_that_a_gpu_needs_transformers_loop_samples(monkeypatch):
    monkeypatch.setattr(backends, "uses_kernels", lambda tensor: True)
    monkeypatch.setattr(backends, "_checked", backends._checked.__wrapped__)
    model, stock = hybrid_twins(QWEN)
    with mock.patch.dict("sys.modules", {"openrlhf_actor.ops.recurrent.fla": None}), served_by("loop") as log:
        assert_log_probs(Actor(model).generate(*ragged_prompts(), max_new_tokens=2), stock)
    assert any("run pip install 'fla-core" in line for line in log)


@pytest.mark.slow
def test_chunked_attention_keeps_transformers_loop():
    model, stock = hybrid_twins("llama4_text")
    with served_by("loop") as log:
        assert_greedy(Actor(model), stock, limit=3)
    assert any("chunked_attention" in line for line in log)


@pytest.mark.gpu
def test_graphs_of_several_sizes_advance_each_state_once_a_token(monkeypatch):
    monkeypatch.setattr(engine, "_LEAST_SPARED", 100)
    model, stock = hybrid_twins(QWEN, "cuda", **TWO_MIXERS)
    with served_by("engine") as log, spy(engine.Graphs, "capture") as capture:
        rollout = seeded(Actor(model), ragged_prompts("cuda"), max_new_tokens=60, n=8, eos_token_id=range(5))
    assert GRAPHS in log and capture.call_count > 1
    assert_log_probs(rollout, stock, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("fla"), reason="needs fla-core")
def test_compiled_in_bf16_after_a_prefill_on_the_kernels(monkeypatch):
    """No further from the fp32 stock model than twice the stock model itself is in bf16."""
    from ..ops.recurrent.test_fla import WIDE, leave_untuned

    leave_untuned(monkeypatch)
    model, stock = hybrid_twins(QWEN, "cuda", **WIDE[QWEN], **TWO_MIXERS)
    actor = compiling(Actor(model.bfloat16()), True)
    with repeating(30), served_by("engine") as log:
        rollout = seeded(actor, forked_batch("cuda"), max_new_tokens=24, n=2, eos_token_id=[])
    assert {GRAPHS, COMPILED, "Recurrent layers: flash-linear-attention's kernels."} <= set(log)
    batch = rollout.sequences, rollout.attention_mask
    with torch.no_grad():
        exact, rounded = (one_at_a_time(stock.to(t), *batch)[0, :, -24:] for t in (torch.float32, torch.bfloat16))
    assert (rollout.log_probs - exact).norm() < 2 * (rounded - exact).norm()
