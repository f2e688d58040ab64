"""The engine: what it computes once, which weights it uses, its memory, and its compiled layers."""

import copy
import os
import pickle
import re
import weakref
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch._dynamo.testing import CompileCounterWithBackend

from openrlhf_actor import Actor
from openrlhf_actor.rollout import engine, hf_generate, kv_cache, merged, waves

from ..loading.helpers import saved, stir_adapter, stock, with_same_adapter
from ..oracle import logged
from ..tiny import tiny_model, twin_models
from .oracle import assert_follows, assert_greedy, assert_log_probs, on_path, ragged_prompts, served_by


def seeded(actor, prompts, **options):
    return actor.generate(*prompts, generator=torch.Generator().manual_seed(0), **options)


def assert_same(got, want):
    assert [tensor.tolist() for tensor in got] == [tensor.tolist() for tensor in want]
    torch.testing.assert_close(got.log_probs, want.log_probs, atol=1e-4, rtol=0)


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def test_a_prompt_is_computed_and_stored_once_and_a_common_prefix_is_computed_once(device):
    model, oracle = twin_models(device=device)
    actor, ids = Actor(model), torch.randint(3, 131, (3, 150), device=device)
    ids[:, :140], ids[:, 140] = ids[0, :140].clone(), torch.arange(3)
    actor.generate(ids, max_new_tokens=1)
    with spy(engine.Engine, "_forward") as forward, spy(kv_cache.LayerCache, "__init__") as allocate:
        assert_log_probs(actor.generate(ids, max_new_tokens=4, n=5, eos_token_id=[]), oracle)
    assert [call.args[2].shape for call in forward.call_args_list] == [(1, 140 + 3 * 10), *[(1, 15)] * 3]
    assert [call.args[1] for call in allocate.call_args_list] == [3 * 150 + 15 * 3] * 2


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_finished_rows_are_dropped(as_on_a_gpu, monkeypatch):
    """As on a GPU, a step is repeated on the same tensors, and the host learns of an end some steps late."""
    if as_on_a_gpu:
        monkeypatch.setattr(engine.Engine, "_uses_graphs", True)
        monkeypatch.setattr(engine, "_LEAST_SPARED", 300)
        monkeypatch.setattr(engine.Graphs, "capture", lambda _, step, trusted: step)
    model, _ = twin_models("mistral")
    options = {"max_new_tokens": 70, "n": 12, "eos_token_id": range(7)}
    want = seeded(on_path(Actor(copy.deepcopy(model)), "loop"), ragged_prompts(), **options)
    with served_by("engine"), spy(engine.Engine, "decode") as decode:
        assert_same(seeded(Actor(model), ragged_prompts(), **options), want)
    sizes = [len(call.args[1]) for call in decode.call_args_list][5:]  # after the trial run
    live = want.action_mask.sum(0).tolist()[1:]
    if as_on_a_gpu:
        assert sizes[0] == 60 and 3 <= len(set(sizes)) <= 5 and sizes[-1] <= 24 and len(sizes) <= len(live) + 16
    else:
        assert sizes == live


@pytest.mark.parametrize("family", ["llama", "gpt2"])  # merged, and through peft's own layers
def test_each_call_uses_the_current_weights_and_leaves_them_alone(family, tmp_path, device):
    start = get_peft_model(stock(saved(tmp_path / "base", family)), LoraConfig(r=4, target_modules="all-linear"))
    stir_adapter(start).save_pretrained(tmp_path / "start")
    actor = Actor(tmp_path / "start", bf16=False, packing_samples=True, device_map=device)
    base, first = stock(tmp_path / "base").to(device), stock(tmp_path / "base", tmp_path / "start").to(device)

    def check(oracle):
        before = [(p, p._version, p.detach().clone()) for p in actor.parameters()], list(actor.modules())
        rollout = assert_greedy(actor, oracle, limit=3)
        assert_log_probs(rollout, oracle)
        assert list(actor.modules()) == before[1]
        for parameter, (same, version, value) in zip(actor.parameters(), before[0], strict=True):
            assert parameter is same and parameter._version == version and torch.equal(parameter, value)
        return rollout

    with served_by("engine") as log:
        rollout, state = check(first), copy.deepcopy(actor.state_dict())
    assert any("merged" in line for line in log) == (family == "llama")
    actor(**rollout._asdict()).sum().backward()
    with torch.no_grad():
        for parameter in filter(lambda p: p.requires_grad, actor.parameters()):
            parameter.data -= 0.05 * parameter.grad  # as DeepSpeed does, with no new version
    assert not torch.equal(check(with_same_adapter(copy.deepcopy(base), actor)).sequences, rollout.sequences)
    for adapter, oracle in ("off", base), ("initial", first):
        with actor.reference(adapter=adapter):
            check(oracle)
    actor.load_state_dict(state)
    check(first)


@pytest.mark.parametrize("path", ["engine", "loop"])
def test_a_step_inside_one_autocast_block_is_seen(path, device):
    actor, prompts = on_path(Actor(tiny_model().to(device)), path), ragged_prompts(device)
    with torch.autocast(device, torch.bfloat16):
        actor(**seeded(actor, prompts, max_new_tokens=2)._asdict()).sum().backward()
        torch.optim.SGD(actor.parameters(), lr=0.05).step()
        got = seeded(actor, prompts, max_new_tokens=9)
    with torch.autocast(device, torch.bfloat16):
        assert_same(got, seeded(actor, prompts, max_new_tokens=9))


def test_inference_mode(device):
    with torch.inference_mode():
        model, oracle = twin_models("qwen2", device)
        actor = stir_adapter(Actor(model, lora_rank=4))
        with served_by("engine"):
            rollout = assert_greedy(actor, with_same_adapter(oracle, actor), limit=3)
    assert not any(tensor.is_inference() for tensor in (*rollout, rollout.log_probs))  # so a loss can save them


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"lora_bias": True}, {"use_rslora": True}], ids=str)
def test_other_kinds_of_lora(settings, device):
    config = LoraConfig(
        r=4, target_modules=["q_proj", "v_proj", "lm_head"][: 2 + ("use_rslora" in settings)], **settings
    )
    model = stir_adapter(get_peft_model(tiny_model("qwen2"), config), 0.3).to(device).eval()
    with served_by("engine"):
        assert_log_probs(assert_greedy(Actor(copy.deepcopy(model)), model, limit=3), model)


@pytest.mark.parametrize(("dtype", "step"), [(torch.bfloat16, 2**-7), (torch.float16, 2**-10)], ids=str)
def test_a_merge_keeps_an_update_that_rounding_to_nearest_would_lose(dtype, step, device):
    model = get_peft_model(
        tiny_model(intermediate_size=2048), LoraConfig(r=1, lora_alpha=1, target_modules=["up_proj"])
    )
    mlp = model.to(device, dtype).model.model.layers[0].mlp
    for module in mlp.up_proj.base_layer, mlp.up_proj.lora_A["default"]:
        module.weight.data.fill_(-1.5)
    for share in 0, 0.09375:  # of a step
        mlp.up_proj.lora_B["default"].weight.data.fill_(share * step / 1.5)
        [(_, _, children)] = merged.Merge([mlp]).switches(torch.device(device))
        steps = (-1.5 - children["up_proj"].weight.double()) / step
        assert set(steps.unique().tolist()) == {0, int(share > 0)}
        assert steps.mean().item() == pytest.approx(share, rel=0.05)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_merge_keeps_what_is_not_finite(dtype, device):
    bits = torch.tensor([0x7FFFFFFF, -1, 0x7FC00000, 0x7F800000, -0x800000], dtype=torch.int32, device=device)
    want, noise = bits.view(torch.float32).to(dtype), torch.full_like(bits, 0xFFFF)
    got = merged._rounded_at_random(bits.view(torch.float32), dtype, noise)
    torch.testing.assert_close(got, want, equal_nan=True)


@pytest.mark.parametrize("fits", [True, False])
def test_4_bit_weights_are_unpacked_for_the_call_only_if_that_fits(fits, tmp_path, device, monkeypatch):
    pytest.importorskip("bitsandbytes")
    folder = saved(tmp_path, hidden_size=64, intermediate_size=64, head_dim=16, vocab_size=12)
    actor = stir_adapter(Actor(folder, load_in_4bit=True, lora_rank=4, device_map=device, packing_samples=True), 0.05)
    if not fits:
        monkeypatch.setattr(merged.Merge, "bytes", 1 << 50)
    prompt = torch.tensor([[3, 4, 5]], device=device)
    with served_by("engine") as log:
        rollout = actor.generate(prompt, max_new_tokens=2, n=2000, eos_token_id=[])
    assert any("Decoding: on merged" in line for line in log) == fits
    pairs = torch.cartesian_prod(*[torch.arange(12, device=device)] * 2)
    with torch.no_grad():
        want = actor(torch.cat([prompt.expand(144, -1), pairs], 1), torch.ones_like(pairs))
    drawn = rollout.sequences[:, 3] * 12 + rollout.sequences[:, 4]
    assert_follows(drawn, want.sum(1).exp())
    assert (rollout.log_probs - want[drawn]).abs().mean() < 0.03  # bf16


def test_a_large_request_is_served_in_waves_with_the_same_result(device, monkeypatch):
    actor, prompts, options = (
        Actor(twin_models(device=device)[0]),
        ragged_prompts(device),
        {"max_new_tokens": 9, "n": 3},
    )
    want, budget = seeded(actor, prompts, **options), 110_000
    monkeypatch.setattr(waves, "free_bytes", lambda device: budget)
    caches, allocate = [], kv_cache.LayerCache.__init__

    def note(layer, *args):
        allocate(layer, *args)
        caches.append(weakref.ref(layer.keys))
        assert sum(cache() is not None for cache in caches) <= 2  # the layers of one wave

    monkeypatch.setattr(kv_cache.LayerCache, "__init__", note)
    with spy(engine.Engine, "run") as run:
        assert_same(seeded(actor, prompts, **options), want)
    sizes = [len(call.args[3]) for call in run.call_args_list]
    assert sum(sizes) == 15 and len(sizes) > 2 and any(size % 3 for size in sizes)
    assert all(cache() is None for cache in caches)  # with no garbage collection

    with pytest.raises(ValueError, match=r"max_new_tokens=500 to a prompt of 8 tokens needs") as refusal:
        actor.generate(*prompts, max_new_tokens=500)
    room = int(re.search(r"pass max_new_tokens=(\d+) or fewer", str(refusal.value))[1])
    assert actor.generate(*prompts, max_new_tokens=room, eos_token_id=range(99)).action_mask.any()
    with pytest.raises(ValueError, match=f"pass max_new_tokens={room} or fewer"):
        actor.generate(*prompts, max_new_tokens=room + 1)
    with pytest.raises(ValueError, match=r"results alone; pass max_new_tokens=\d+ or fewer"):
        actor.generate(*prompts, max_new_tokens=10**12)


def test_transformers_loop_halves_a_batch_that_runs_out_of_memory():
    actor, prompts, options = on_path(Actor(tiny_model()), "loop"), ragged_prompts(), {"max_new_tokens": 5, "n": 2}
    want, plans = seeded(actor, prompts, eos_token_id=range(30), **options), []

    def run_out(_, args):
        plans.append(torch.backends.cuda.cudnn_sdp_enabled())
        if args[0].shape[0] > 3 and args[0].shape[1] == 1:
            raise torch.OutOfMemoryError

    actor.model.get_input_embeddings().register_forward_pre_hook(run_out)
    with spy(hf_generate, "respond") as respond:
        assert_same(seeded(actor, prompts, eos_token_id=range(30), **options), want)
    assert respond.call_count == 7 and not any(plans) and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_hook_that_comes_and_goes_takes_effect(device):
    model, oracle = twin_models(device=device)
    actor = Actor(model)
    assert_greedy(actor, oracle, limit=3)
    hooks = [m.model.layers[0].mlp.register_forward_hook(lambda _, args, out: -out) for m in (model, oracle)]
    with served_by("loop") as log:
        assert_greedy(actor, oracle, limit=3)
    assert any("hook" in line for line in log)
    for hook in hooks:
        hook.remove()
    with served_by("engine"):
        assert_greedy(pickle.loads(pickle.dumps(actor)), oracle, limit=3)


def test_a_model_that_the_engine_would_get_wrong_keeps_transformers_loop(monkeypatch):
    model, oracle = twin_models()
    monkeypatch.setattr(kv_cache, "decode_attention", lambda q, *_: q)
    with served_by("loop") as log:
        assert_greedy(Actor(model), oracle)
    assert any("other logits than its own forward" in line for line in log)


def compiling(actor, choice):
    actor.compile_layers = choice
    return actor


@pytest.mark.parametrize("family", ["qwen2", *(["gemma2", "gpt_oss"] if os.environ.get("ROLLOUT_INDUCTOR") else [])])
def test_all_layers_rows_and_lengths_share_one_compiled_graph(family):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor" if os.environ.get("ROLLOUT_INDUCTOR") else "eager")
    model, oracle = twin_models(family, layers=4)
    actor = compiling(Actor(model), True)
    with (
        mock.patch("torch._TorchCompileInductorWrapper.__call__", lambda _, *args, **__: counter(*args)),
        served_by("engine"),
    ):
        assert_log_probs(actor.generate(*ragged_prompts(), max_new_tokens=12, n=2, eos_token_id=range(25)), oracle)
        assert_log_probs(assert_greedy(actor, oracle, (torch.randint(3, 99, (4, 8)), torch.ones(4, 8)), 3), oracle)
    assert counter.frame_count == (1 if family == "qwen2" else 2)  # a window is another kind of layer


def test_a_compiled_layer_notices_a_cast_of_its_weights():
    torch.compiler.reset()
    actor, counter = compiling(Actor(tiny_model()), True), CompileCounterWithBackend("eager")
    with mock.patch("torch._TorchCompileInductorWrapper.__call__", lambda _, *args, **__: counter(*args)):
        for dtype in torch.float32, torch.bfloat16:
            for layer in actor.model.model.layers:
                layer.mlp.to(dtype)
            with torch.autocast("cpu", torch.bfloat16):  # so the layers' inputs keep their type
                actor.generate(*ragged_prompts(), max_new_tokens=3, eos_token_id=[])
    assert counter.frame_count == 2


@pytest.mark.slow
def test_inductors_settings_for_other_graphs_keep_no_weights_and_lose_no_writes(device):
    torch.compiler.reset()
    model, oracle = (model.to(device) for model in twin_models())
    actor = compiling(Actor(model), True)
    with torch._inductor.config.patch({"freezing": True, "triton.cudagraphs": True}):
        for _ in range(2):
            assert_log_probs(actor.generate(*ragged_prompts(device), max_new_tokens=4), oracle, atol=1e-3)
            for parameter in *model.parameters(), *oracle.parameters():
                parameter.data.mul_(0.8)


def test_a_compiled_layer_notices_a_new_forward_of_a_class(monkeypatch):
    model, oracle = twin_models()
    actor = compiling(Actor(model), True)
    torch.compiler.reset()
    with mock.patch("torch._TorchCompileInductorWrapper.__call__", lambda _, graph, *args, **__: graph.forward):
        assert_greedy(actor, oracle, limit=3)
        monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", lambda _, hidden: -hidden)
        assert_log_probs(assert_greedy(actor, oracle, limit=3), oracle)


def test_layers_that_do_not_compile():
    model, oracle = twin_models()
    for layer in model.model.layers:
        layer.mlp.forward = torch.compiler.disable(layer.mlp.forward)
    actor = Actor(model)
    with pytest.raises(RuntimeError, match=r"compile_layers=True.*do not compile for decoding"):
        assert_greedy(compiling(actor, True), oracle)
    with mock.patch("openrlhf_actor.rollout.compiled.why_not_worthwhile", return_value=None), logged() as log:
        assert_greedy(compiling(actor, False), oracle)
        assert not any("compiling failed" in line for line in log)
        assert_greedy(compiling(actor, None), oracle)
    assert any("compiling failed" in line for line in log)
