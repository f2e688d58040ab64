"""The pass that joins linear layers, in graphs that Inductor compiles."""

from unittest import mock

import pytest
import torch
from torch.nn.functional import linear

from openrlhf_actor import Actor
from openrlhf_actor.rollout import joined

from ..tiny import twin_models
from .oracle import assert_greedy, assert_log_probs, ragged_prompts


@pytest.fixture
def sizes():
    """How many layers each operator has taken."""
    found, join = [], joined._join
    torch.compiler.reset()
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        mock.patch.object(joined, "_join", lambda graph, nodes: found.append(len(nodes)) or join(graph, nodes)),
    ):
        yield found


@pytest.mark.slow
def test_a_decode_layer_has_two(sizes, device):
    model, oracle = (model.to(device) for model in twin_models("qwen2"))
    assert_log_probs(assert_greedy(Actor(model, compile_layers=True), oracle, ragged_prompts(device), 6), oracle)
    assert sizes == [3, 2]


@pytest.mark.slow
def test_only_products_of_the_same_values_are_joined(sizes, device):
    def layer(x, weights, bias, narrow):
        x = x + 1
        results = [linear(x, weights[0], bias), linear(x.view(-1, 8), narrow), linear(x, weights[1] * 2)]
        results += [linear(x, weight) for weight in weights[1:]]
        x.mul_(3)
        return *results, linear(x, weights[0])

    x, *weights = torch.randn(5, 16, 16, device=device)
    inputs = x[None], weights, torch.randn(16, device=device), torch.randn(4, 8, device=device)
    compiled = torch.compile(layer, fullgraph=True, options={"post_grad_custom_pre_pass": joined.JoinLinears()})
    torch.testing.assert_close(compiled(*inputs), layer(*inputs), atol=1e-4, rtol=1e-5)
    assert sizes == [3]
