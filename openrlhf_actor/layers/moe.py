"""Mixtures of experts: their kernel, their ZeRO-3 leaves, and their load-balancing loss over shared tokens."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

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


def mark_leaves(model: nn.Module) -> int:
    """Has ZeRO-3 gather each block of experts whole. Returns their number."""
    # Otherwise ranks that route to different experts wait for each other.
    leaves = [_smallest_leaf(block) for block in expert_blocks(model)]
    # An adapter on a parameter reads the weights of modules that it never calls.
    leaves += [module for module in model.modules() if isinstance(module, ParamWrapper)]
    inner = {module for leaf in leaves for module in leaf.modules() if module is not leaf}
    outermost = set(leaves) - inner
    for leaf in outermost:
        vars(leaf)["_z3_leaf"] = True  # what deepspeed.utils.set_z3_leaf_module does, without the import
        if _require_input_gradient not in leaf._forward_pre_hooks.values():
            leaf.register_forward_pre_hook(_require_input_gradient, prepend=True, with_kwargs=True)
    return len(outermost)


def _smallest_leaf(block: nn.Module) -> nn.Module:
    """The block or, if that is a whole decoder layer, its fused experts."""
    # Gradients enter a layer by other ways than its result, such as keys that later layers share.
    experts = block._modules.get("experts")
    if isinstance(block, GradientCheckpointingLayer) and not isinstance(experts, nn.ModuleList | nn.ModuleDict | None):
        return experts
    return block


def _require_input_gradient(leaf: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """A forward pre-hook that gives a leaf with trained weights a positional input that needs a gradient."""
    # ZeRO-3 reduces a leaf's gradients in a module backward hook. Without such an input, as after frozen layers,
    # PyTorch calls that hook before the leaf's backward and not after it.
    if not leaf._backward_hooks or not torch.is_grad_enabled():
        return None
    if not args:
        kwargs = dict(kwargs)
        args = (kwargs.pop(next(iter(inspect.signature(leaf.forward).parameters))),)
    hidden, *others = args
    return (hidden if hidden.requires_grad else hidden.detach().requires_grad_(), *others), kwargs
