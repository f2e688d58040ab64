"""Packed images on the GPU where there is one, against the stock model on the CPU."""

import pytest
import torch

from openrlhf_actor import Actor

from ..oracle import gradient_error, gradients
from ..vision import IMAGE, ROWS, VIDEO, collate, stock_scores, vision_model

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "gemma3", "idefics3"])]


@pytest.fixture
def actor(family, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # the encoders start with a convolution
    return Actor(vision_model(family, attention=None).to(device), packing_samples=True, share_prefixes=True)


@pytest.fixture
def batch(family, device):
    sequences, mask, inputs = collate(family, ROWS)
    return sequences.to(device), mask.to(device), {name: values.to(device) for name, values in inputs.items()}


def test_values_and_gradients(family, actor, batch):
    stock, (sequences, mask, inputs) = vision_model(family), batch
    got, want = actor(sequences, attention_mask=mask, return_logprobs=True, **inputs), stock_scores(stock, ROWS)
    torch.testing.assert_close(got.double().cpu(), want, atol=1e-4, rtol=0)
    found = {name: None if each is None else each.cpu() for name, each in gradients(actor.model, got).items()}
    assert gradient_error(found, gradients(stock, want)) < 1e-4


def test_sampling(family, actor, batch):
    sequences, mask, inputs = batch
    options = {"max_new_tokens": 4, "eos_token_id": [], "suppress_tokens": [0, IMAGE, VIDEO], "do_sample": False}
    rollout = actor.generate(sequences, mask, **inputs, **options)
    continued = [row + response for row, response in zip(ROWS, rollout.sequences[:, -4:].tolist(), strict=True)]
    want = stock_scores(vision_model(family), continued)[:, -4:]
    torch.testing.assert_close(rollout.log_probs.double().cpu(), want, atol=1e-4, rtol=0)
