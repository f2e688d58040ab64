"""OpenRLHF's Actor at its best and ours, on one copy of the weights."""

import copy
import inspect
from typing import Any

import flash_attn.ops.triton.cross_entropy  # noqa: F401  (without it OpenRLHF silently takes a slower path)
import openrlhf.models
import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from openrlhf_actor import Actor
from openrlhf_actor.layers import liger

PACKAGES = ["transformers", "peft", "liger-kernel", "bitsandbytes", "openrlhf", "trl", "deepspeed", "flash-attn-4"]
_GROUPED_HEADS = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def _packed_attention(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, **given: Any) -> Any:
    """PyTorch's build of the FlashAttention-2 kernel, with less Python around it than transformers puts there."""
    q, k, v = (t[0].transpose(0, 1) for t in (q, k, v))
    bounds, longest = given["cu_seq_lens_q"], given["max_length_q"]
    options = {"scale": given["scaling"], "window_size": (-1, 0), **_GROUPED_HEADS}
    return varlen_attn(q, k, v, bounds, bounds, longest, longest, **options)[None], None


class Baseline(openrlhf.models.Actor):
    """Its own forward, packed. The samples' bounds are found once, where transformers would in every layer."""

    exact_shapes = False  # True compiles its entropy for each shape, which is fastest where there are few

    def __init__(self, model: nn.Module, lora: bool = False) -> None:
        model = with_liger(model)
        if lora:  # bf16 adapters, as in its DeepSpeed engine
            model = get_peft_model(model, LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"))
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.data = parameter.data.bfloat16()
        super().__init__(model)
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
        with torch._dynamo.config.patch(automatic_dynamic_shapes=not self.exact_shapes):
            return super().forward(sequences, action_mask, attention_mask, **options)


class PaddedBaseline(openrlhf.models.Actor):
    """As it loads a model with images: padded, and without Liger. flash-attn 4 stands in for its default, version 2."""

    def __init__(self, model: Any) -> None:
        super().__init__(_twin(model))
        self.packing_samples, self.is_vlm, self._vlm_config = False, True, model.config
        self.model.set_attn_implementation("flash_attention_4")
        self.model.config.get_text_config().use_cache = False
        self.train().gradient_checkpointing_enable({"use_reentrant": False})

    def forward(self, *args: Any, **options: Any) -> Any:
        with torch._dynamo.config.patch(automatic_dynamic_shapes=False):  # as `Baseline.exact_shapes`
            return super().forward(*args, **options)


def ours(model: nn.Module, lora: bool = False, keep_layers: int = 0, offload: bool = False, **options: Any) -> Actor:
    """With packing, checkpointing and Liger on, and nothing else set."""
    options |= {"lora_rank": 16, "target_modules": "all-linear"} if lora else {}
    actor = Actor(_twin(model), packing_samples=True, use_liger_kernel=True, **options).train()
    actor.gradient_checkpointing_enable(keep_layers=keep_layers, offload=offload)
    return actor


def with_liger(model: nn.Module) -> Any:
    """A peer's model: Liger's norm, MLP and RoPE kernels in this copy alone."""
    twin = _twin(model)
    liger.apply(twin)
    return twin


def _twin(model: nn.Module) -> nn.Module:
    """Other modules around the same parameters."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
