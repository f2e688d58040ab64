"""What `Actor.generate` returns."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..layout.batch import Indices
from .sampling import Draws

NOT_FINITE = "The model's logits hold NaN or infinity; check its weights, or use bf16 over fp16."


class _Batch(NamedTuple):
    sequences: Tensor  # int64 (B, P + A)
    attention_mask: Tensor  # int64 (B, P + A): 1 from the prompt's first token through the response's last
    action_mask: Tensor  # bool (B, A)


class Rollout(_Batch):
    """Left-padded prompts of width P, then right-padded responses of width A. Score it with `actor(**r._asdict())`.

    Attributes:
        log_probs: fp32 (B, A), under the distribution that was sampled; when greedy, under the Actor's policy.
            0 outside `action_mask`.
        support_ids: int64 (B, A, top_k) with `return_support`: the ids that each token was drawn from; -1 pads.
        routed_experts: int32 (B, P + A, L, K) with `return_routed_experts`: each token's experts, as `forward` takes
            them. -1 at padding, and at each row's last token, which the model never read.

    These are no members of the tuple, and are None in one that is built from three tensors.
    """

    log_probs: Tensor | None = None
    support_ids: Tensor | None = None
    routed_experts: Tensor | None = None

    @property
    def position_ids(self) -> Tensor:
        """(B, P + A). Real tokens count from 0; padding repeats the nearest one's position."""
        return (self.attention_mask.cumsum(1) - 1).clamp(min=0)


def assemble(prompts: Tensor, mask: Tensor, draws: Draws, lengths: Indices, pad: int, trim: bool) -> Rollout:
    """Joins prompts and responses on the prompts' device, and pads each response after its `lengths` tokens."""
    device, width = prompts.device, int(lengths.max()) if trim else draws.tokens.shape[1]
    # The masks never come from the padding id, which a model may also sample.
    actions = torch.arange(width, device=device) < torch.from_numpy(lengths).to(device)[:, None]
    real = torch.cat([mask, actions], 1)
    sequences = torch.cat([prompts, draws.tokens[:, :width].to(device)], 1).masked_fill(~real, pad)
    rollout = Rollout(sequences, real.long(), actions)
    rollout.log_probs = draws.log_probs[:, :width].to(device).where(actions, 0)
    if rollout.log_probs.isnan().any():
        raise FloatingPointError(NOT_FINITE)
    if draws.support is not None:
        rollout.support_ids = draws.support[:, :width].to(device).where(actions[:, :, None], -1)
    return rollout
