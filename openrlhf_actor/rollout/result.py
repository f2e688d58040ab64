"""What `Actor.generate` returns."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rollout(NamedTuple):
    """Left-padded prompts of width P, then right-padded responses of width A. Score it with `actor(**r._asdict())`."""

    sequences: Tensor  # int64 (B, P + A)
    attention_mask: Tensor  # int64 (B, P + A): 1 from the prompt's first token through the response's first EOS
    action_mask: Tensor  # bool (B, A)

    @property
    def position_ids(self) -> Tensor:
        """(B, P + A). Real tokens count from 0; padding repeats the nearest one's position."""
        return (self.attention_mask.cumsum(1) - 1).clamp(min=0)


def assemble(prompts: Tensor, mask: Tensor, responses: Tensor, eos: list[int], pad: int, trim: bool) -> Rollout:
    """Joins prompts and responses, and pads each response after its first stop."""
    # The masks never come from the padding id, which a model may also sample.
    stops = torch.isin(responses, responses.new_tensor(eos)).long()
    actions = stops.cumsum(1) == stops  # no stop before this token
    if trim:
        width = int(actions.sum(1).max())
        responses, actions = responses[:, :width], actions[:, :width].contiguous()
    real = torch.cat([mask, actions], 1)
    return Rollout(torch.cat([prompts, responses], 1).masked_fill(~real, pad), real.long(), actions)
