"""Packed images on the GPU where there is one, against the stock model on the CPU."""

import pytest
import torch

from openrlhf_actor import Actor

from ..rollout.test_images import assert_sampled_from
from .helpers import ROWS, vision_model
from .test_packed_images import assert_matches

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "gemma3", "idefics3"])]


@pytest.fixture
def actor(family, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # the encoders start with a convolution
    return Actor(vision_model(family, attention=None).to(device), packing_samples=True, share_prefixes=True)


def test_values_and_gradients(family, actor):
    assert_matches(actor, vision_model(family))


def test_sampling(family, actor):
    rollout = assert_sampled_from(vision_model(family), actor, ROWS, n=1)
    assert rollout.action_mask.sum(1).tolist() == [4] * len(ROWS)
