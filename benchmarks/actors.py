"""OpenRLHF's Actor at its best and ours, on one copy of the weights."""

import copy
import inspect
from typing import Any

import flash_attn.ops.triton.cross_entropy  # noqa: F401  (without it OpenRLHF silently takes a slower path)
import openrlhf.models
import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from openrlhf_actor import Actor

PACKAGES = ["transformers", "peft", "liger-kernel", "bitsandbytes", "openrlhf", "flash-attn-4"]
_GROUPED_HEADS = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def _packed_attention(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, **given: Any) -> Any:
    """PyTorch's build of the FlashAttention-2 kernel, with less Python around it than transformers puts there."""
    q, k, v = (t[0].transpose(0, 1) for t in (q, k, v))
    bounds, longest = given["cu_seq_lens_q"], given["max_length_q"]
    options = {"scale": given["scaling"], "window_size": (-1, 0), **_GROUPED_HEADS}
    return varlen_attn(q, k, v, bounds, bounds, longest, longest, **options)[None], None


class Baseline(openrlhf.models.Actor):
    """Its own forward, packed. The samples' bounds are found once, where transformers would in every layer."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(_twin(model))
        self.packing_samples = True
        AttentionInterface.register("baseline", _packed_attention)
        self.model.set_attn_implementation("baseline")
        self.model.config.use_cache = False
        self.train().gradient_checkpointing_enable({"use_reentrant": False})
        self.model.enable_input_require_grads()

    def forward(self, sequences: Tensor, action_mask: Tensor, attention_mask: Tensor, **options: Any) -> Any:
        lengths = attention_mask.sum(1)
        bounds = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()
        options |= {"cu_seq_lens_q": bounds, "max_length_q": int(lengths.max())}
        return super().forward(sequences, action_mask, attention_mask, **options)


def ours(model: nn.Module, keep_layers: int = 0, **options: Any) -> Actor:
    actor = Actor(_twin(model), packing_samples=True, **options).train()
    actor.gradient_checkpointing_enable(keep_layers=keep_layers)
    return actor


def _twin(model: nn.Module) -> nn.Module:
    """Other modules around the same parameters."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
