"""Mixtures of experts: their kernel, their ZeRO-3 leaves, and their load-balancing loss over shared tokens."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed.group import Ring
from ..hf.clone import own_configs
from ..hf.structure import expert_blocks, model_name, text_config
from . import checkpointing


def load_balancing_loss(
    router_logits: Sequence[Tensor], top_k: int, multiplicity: Tensor, ring: Ring | None = None
) -> Tensor:
    """The Switch Transformer's loss over all layers, counting each token `multiplicity` times."""
    weights = multiplicity.flatten().float()
    picks = mass = weights.new_zeros(router_logits[0].shape[-1])
    for logits in router_logits:
        probabilities = logits.to(weights.device).flatten(0, -2).softmax(-1)
        chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(top_k).indices, 1)
        picks = picks + (chosen * weights[:, None]).sum(0)
        mass = mass + (probabilities * weights[:, None]).sum(0)
    if ring is not None:
        picks, mass = ring.gather(torch.stack([picks, mass])[None]).sum(0)
    rows = (picks.detach().sum() / top_k).clamp(min=1)
    return len(picks) * ((picks / rows) * (mass / rows)).sum()


def find_top_k(router_logits: Sequence[Tensor] | None, aux_loss: Tensor) -> int | None:
    """The `top_k` with which `load_balancing_loss` gives the model's own `aux_loss`, if any does."""
    if not router_logits or len({logits.shape for logits in router_logits}) != 1:
        return None
    multiplicity = aux_loss.new_ones(router_logits[0].shape[:-1])
    for top_k in range(1, min(64, router_logits[0].shape[-1]) + 1):
        if torch.isclose(load_balancing_loss(router_logits, top_k, multiplicity), aux_loss.float(), rtol=1e-5):
            return top_k
    return None


def warn_if_untrainable(model: nn.Module, router_logits: Sequence[Tensor]) -> None:
    """Warns if `aux_loss` can have no gradient."""
    # Router logits are recorded in a layer's first run, which reentrant checkpointing makes without gradients.
    cut_off = torch.is_grad_enabled() and not all(t.requires_grad for t in router_logits)
    if cut_off and checkpointing.is_active(model) and any(p.requires_grad for p in model.parameters()):
        warnings.warn(
            "aux_loss has no gradient under reentrant gradient checkpointing; "
            'pass gradient_checkpointing_kwargs={"use_reentrant": False}.',
            stacklevel=2,
        )


def set_implementation(model: Any, name: str) -> None:
    """Switches this model, and no other, to one of transformers' kernels for experts."""
    if not expert_blocks(model):
        raise ValueError(f"experts_implementation={name!r}, but {model_name(model)} has no experts; leave it out.")
    own_configs(model)
    model.set_experts_implementation(name)
    if text_config(model)._experts_implementation != name:
        raise ValueError(f"{model_name(model)} cannot switch to experts_implementation={name!r}; leave it out.")


def mark_leaves(model: nn.Module) -> None:
    """Has ZeRO-3 gather each block of experts whole."""
    # Otherwise ranks that route to different experts wait for each other.
    for block in expert_blocks(model):
        vars(block)["_z3_leaf"] = True  # what deepspeed.utils.set_z3_leaf_module does, without the import
