"""`forward` with a rollout's support scores the distribution that was sampled."""

import pytest
import torch

from openrlhf_actor import Actor

from ..oracle import MODES
from ..tiny import tiny_model
from .oracle import on_path, ragged_prompts


@pytest.mark.parametrize(
    ("mode", "path", "options"),
    [
        ("shared", "engine", {"top_k": 40, "top_p": 0.7, "n": 3}),
        ("padded", "loop", {"top_k": 40, "top_p": 0.7, "min_p": 0.2, "suppress_tokens": range(60, 131)}),
        ("packed", "engine", {"top_k": 5, "do_sample": False}),
    ],
)
def test_the_support_reproduces_the_rollouts_log_probs(mode, path, options, device):
    model = tiny_model("gemma2", final_logit_softcapping=3.0).to(device)
    actor = on_path(Actor(model, temperature=0.7, **MODES[mode]), path)
    rollout = actor.generate(
        *ragged_prompts(device), max_new_tokens=8, eos_token_id=range(15), return_support=True, **options
    )
    got = actor(**rollout._asdict(), support_ids=rollout.support_ids)
    torch.testing.assert_close(got, rollout.log_probs, atol=1e-4, rtol=0)
    gap = (actor(**rollout._asdict()) - rollout.log_probs).abs().max()
    assert (gap > 0.2) == options.get("do_sample", True)
