"""A training batch whose queries pass 2**31 elements is refused, since attention's backward would overflow."""

from unittest import mock

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from openrlhf_actor import Actor
from openrlhf_actor.hf.query_width import query_width
from openrlhf_actor.scoring import call

from ..oracle import MODES, assert_matches, one_at_a_time, scores
from ..tiny import VOCABULARY, tiny_model, twin_models


@pytest.mark.parametrize(
    ("family", "sizes", "width"),
    [
        ("llama", {}, 32 * 128),
        ("qwen3", {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8}, 16 * 128),
        ("gpt2", {}, 12 * 64),
        ("phi", {"hidden_size": 2560}, 32 * 96),  # heads of 80 are padded
        ("deepseek_v3", {"num_hidden_layers": 1}, 128 * 192),  # its queries are wider than its values
        ("gemma4_text", {}, 8 * 512),  # in the global layers
        ("laguna", {"num_hidden_layers": 2, "num_attention_heads_per_layer": [48, 64]}, 64 * 128),
        ("mamba2", {"num_hidden_layers": 1}, 0),
    ],
)
def test_the_width_of_real_shapes(family, sizes, width):
    if family not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    with torch.device("meta"):
        assert query_width(AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes))) == width


@pytest.mark.parametrize(
    ("packing", "shape", "fix"),
    [(True, (1024, 512), "ring_attn_group"), (False, (1024, 512), "packing"), (False, (2048, 129), "packing")],
)
def test_the_limit_of_an_8b_models_heads_comes_before_any_layer(packing, shape, fix):
    actor = Actor(tiny_model(num_attention_heads=32, head_dim=128), packing_samples=packing, share_prefixes=False)
    ids = torch.randint(VOCABULARY, shape)
    with (
        mock.patch.object(call, "_make_call", side_effect=AssertionError("the batch was accepted")),
        pytest.raises(ValueError, match=f"sequences gives this rank 524,288 tokens.*at most 524,287.*{fix}"),
    ):
        scores(actor, ids, torch.ones_like(ids))


@pytest.mark.parametrize(("mode", "tokens"), [("padded", 2 * 128), ("packed", 16), ("shared", 11)])
def test_only_computed_tokens_count_and_only_with_gradients(mode, tokens, monkeypatch):
    ours, stock = twin_models()
    actor, ids = Actor(ours, **MODES[mode]), torch.tensor([[*range(3, 13)], [3, 4, 5, 6, 7, 20, 0, 0, 0, 0]])
    batch = ids, (ids > 0).long()
    monkeypatch.setattr(call, "_MOST_QUERY_ELEMENTS", tokens * 4 * 32 - 1)
    with pytest.raises(ValueError, match=f"{tokens} tokens.*at most {tokens - 1} "):
        scores(actor, *batch)
    with torch.no_grad():
        torch.testing.assert_close(scores(actor, *batch).double(), one_at_a_time(stock, *batch), atol=1e-4, rtol=0)
    monkeypatch.setattr(call, "_MOST_QUERY_ELEMENTS", tokens * 4 * 32)
    assert_matches(actor, stock, batch)
