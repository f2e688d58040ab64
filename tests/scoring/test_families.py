"""Tiny models of many families against the stock model, in values and gradients."""

import pytest
from transformers.models.falcon import modeling_falcon

from openrlhf_actor import Actor

from ..oracle import MODES, assert_matches, counting_fused_calls, ragged_batch, scores
from ..tiny import tiny_model, twin_models

WINDOWED = {"use_sliding_window": True, "sliding_window": 5}
PACKABLE = {
    "llama": {},
    "gpt2": {},  # learned positions
    "opt": {},
    "gpt_neox": {},
    "phi": {},  # a head bias
    "stablelm": {},
    "olmo2": {},
    "qwen3": {},
    "mistral": {},  # a window in every layer
    "qwen2": {**WINDOWED, "layer_types": ["full_attention", "sliding_attention"]},
    "gemma2": {"final_logit_softcapping": 3.0, "attn_logit_softcapping": 0.2},
    "gemma3_text": {"final_logit_softcapping": 3.0},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},  # divides the logits
    "hyperclovax": {"logits_scaling": 3.0},  # multiplies them
    "minicpm3": {"dim_model_base": 16},  # scales the hidden state; values narrower than keys
    "mixtral": {"sliding_window": 5},
    "qwen2_moe": {**WINDOWED, "layer_types": ["sliding_attention", "full_attention"]},  # the window is only in the mask
    "phimoe": {"sliding_window": 5, "lm_head_bias": True},  # likewise
    "gpt_oss": {},  # sinks
    "deepseek_v3": {},
}
UNPACKABLE = {
    "kimi_linear": {},  # another delta rule
    "minimax": {},  # another linear attention
    "mamba": {},
    "bloom": {},
    "roberta": {},  # its positions start at 2
    "git": {},  # builds its own mask
    "bart": {},  # ignores position ids
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", PACKABLE)
def test_matches_the_stock_model_with_a_fused_head(family, mode, device):
    ours, stock = twin_models(family, device, **PACKABLE[family])
    with counting_fused_calls() as operator:
        assert_matches(Actor(ours, temperature=0.7, **MODES[mode]), stock)
    assert operator.call_count == 1


@pytest.mark.parametrize("family", UNPACKABLE)
def test_matches_without_packing(family):
    ours, stock = twin_models(family, **UNPACKABLE[family])
    assert_matches(Actor(ours), stock)


@pytest.mark.parametrize("family", UNPACKABLE)
def test_packing_is_refused_by_name(family):
    model = tiny_model(family, **UNPACKABLE[family])
    with pytest.raises(ValueError, match=f"{type(model).__name__}.*packing_samples=False"):
        scores(Actor(model, packing_samples=True), *ragged_batch())
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize("mode", ["packed", "shared"])
@pytest.mark.parametrize("alibi", [False, True], ids=["rope", "alibi"])
def test_falcon_which_drops_keywords_packs_only_with_rope_and_the_attention_interface(alibi, mode):
    ours, stock = twin_models("falcon", alibi=alibi)
    if not hasattr(modeling_falcon, "ALL_ATTENTION_FUNCTIONS"):  # as in transformers 5.17
        reason = "does not use transformers' attention interface"
    elif alibi:
        reason = "fails on position ids or on a packed mask"
    else:
        assert_matches(Actor(ours, **MODES[mode]), stock)
        return
    with pytest.raises(ValueError, match=f"FalconForCausalLM.*{reason}.*packing_samples=False"):
        scores(Actor(ours, **MODES[mode]), *ragged_batch())
