"""Routes recorded while sampling, against the stock model's on one whole sample at a time."""

import pytest
import torch

from openrlhf_actor import Actor
from openrlhf_actor.rollout import waves

from ..oracle import MODES
from ..scoring.test_routes import FAMILIES, stock_with_routes
from ..tiny import tiny_model, twin_models
from .oracle import on_path, ragged_prompts, served_by

OPTIONS = {"max_new_tokens": 9, "n": 2, "eos_token_id": range(15), "return_routed_experts": True}


def wrong_share(rollout, stock):
    """The share of tokens, over all layers, whose experts are not those of the stock model."""
    free, mask = torch.full_like(rollout.routed_experts, -1).long(), rollout.attention_mask
    want = stock_with_routes(stock, rollout.sequences, mask, free)[1]
    want[torch.arange(len(want)), rollout.position_ids.argmax(1)] = -1  # the last token
    assert torch.equal(rollout.routed_experts < 0, want < 0)
    return float((rollout.routed_experts.sort().values != want.sort().values).any(3).sum() / mask.sum())


@pytest.mark.parametrize(("family", "path"), [*((name, "engine") for name in FAMILIES), ("mixtral", "loop")])
def test_every_family_records_what_forward_replays(family, path, device):
    ours, stock = twin_models(family, device, **FAMILIES[family])
    actor = on_path(Actor(ours), path)
    with served_by(path):
        rollout = actor.generate(*ragged_prompts(device), **OPTIONS)
    assert not rollout.action_mask.all() and wrong_share(rollout, stock) == 0
    got = actor(**rollout._asdict(), routed_experts=rollout.routed_experts)
    torch.testing.assert_close(got, rollout.log_probs, atol=1e-4, rtol=0)


def test_in_waves_with_chunked_prefill_and_an_adapter_on_the_router(device, monkeypatch):
    monkeypatch.setattr(waves, "MAX_ROWS", 7)
    monkeypatch.setattr(waves, "PREFILL_TOKENS", 9)
    ours, stock = twin_models("mixtral", device)
    actor = Actor(ours, lora_rank=2, target_modules="all-linear", **MODES["shared"])
    with served_by("engine"):
        rollout = actor.generate(*ragged_prompts(device), pad_to_max=True, **OPTIONS)
    assert wrong_share(rollout, stock) == 0
    assert actor.generate(*ragged_prompts(device), max_new_tokens=1).routed_experts is None


def test_a_model_without_experts_is_refused():
    with pytest.raises(ValueError, match=r"return_routed_experts was given, but .* has no experts"):
        Actor(tiny_model()).generate(*ragged_prompts(), **OPTIONS)


@pytest.mark.gpu
def test_cuda_graphs_record_too():
    ours, stock = (model.bfloat16() for model in twin_models("qwen3_moe", "cuda", **FAMILIES["qwen3_moe"]))
    options = {**OPTIONS, "max_new_tokens": 60, "n": 8, "eos_token_id": range(5)}
    with served_by("engine") as log:
        rollout = Actor(ours).generate(*ragged_prompts("cuda"), **options)
    assert "Decoding: one CUDA graph a step." in log
    assert wrong_share(rollout, stock) < 0.15  # bf16 tips near ties; routes in the wrong place give over 1
