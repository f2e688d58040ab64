"""Packed models under a user's own torch.compile."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from openrlhf_actor import Actor

from ..compiling import varied_batches
from ..oracle import assert_matches, gradient_error, gradients, one_at_a_time, ragged_batch, scores
from ..tiny import twin_models


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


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
    ("family", "overrides", "checkpointed"),
    [
        ("qwen3", {}, True),
        pytest.param("granite_swa", {}, False, marks=pytest.mark.slow),  # sinks
    ],
)
# transformers' attention layers set and reset a variable of the `kernels` package.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_a_packed_layer_is_one_graph_for_every_batch(family, overrides, checkpointed, device):
    ours, stock = twin_models(family, device, **overrides)
    actor = Actor(ours, packing_samples=True, share_prefixes=True).train()
    if checkpointed:
        actor.gradient_checkpointing_enable()
    counter = compile_layers(ours, "aot_eager")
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


@pytest.mark.slow
@pytest.mark.parametrize("whole", ["actor", "model"])
def test_the_whole_model_or_actor_compiles_its_layers_and_stays_compiled(whole):
    ours, stock = twin_models()
    actor = Actor(ours, packing_samples=True, share_prefixes=True, compile_layers=False)
    counter = CompileCounterWithBackend("aot_eager")
    if whole == "actor":
        actor = torch.compile(actor, backend=counter, dynamic=True)
    else:  # with its defaults, which take the first shape for the only one
        actor.model = torch.compile(actor.model, backend=counter)
    counts = []
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for batch in varied_batches():
            got, want = scores(actor, *batch), one_at_a_time(stock, *batch)
            torch.testing.assert_close(got.double(), want, atol=1e-4, rtol=0)
            assert gradient_error(gradients(ours, got), gradients(stock, want)) < 1e-4
            counts.append([calls for calls in attention_calls(counter) if calls])
    assert counts[whole == "model"] == counts[-1] != []
