"""Packed models under torch.compile."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from openrlhf_actor import Actor

from ..oracle import assert_matches, ragged_batch, scores
from ..tiny import VOCABULARY, twin_models


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def varied_batches(device="cpu"):
    """Other token counts, segment counts and longest segments; with a shared prefix and without; one sample."""
    sequences, mask = ragged_batch(device)
    unrelated = torch.randint(VOCABULARY, (7, 23), device=device)
    unrelated[:, 0] = torch.arange(7)
    ones = torch.ones_like(unrelated)
    return [(sequences, mask), (unrelated, ones), (sequences[:2], mask[:2]), (unrelated[:1, :3], ones[:1, :3])]


def attention_calls(counter):
    """How often each compiled graph calls the operator."""
    nodes = [[node for part in graph.modules() for node in part.graph.nodes] for graph in counter.graphs]
    return [sum(node.target is torch.ops.openrlhf_actor.attention.default for node in graph) for graph in nodes]


def compile_layers(model, backend):
    counter = CompileCounterWithBackend(backend)
    for layer in model.model.layers:
        layer.compile(backend=counter, fullgraph=True, dynamic=True)
    return counter


@pytest.mark.parametrize(
    ("family", "overrides", "backend", "checkpointed"),
    [
        ("llama", {}, "inductor", False),
        ("qwen3", {}, "aot_eager", True),
        ("gemma2", {"attn_logit_softcapping": 0.2}, "aot_eager", False),  # one layer with a window, one without
        ("granite_swa", {}, "aot_eager", False),  # sinks
        ("minicpm3", {}, "aot_eager", False),  # values narrower than keys
    ],
)
def test_a_packed_layer_is_one_graph_for_every_batch(family, overrides, backend, checkpointed, device, monkeypatch):
    ours, stock = twin_models(family, device, **overrides)
    actor = Actor(ours, packing_samples=True, share_prefixes=True).train()
    if checkpointed:  # transformers' attention layers set and reset a variable of the `kernels` package
        monkeypatch.setattr(torch._dynamo.config, "skip_fwd_side_effects_in_bwd_under_checkpoint", True)
        actor.gradient_checkpointing_enable()
    counter = compile_layers(ours, backend)
    for number, batch in enumerate(varied_batches(device)):
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_matches(actor, stock, batch)
    assert max(attention_calls(counter)) == 1


def test_a_compiled_layer_draws_the_same_dropout_as_an_eager_one():
    actor = Actor(twin_models(attention_dropout=0.5)[0], packing_samples=True).train()
    torch.manual_seed(0)
    want = scores(actor, *ragged_batch())
    compile_layers(actor.model, "aot_eager")
    torch.manual_seed(0)
    torch.testing.assert_close(scores(actor, *ragged_batch()), want)
    assert not torch.allclose(scores(actor, *ragged_batch()), want)


@pytest.mark.parametrize("whole", ["actor", "model"])
def test_the_whole_model_or_actor_compiles_its_layers_and_stays_compiled(whole):
    ours, stock = twin_models()
    actor, counter = Actor(ours, packing_samples=True, share_prefixes=True), CompileCounterWithBackend("aot_eager")
    if whole == "actor":
        actor = torch.compile(actor, backend=counter, dynamic=True)
    else:
        ours.compile(backend=counter, dynamic=True)
    counts = []
    for batch in varied_batches():
        assert_matches(actor, stock, batch)
        counts.append([calls for calls in attention_calls(counter) if calls])
    assert counts[0] == counts[-1] != []
