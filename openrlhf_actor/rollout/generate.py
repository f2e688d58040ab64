"""From prompts to a rollout."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..prepare import Preparation, compute_device
from ..probe import Capabilities
from .cache_check import NOT_FINITE, ignores_padding
from .hf_generate import decode, unrounded_logits
from .lockstep import Step, stepping
from .request import Request
from .result import Rollout, assemble


@dataclass
class Sampler:
    """Samples from an Actor's model, and remembers what the cache check found out about it."""

    preparation: Preparation
    checked: Capabilities | None = None  # the model that the check ran on
    ignores_padding: bool = False

    def generate(
        self, model: nn.Module, input_ids: Tensor, attention_mask: Tensor | None, request: Request, packing: bool
    ) -> Rollout:
        with torch.no_grad(), self.preparation.calling(model) as sharding:
            device = compute_device(model, sharding, input_ids)
            capabilities = self.preparation.capabilities(model, sharding, device, packing)
            with stepping(model, capabilities, sharding.group, device) as step:
                request.check()
                eos, pad = request.special_tokens(capabilities)
                prompts, mask = (t.to(device) for t in request.prompts(input_ids, attention_mask, capabilities))
                if self.checked is not capabilities:
                    self.ignores_padding, self.checked = ignores_padding(capabilities, step, device), capabilities

                responses = prompts.new_zeros(len(prompts), request.max_new_tokens)
                groups = torch.zeros_like(prompts[:, 0]) if self.ignores_padding else mask.sum(1)
                for group in groups.unique().tolist():
                    rows = groups == group
                    tokens = _respond(capabilities, step, prompts[rows], mask[rows], request, eos)
                    responses[rows, : tokens.shape[1]] = tokens
        prompts, mask, responses = (t.to(input_ids.device) for t in (prompts, mask, responses))
        return assemble(prompts, mask, responses, eos, pad, trim=not request.pad_to_max)


def _respond(
    capabilities: Capabilities, step: Step, ids: Tensor, mask: Tensor, request: Request, eos: list[int]
) -> Tensor:
    sound = torch.ones((), dtype=torch.bool, device=ids.device)

    def temper(logits: Tensor) -> Tensor:
        """Applies the temperature, and notes whether the logits are finite."""
        # NaN is hidden: sampling from it is a device-side assert, and testing for it here a wait.
        top = logits.amax(1, keepdim=True)
        sound.logical_and_(top.isfinite().all())
        shifted = (logits - top) / request.temperature if request.do_sample else logits
        return shifted.masked_fill(shifted.isnan(), 0.0)

    settings: dict[str, Any] = {"max_new_tokens": int(request.max_new_tokens), "eos_token_id": eos or None}
    if request.do_sample:  # top_k is 50 if left unset
        settings |= {"do_sample": True, "top_k": int(request.top_k or 0), "top_p": float(request.top_p or 1)}
    with unrounded_logits(capabilities) if request.do_sample else nullcontext():
        tokens = decode(capabilities, step, ids, mask, temper, **settings)
    if not sound:
        raise FloatingPointError(NOT_FINITE)
    return tokens
