"""Padded rollout batches, and what a trainer does with one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Batch(NamedTuple):
    sequences: Tensor
    action_mask: Tensor
    attention_mask: Tensor
    advantages: Tensor  # (B, 1)
    images: dict[str, Tensor] | None = None


def rollouts(prompt: int, responses: Sequence[int], group: int, vocabulary: int) -> Batch:
    """Each `group` rows in turn have one prompt in common."""
    rows, width = len(responses), prompt + max(responses)
    sequences = torch.randint(vocabulary, (rows, width))
    sequences[:, :prompt] = sequences[::group, :prompt].repeat_interleave(group, 0)
    mask = (torch.arange(width) < prompt + torch.tensor(responses)[:, None]).long()
    return Batch(*(t.to("cuda") for t in (sequences, mask[:, prompt:].bool(), mask, torch.randn(rows, 1))))


def workload(name: str, vocabulary: int) -> Batch:
    """Responses have evenly spaced lengths, in a shuffled order."""
    prompt, shortest, longest, rows, group = {
        "grouped": (1024, 128, 896, 16, 8),
        "long": (256, 2048, 6144, 6, 1),
        "small": (128, 128, 128, 2, 1),
    }[name]
    torch.manual_seed(0)
    lengths = torch.linspace(shortest, longest, rows).round().long()[torch.randperm(rows)]
    return rollouts(prompt, lengths.tolist(), group, vocabulary)


def with_images(batch: Batch, config: Any) -> Batch:
    """The grouped batch for a Qwen model, with an image of 768 tokens in each of its two prompts."""
    vision, rows = config.vision_config, len(batch.sequences)
    sequences = batch.sequences % config.vision_start_token_id  # the first of the special ids
    sequences[:, 16:786] = config.image_token_id
    sequences[:, 16], sequences[:, 785] = config.vision_start_token_id, config.vision_end_token_id
    pixels = torch.randn(2, 48 * 64, 3 * vision.temporal_patch_size * vision.patch_size**2, device=sequences.device)
    images = {
        "pixel_values": pixels.repeat_interleave(rows // 2, 0).flatten(0, 1),
        "image_grid_thw": sequences.new_tensor([[1, 48, 64]] * rows),
        "mm_token_type_ids": (sequences == config.image_token_id).int(),
    }
    return batch._replace(sequences=sequences, images=images)


def backward(actor: Any, batch: Batch) -> Tensor:
    """A policy-gradient loss and its gradients. The entropy is computed, as for a log."""
    log_probs, output = actor(*batch[:3], return_output=True, return_entropy=True, **batch.images or {})
    output.entropy.detach().mean()
    del output  # OpenRLHF's holds the logits
    loss = -(log_probs * batch.advantages).sum() / batch.action_mask.sum()
    getattr(actor.model, "backward", Tensor.backward)(loss)  # an engine's, if there is one
    return loss.detach()


def train(actor: Any, batch: Batch) -> None:
    backward(actor if actor.training else actor.train(), batch)
    getattr(actor.model, "step", actor.zero_grad)()


@torch.no_grad()
def score(actor: nn.Module, batch: Batch) -> Tensor:
    return (actor.eval() if actor.training else actor)(*batch[:3], **batch.images or {})
