"""`gradient_checkpointing_enable(offload=True)`: inputs in host memory, and MLPs in tiles."""

import weakref
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from openrlhf_actor import Actor
from openrlhf_actor.layers import offload

from ..compiling import counting_graphs, tiles_of, without_code_generation
from ..oracle import MODES, assert_matches, gradient_error, gradients, logged, one_at_a_time, ragged_batch, scores
from ..tiny import VOCABULARY, tiny_config, tiny_model, twin_models
from .test_compiled_layers import with_adapter


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(offload, "_CHUNK_BYTES", 1000)


def offloaded(model, settings=None, keep_layers=0, **options):
    actor = Actor(model, **options).train()
    actor.gradient_checkpointing_enable(settings, keep_layers=keep_layers, offload=True)
    return actor


@pytest.mark.parametrize(
    ("family", "mode", "lora", "reentrant"),
    [
        ("llama", "padded", False, False),
        ("qwen2", "shared", True, False),
        ("qwen2", "packed", True, True),
        ("gemma2", "packed", False, False),
        ("qwen2_moe", "shared", False, False),
        ("gpt_oss", "packed", False, False),
        ("gpt2", "padded", False, False),
    ],
)
def test_values_and_gradients_match(family, mode, lora, reentrant, device):
    ours, stock = (with_adapter(model) if lora else model for model in twin_models(family, device))
    actor = offloaded(ours, {"use_reentrant": reentrant}, **MODES[mode]).eval()
    with tiles_of(13), logged() as log:
        assert_matches(actor, stock)
        trained = scores(actor, *ragged_batch(device))
        with torch.no_grad():
            assert torch.equal(scores(actor, *ragged_batch(device)), trained)
    assert "Layers: MLPs run in tiles." in log


@pytest.mark.parametrize("compile_layers", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_only_the_kept_layers_inputs_stay_where_they_were(compile_layers, device):
    ours, stock = twin_models("llama", device, layers=4)
    actor, batch = (
        offloaded(ours, keep_layers=1, packing_samples=True, compile_layers=compile_layers),
        ragged_batch(device),
    )
    scores(actor, batch[0][:1, :1], batch[1][:1, :1])
    storages = []
    for layer in ours.model.layers:
        layer.register_forward_pre_hook(lambda _, args: storages.append(weakref.ref(args[0].untyped_storage())))
    with without_code_generation(device), counting_graphs() as graphs:
        got = scores(actor, *batch)
    assert [storage() is not None for storage in storages] == [False, False, False, True]
    assert graphs() <= 2 * compile_layers
    assert gradient_error(gradients(ours, got), gradients(stock, one_at_a_time(stock, *batch))) < 1e-4


def test_an_mlp_never_sees_more_than_a_tile_and_recomputes_it_as_it_ran():
    ours, stock = (with_adapter(model, lora_dropout=0.5).eval() for model in twin_models())
    actor, batch = offloaded(ours, packing_samples=True).eval(), ragged_batch()
    scores(actor, *batch)
    with tiles_of(10), mock.patch("torch.nn.functional.silu", wraps=torch.nn.functional.silu) as gate:
        got = scores(actor, *batch)
        actor.train()
        got = gradients(ours, got)
    assert max(call.args[0].shape[1] for call in gate.call_args_list) == 10
    assert gradient_error(got, gradients(stock, one_at_a_time(stock, *batch))) < 1e-4


def test_a_hook_inside_an_mlp_sees_the_whole_batch():
    actor, seen = offloaded(tiny_model(), packing_samples=True, share_prefixes=False), set()
    scores(actor, *ragged_batch())
    actor.model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, args, out: seen.add(out.shape[1]))
    with tiles_of(10), logged() as log:
        scores(actor, *ragged_batch()).sum().backward()
    assert len(seen) == 1
    assert seen.pop() > 40
    assert any("is not tiled" in line for line in log)


def test_enabling_again_or_disabling_undoes_it():
    actor = offloaded(tiny_model())
    actor.gradient_checkpointing_enable()
    with tiles_of(10), logged() as log, mock.patch.object(offload, "_to_host") as to_host:
        scores(actor, *ragged_batch())
    assert not to_host.called
    assert not any("tile" in line for line in log)
    actor.gradient_checkpointing_enable(offload=True)
    actor.gradient_checkpointing_disable()
    assert not any("forward" in vars(module) for module in actor.model.model.modules())
    with pytest.raises(TypeError, match="offload='cpu'"):
        actor.gradient_checkpointing_enable(offload="cpu")


@pytest.mark.gpu
def test_a_batch_just_under_the_limit_of_2_to_the_31_elements(monkeypatch):
    """The last sample has the largest offsets, and must get what it gets alone."""
    if torch.cuda.mem_get_info()[0] < 70 << 30:
        pytest.skip("needs 70 GiB")
    monkeypatch.undo()  # small chunks would number millions
    sizes = {"hidden_size": 4096, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(tiny_config(layers=1, model_type="llama", head_dim=128, **sizes))
    actor = offloaded(model.bfloat16(), packing_samples=True, use_liger_kernel=True, compile_layers=False)
    ids, found = torch.randint(VOCABULARY, (255, 2048), device="cuda"), []
    for rows in ids, ids[-1:]:
        values = scores(actor, rows, torch.ones_like(rows))[:, -1]
        found.append((values.detach(), gradients(model, values)))
    torch.testing.assert_close(found[0][0], found[1][0], atol=0.05, rtol=0)
    assert gradient_error(found[0][1], found[1][1]) < 0.05
