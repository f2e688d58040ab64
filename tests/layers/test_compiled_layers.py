"""`compile_layers`: one graph for all layers and batches, what it keeps, and when it stands back."""

import copy
import pickle
import re
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model

from openrlhf_actor import Actor, Critic
from openrlhf_actor.layers import compilable, memory
from openrlhf_actor.layers import compile as choice
from openrlhf_actor.ops.attention import backends

from ..compiling import counting_graphs, varied_batches, without_code_generation
from ..loading import test_quantized as quantized
from ..loading.helpers import saved, stir_adapter, with_same_adapter
from ..oracle import assert_matches, gradient_error, gradients, logged, one_at_a_time, ragged_batch, scores
from ..tiny import tiny_model, twin_models

pytestmark = pytest.mark.filterwarnings("error:compile_layers")
SHARED = {"packing_samples": True, "share_prefixes": True}


@pytest.fixture
def graphs(device):
    torch.compiler.reset()
    with without_code_generation(device), counting_graphs() as count:
        yield count


def compiled(model, keep_layers=0, compile_layers=True, **options):
    actor = Actor(model, **SHARED, compile_layers=compile_layers, **options).train()
    actor.gradient_checkpointing_enable(keep_layers=keep_layers)
    return actor


def with_adapter(model, **settings):
    torch.manual_seed(0)
    return stir_adapter(get_peft_model(model, LoraConfig(r=2, lora_alpha=3, target_modules="all-linear", **settings)))


@pytest.mark.parametrize(
    ("family", "overrides", "kinds"),
    [
        ("gemma2", {"attn_logit_softcapping": 0.2}, 2),  # layers with a window, and without
        ("qwen3_moe", {}, 1),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("qwen3", {}, 1), ("granite_swa", {}, 2), ("minicpm3", {}, 1), ("phi3", {}, 1)]
        ),
    ],
)
def test_one_graph_serves_every_layer_of_a_kind_and_every_batch(family, overrides, kinds, device, graphs):
    ours, stock = twin_models(family, device, layers=4, **overrides)
    actor = compiled(ours)
    with logged() as log:
        for batch in varied_batches(device):
            assert_matches(actor, stock, batch)
    assert graphs() == kinds
    assert len([line for line in log if re.match(r"Layers: compiled \w+ in [\d.]+ s", line)]) == kinds
    assert list(ours.state_dict()) == list(stock.state_dict())


def test_generated_kernels_are_right_and_give_the_same_bits_without_gradients(device):
    ours, stock = (with_adapter(model) for model in twin_models("qwen2", device))
    for model in ours, stock:
        for layer in model.get_decoder().layers:
            layer.input_layernorm.requires_grad_(True)  # a sum over the tokens
    actor, batch = compiled(ours.bfloat16()), ragged_batch(device)
    stock.load_state_dict(ours.state_dict())
    got, want, usual = scores(actor, *batch), one_at_a_time(stock, *batch), copy.deepcopy(stock).bfloat16()
    rounded = one_at_a_time(usual, *batch)
    assert (got - want).norm() < 2 * (rounded - want).norm()
    exact = gradients(stock, want)
    assert gradient_error(gradients(ours, got), exact) < 2 * gradient_error(gradients(usual, rounded), exact)
    scores(actor.eval(), *varied_batches(device)[1])  # evaluation mode compiles on another shape
    for context in torch.no_grad, torch.inference_mode:
        with context():
            again = scores(actor, *batch)
        assert torch.equal(again, got)
        assert not again.requires_grad


def test_a_graph_follows_the_adapter_through_references_and_a_late_backward(device, graphs):
    ours, stock = (with_adapter(model) for model in twin_models("qwen2", device))
    actor, batch, first = compiled(ours), ragged_batch(device), copy.deepcopy(stock)
    for model in ours, stock:
        torch.manual_seed(1)
        stir_adapter(model)
    got = scores(actor, *batch)
    with stock.disable_adapter():
        bare = one_at_a_time(stock, *batch)
    for adapter, want in 2 * [("initial", one_at_a_time(first, *batch)), ("off", bare)]:
        with actor.reference(adapter=adapter):
            torch.testing.assert_close(scores(actor, *batch).double(), want, atol=1e-4, rtol=0)
    want = gradients(stock, one_at_a_time(stock, *batch))
    with actor.reference(adapter="off"), torch.enable_grad():
        (got * 0).sum().backward(retain_graph=True)
        assert gradient_error(gradients(ours, got), want) < 1e-4
    assert graphs() == 3


@pytest.mark.parametrize(("card", "runs", "widths"), [(1 << 30, 2, 160), (300_000, 2, 64), (1, 4, 32)])
def test_layers_keep_what_fits_in_a_tenth_of_the_card(card, runs, widths, device, graphs):
    """Of width 32: the input; attention's result; and then q and the output projection, with 16 each of k and v."""
    ours, stock = twin_models("llama", device, intermediate_size=96)
    actor, ids, saved = compiled(ours), torch.arange(50, device=device)[None], []
    actor(ids[:, :1], return_logprobs=True)

    def note(tensor):
        if inside and tensor.is_floating_point() and tensor.numel() % (50 * 16) == 0:
            saved.append(tensor.numel() // 50)
        return tensor

    inside = []
    ours.model.layers[0].register_forward_pre_hook(lambda *_: inside.append(True))
    ours.model.layers[0].register_forward_hook(lambda *_: inside.clear())
    with (
        mock.patch.object(memory, "card_bytes", lambda _: card),
        mock.patch.object(backends, "choose", wraps=backends.choose) as kernel,
        torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
    ):
        assert_matches(actor, stock, (ids, torch.ones_like(ids)))
    assert kernel.call_count == runs + 2  # and one backward for each layer
    assert sum(saved) == widths


def test_layers_of_different_widths_share_the_tenth():
    """For each token these keep 32 + 16 + 16 + 32 + 32 and, with wider heads, 64 + 32 + 32 + 32 + 32."""
    model, wider = (twin_models("llama", intermediate_size=96, head_dim=size)[0] for size in (8, 16))
    model.model.layers[1] = wider.model.layers[1]
    compiled(model)
    for width, keep in (128 + 192, memory.Keep.PROJECTIONS), (128 + 191, memory.Keep.ATTENTION):
        with mock.patch.object(memory, "card_bytes", return_value=10 * 50 * 4 * width):
            assert {memory.affordable(layer, torch.empty(1, 50, 32)) for layer in model.model.layers} == {keep}


@pytest.mark.slow
def test_a_graph_follows_unfreezing_and_a_patched_class(device, graphs, monkeypatch):
    ours, stock = twin_models("llama", device)
    actor, mlp = compiled(ours), type(ours.model.layers[0].mlp)
    ours.model.layers.requires_grad_(False)
    for _ in range(2):  # Dynamo takes its short cuts from the second call on
        scores(actor, *ragged_batch(device))
    ours.model.layers.requires_grad_(True)
    assert_matches(actor, stock)
    monkeypatch.setattr(mlp, "forward", lambda self, x: self.down_proj(self.gate_proj(x) + self.up_proj(x)))
    assert_matches(actor, stock)
    assert graphs() == 3


@pytest.mark.parametrize("inherited", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_graph_follows_a_patched_helper_method(inherited, device, graphs, monkeypatch):
    ours, stock = twin_models("gemma2", device, layers=1)
    norm = type(ours.model.norm)
    for module in ours.modules() if inherited else ():
        if type(module) is norm:
            module.__class__ = type("Derived", (norm,), {})
    actor = compiled(ours)
    assert_matches(actor, stock)
    monkeypatch.setattr(norm, "_norm", lambda self, x: x * (x.square().mean(-1, keepdim=True) + 0.5).rsqrt())
    assert_matches(actor, stock)
    assert graphs() == 2


def test_hooks_run_as_they_do_uncompiled(device, graphs):
    ours, stock = twin_models("llama", device, layers=3)
    actor, calls = compiled(ours), []
    assert_matches(actor, stock)
    for model in ours, stock:
        model.model.layers[0].register_forward_hook(lambda module, args, out: out * 0.5)
        model.model.layers[2].mlp.up_proj.register_forward_hook(lambda module, args, out: out + 1)
    handle = ours.model.layers[1].self_attn.register_full_backward_pre_hook(lambda *_: calls.append(1))
    with pytest.warns(UserWarning, match="runs uncompiled: a .* has a hook"):
        assert_matches(actor, stock)
    assert calls == [1]
    handle.remove()
    for model in ours, stock:
        model.model.layers[2].mlp.up_proj._forward_hooks.clear()
    for twin in copy.deepcopy(actor), actor:
        assert_matches(twin, stock)
    assert graphs() == 1


@pytest.mark.slow
def test_a_users_compilation_of_the_model_leaves_the_layers_their_graph(device, graphs):
    ours, stock = twin_models("llama", device)
    actor = compiled(ours)
    actor.model = torch.compile(ours, backend="aot_eager")
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for batch in varied_batches(device):
            got, want = scores(actor, *batch), one_at_a_time(stock, *batch)
            assert gradient_error(gradients(ours, got), gradients(stock, want)) < 1e-4
    assert graphs() == 1


@pytest.mark.slow
def test_padded_batches_and_a_frozen_first_layer(device, graphs):
    ours, stock = twin_models("llama", device)
    for model in ours, stock:
        for module in model.model.embed_tokens, model.model.layers[0]:
            module.requires_grad_(False)
    actor = pickle.loads(pickle.dumps(Actor(ours, compile_layers=True)))
    for batch in varied_batches(device)[:3]:
        assert_matches(actor, stock, batch)
    assert graphs() == 2


@pytest.mark.slow
def test_dropout_is_recomputed_with_the_same_draws(device, graphs):
    """The gradient along a direction is the slope of the seeded forward."""
    model = with_adapter(tiny_model(attention_dropout=0.3).to(device), lora_dropout=0.3)
    actor, batch = compiled(model), ragged_batch(device)

    def seeded():
        torch.manual_seed(0)
        return scores(actor, *batch).double().sum()

    seeded().backward()
    trained = [p for p in model.parameters() if p.requires_grad]
    norm, values = torch.nn.utils.get_total_norm([p.grad for p in trained]), []
    for step in 1e-3, -2e-3:
        for parameter in trained:
            parameter.data += step * parameter.grad / norm
        values.append(seeded())
    torch.testing.assert_close(((values[0] - values[1]) / 2e-3).float(), norm, rtol=0.02, atol=0)


@pytest.mark.slow
def test_a_4_bit_model_with_an_adapter(device, graphs, tmp_path):
    actor = quantized.qlora(saved(tmp_path, **quantized.SIZES), device, **SHARED, compile_layers=True)
    actor.train().gradient_checkpointing_enable()
    oracle = with_same_adapter(quantized.dequantized(tmp_path, actor, device), actor)
    quantized.assert_as_close_as_bf16(actor, oracle, device)
    assert graphs() == 1


def test_a_layer_that_cannot_compile_raises_or_by_default_runs_as_it_is(device, graphs):
    class Untraceable(torch.nn.SiLU):
        def forward(self, x):
            return super().forward(x) if x.isfinite().all() else x

    ours, stock = twin_models("llama", device)
    ours.model.layers[0].mlp.act_fn = Untraceable()
    with pytest.raises(RuntimeError, match=r"compile_layers=True, but LlamaDecoderLayer does not compile.*False"):
        scores(compiled(ours), *ragged_batch(device))
    with mock.patch.object(torch.cuda, "is_available", lambda: True), mock.patch.object(compilable, "NARROWEST", 0):
        actor = compiled(ours, compile_layers=None)
    with mock.patch.multiple(choice, _pays=lambda _: True, _PACKAGES=""), logged() as log:
        assert_matches(actor, stock)
    assert any("not compiled: LlamaDecoderLayer does not compile" in line for line in log)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"compile_layers": False, **SHARED}, "compile_layers=False"), ({}, "packing_samples=True"), (SHARED, "a GPU")],
)
def test_the_log_says_why_nothing_is_compiled(options, reason, device, graphs):
    with logged() as log:
        scores(Actor(tiny_model().to(device), **options), *ragged_batch(device))
    assert any(line.startswith("Layers: not compiled") and reason in line for line in log)
    assert graphs() == 0


@pytest.mark.parametrize(("argument", "kind"), [([], "list"), ((1, (None, [])), "tuple")])
def test_a_layer_that_is_passed_an_object_runs_uncompiled(argument, kind, device, graphs):
    ours, stock = twin_models("llama", device)
    actor = compiled(ours)
    unused = {"position_ids": argument}  # the layers read the rotations in its place
    for layer in ours.model.layers:
        layer.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | unused), with_kwargs=True)
    with pytest.warns(UserWarning, match=f"it is passed a {kind}"):
        assert_matches(actor, stock)
    assert graphs() == 0


@pytest.mark.parametrize("facade", [Actor, Critic])
def test_compile_layers_is_a_flag(facade):
    with pytest.raises(TypeError, match="compile_layers='auto'"):
        facade(tiny_model(), compile_layers="auto")
