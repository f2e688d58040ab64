"""Packed hybrid models against the stock model on one sample at a time."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from accelerate import cpu_offload
from transformers import CONFIG_MAPPING

from openrlhf_actor import Actor
from openrlhf_actor.layers.attention import mixer_functions
from openrlhf_actor.ops.recurrent import reference

from ..compiling import counting_graphs, without_code_generation
from ..hybrids import HYBRIDS, forked_batch, hybrid_twins, long_run, repeating
from ..loading.helpers import assert_same_scores, stir_adapter, with_same_adapter
from ..oracle import MODES, assert_matches, one_at_a_time, ragged_batch, scores
from ..rollout.oracle import assert_greedy
from ..tiny import tiny_model
from .test_compile import varied_batches


@pytest.mark.parametrize("mode", ["packed", "shared"])
@pytest.mark.parametrize("family", HYBRIDS)
def test_matches_the_stock_model(family, mode):
    ours, stock = hybrid_twins(family)
    with repeating(0):
        assert_matches(Actor(ours, temperature=0.7, **MODES[mode]).train(), stock, forked_batch())


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_zamba2_with_rotary_attention(checkpointing, monkeypatch):
    monkeypatch.setitem(HYBRIDS, "zamba2", {"layers_block_type": ["mamba", "hybrid"], "use_mem_rope": True})
    ours, stock = hybrid_twins("zamba2")
    actor = Actor(ours, **MODES["shared"]).train()
    if checkpointing:
        actor.gradient_checkpointing_enable()
    with repeating(0):
        assert_matches(actor, stock, forked_batch())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "llama4_text", "qwen4_text"])
def test_with_lora_and_checkpointing(family, reentrant):
    ours, stock = hybrid_twins(family)
    actor = stir_adapter(Actor(ours, lora_rank=4, target_modules="all-linear", **MODES["shared"]), 0.03).train()
    actor.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with actor.reference():
        assert_same_scores(actor, stock)
    assert_matches(actor, with_same_adapter(stock, actor))


@pytest.mark.filterwarnings("error:compile_layers")
@pytest.mark.parametrize(
    ("family", "overrides", "graphs"),
    [
        ("qwen3_5_text", {"layers": 3, "layer_types": ["linear_attention"] * 2 + ["full_attention"]}, 2),
        pytest.param("llama4_text", {}, 2, marks=pytest.mark.slow),  # only attention compiles; one kind scales queries
        ("qwen3_5_moe_text", {"layers": 3, "layer_types": ["linear_attention"] * 3}, 1),
        *(
            pytest.param(*case, marks=long_run)
            for case in [
                ("olmo_hybrid", {}, 2),
                ("qwen3_next", {}, 2),
                ("qwen4_moe_text", {}, 3),
                ("qwen4_exp_text", {}, 3),
                ("granitemoehybrid", {}, 2),
                ("qwen4_text", {}, 3),  # one more for a single row
                ("lfm2", {}, 2),
                ("bamba", {}, 2),
                ("falcon_h1", {}, 1),
                ("llama4_text", {"moe_layers": []}, 2),
            ]
        ),
    ],
)
def test_compiled_layers_serve_every_batch(family, overrides, graphs):
    torch.compiler.reset()
    ours, stock = hybrid_twins(family, **overrides)
    actor = Actor(ours, compile_layers=True, **MODES["shared"]).train()
    actor.gradient_checkpointing_enable()
    with without_code_generation("cpu"), counting_graphs() as compiled, repeating(0):
        for batch in varied_batches():
            assert_matches(actor, stock, batch)
        assert_same_scores(actor, stock)
    assert compiled() == graphs


@long_run
@pytest.mark.filterwarnings("error:compile_layers")
def test_a_compiled_mixer_beside_experts_survives_copies_sampling_and_other_actors():
    torch.compiler.reset()
    ours, stock = hybrid_twins("qwen3_5_moe_text")
    with without_code_generation("cpu"), counting_graphs() as compiled:
        actor = Actor(ours, compile_layers=True, **MODES["shared"])
        assert_matches(actor, stock)
        assert_greedy(actor, stock)
        assert_matches(copy.deepcopy(actor), stock)
        assert_matches(Actor(ours, compile_layers=True, **MODES["shared"]), stock)
        assert_matches(Actor(ours), stock)
        assert_matches(actor, stock)
    assert compiled() == 2


@pytest.mark.parametrize("family", ["qwen3_5_text", "bamba"])
@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
def test_16_bits_are_as_exact_as_the_stock_models(family, autocast):
    ours, stock = hybrid_twins(family)
    batch = forked_batch(scale=2)
    want = one_at_a_time(stock, *batch)
    with torch.autocast("cpu", enabled=autocast):
        got = scores(Actor(ours if autocast else ours.bfloat16(), **MODES["shared"]), *batch)
        rounded = one_at_a_time(stock if autocast else stock.bfloat16(), *batch)
    got.sum().backward()
    assert (got - want).norm() < 1.5 * (rounded - want).norm()


@pytest.mark.parametrize("family", ["qwen3_5_text", "falcon_h1", "qwen4_text"])
@pytest.mark.parametrize("repeated", [0, 1024])
def test_a_nan_stays_in_its_sample(family, repeated):
    ours, stock = hybrid_twins(family, pad_token_id=None)
    ours.get_input_embeddings().weight.data[2] = torch.nan
    actor = Actor(ours, **MODES["shared"])
    for row in 0, 1, 3, 6:
        sequences, mask = forked_batch(scale=1)
        sequences[row, -2] = 2
        clean = torch.arange(len(mask)) != row
        with repeating(repeated), torch.no_grad():
            got, want = scores(actor, sequences, mask), one_at_a_time(stock, sequences[clean], mask[clean])
        assert got[:, row].isnan().any()
        torch.testing.assert_close(got[:, clean].double(), want, atol=1e-4, rtol=0)


def test_a_batch_of_padding_and_a_single_token():
    actor = Actor(hybrid_twins("qwen3_5_text")[0], **MODES["shared"])
    sequences, mask = ragged_batch()
    for rows in [4], [5]:
        got = scores(actor, sequences[rows], mask[rows])
        got.sum().backward()
        assert not got.any()
        assert not any(p.grad.any() for p in actor.parameters())


@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h", "llama4_text", "qwen4_text"])
def test_the_model_still_runs_unpacked_and_no_other_changes(family):
    ours, stock = hybrid_twins(family)
    source = vars(inspect.getmodule(type(ours)))
    before, ids = dict(source), ragged_batch()[0]
    actor = Actor(ours, **MODES["shared"])
    assert_same_scores(actor, stock)
    assert source == before
    torch.testing.assert_close(ours(ids, use_cache=False).logits, stock(ids, use_cache=False).logits, atol=1e-4, rtol=0)
    assert_matches(Actor(ours), stock)


@pytest.mark.parametrize("built", [False, True])
def test_a_loaded_model_survives_train_and_eval_and_saves(built, tmp_path):
    """With the `kernels` package, transformers would give the mixers their own `forward` back."""
    _, stock = hybrid_twins("qwen3_5_text")
    stock.save_pretrained(tmp_path / "in")
    source = type(stock).from_pretrained(tmp_path / "in") if built else tmp_path / "in"
    actor = Actor(source, bf16=False, **MODES["shared"])
    for training in True, False:
        assert_same_scores(actor.train(training), stock)
    actor.save_pretrained(tmp_path / "out")
    assert_same_scores(actor, type(stock).from_pretrained(tmp_path / "out"))


def test_a_packed_hybrid_generates():
    ours, stock = hybrid_twins("qwen3_5_text")
    assert_greedy(Actor(ours, **MODES["shared"]), stock, limit=4)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
def test_a_copy_runs_its_own_weights_and_the_original_is_freed(clone):
    ours, stock = hybrid_twins("qwen3_5_text")
    actor = clone(Actor(ours, **MODES["shared"]))
    gc.collect()
    gc.disable()
    try:
        mixer = weakref.ref(ours.model.layers[0].linear_attn)
        del ours
        assert mixer() is None
    finally:
        gc.enable()
    assert_matches(actor, stock)


@pytest.mark.parametrize("first", ["offload", "actor"])
def test_offloaded_weights(first):
    ours, stock = hybrid_twins("qwen3_5_text")
    actor = Actor(cpu_offload(ours, "cpu") if first == "offload" else ours, **MODES["shared"])
    if first == "actor":
        cpu_offload(ours, "cpu")
    assert_same_scores(actor, stock)


def with_keywords(**changes):
    def fault(mixer, monkeypatch):
        mixer.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | changes), with_kwargs=True)

    return fault


def mix_in_a_projection(mixer, monkeypatch):
    mixer.in_proj_a.register_forward_hook(lambda module, args, out: out + out.cumsum(1) / 4)


def scan_another_way(mixer, monkeypatch):
    real = reference.recurrence
    monkeypatch.setattr(reference, "recurrence", lambda q, k, v, g, *rest: real(q, k, v, 20 * g, *rest))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (with_keywords(attention_mask=None), "is not given the packed mask"),
        (with_keywords(dilation=2), r"takes \['dilation'\]"),
        (mix_in_a_projection, "mixes tokens outside attention"),
        (scan_another_way, "other results when packed"),
    ],
)
def test_the_probe_refuses_a_mixer_that_would_be_wrong(fault, message, monkeypatch):
    model, _ = hybrid_twins("qwen3_5_text")
    fault(model.model.layers[0].linear_attn, monkeypatch)
    with pytest.raises(ValueError, match=f"Qwen3_5ForCausalLM.*{message}.*packing_samples=False"):
        scores(Actor(model, packing_samples=True), *ragged_batch())
    assert not any("forward" in vars(module) for module in (model.model, model.model.layers[0].linear_attn))


def test_a_recurrence_that_is_not_replaced_is_refused(monkeypatch):
    monkeypatch.delitem(mixer_functions.RECURRENCES, "torch_chunk_gated_delta_rule")
    with pytest.raises(ValueError, match="Qwen3NextGatedDeltaNet is not a gated delta rule"):
        Actor(tiny_model("qwen3_next"), packing_samples=True)


@pytest.mark.skipif("qwen4_moe_text" not in CONFIG_MAPPING, reason="needs a newer transformers")
def test_an_embedding_of_n_grams_is_refused():
    n_grams = {"ple_layer_ids": [1], "ngram_vocab_size_base": 50, "split_ngram_parts": 1, "eos_token_id": 1}
    with pytest.raises(ValueError, match=r"PLE\w* is not a gated delta rule.*packing_samples=False"):
        Actor(tiny_model("qwen4_moe_text", **n_grams), packing_samples=True)


def test_a_mixer_with_a_forward_of_its_own_is_refused():
    model = tiny_model("qwen3_next")
    model.model.layers[0].linear_attn.forward = lambda hidden_states, **_: hidden_states
    with pytest.raises(ValueError, match="Qwen3NextGatedDeltaNet has been given another forward"):
        Actor(model, packing_samples=True)


def test_losing_the_mask_after_the_probe_raises():
    model, stock = hybrid_twins("lfm2")
    actor = Actor(model, packing_samples=True)
    assert_same_scores(actor, stock)
    del model.model.forward
    with pytest.raises(ValueError, match="Lfm2ShortConv is not given the packed mask"):
        scores(actor, *ragged_batch())
