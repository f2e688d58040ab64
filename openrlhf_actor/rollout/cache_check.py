"""Finds out, by decoding a few tokens, whether a model's cache and its left padding agree with a plain forward."""

import warnings

import torch
from torch import Tensor
from transformers import GenerationMixin

from ..distributed.sharding import is_tensor_parallel
from ..hf.structure import has_activated_lora, model_name
from ..hf.unwrap import base_model
from ..probe import Capabilities, is_coarse, probe_tokens
from .hf_generate import decode
from .lockstep import Step

NOT_FINITE = "The model's logits hold NaN or infinity; check its weights, or use bf16 over fp16."
_PROMPT, _PADDING, _NEW = 4, 9, 6


def ignores_padding(capabilities: Capabilities, step: Step, device: torch.device) -> bool:
    """Whether prompts of different lengths can share a batch. Raises if not even one alone decodes correctly."""
    name = model_name(capabilities.model)
    if reason := _why_cannot_generate(capabilities):
        raise ValueError(f"{name} cannot generate: {reason}. Sample elsewhere, and score the result with forward.")
    width = _PADDING + _PROMPT
    ids = probe_tokens(width + _NEW, capabilities.limits.labels, device)
    mask = torch.ones(2, width, dtype=torch.bool, device=device)
    mask[0, :_PADDING] = False

    plain = step(input_ids=ids[:1, _PADDING:], use_cache=False)["logits"]
    tolerance = 0.15 if is_coarse(capabilities.model, plain, device) else 0.01  # TF32 is within the second

    def agrees(start: int) -> bool:
        got = _forced_logits(capabilities, step, ids[:, start:], mask[:, start:])
        return _distance(got, plain[0, _PROMPT - 1 : -1].to(device)) <= tolerance

    if agrees(0):
        return True
    if not agrees(_PADDING):
        raise ValueError(
            f"{name} cannot generate: decoding token by token gives other logits than its own forward. "
            "Sample elsewhere, and score the result with forward."
        )
    warnings.warn(
        f"{name} is affected by left padding, so generate runs prompts of each length apart, which is slower.",
        stacklevel=4,
    )
    return False


def _why_cannot_generate(capabilities: Capabilities) -> str | None:
    base, limits = base_model(capabilities.model), capabilities.limits
    if not isinstance(base, GenerationMixin):
        return "it does not inherit transformers' GenerationMixin"
    if is_tensor_parallel(base):
        return "its tensor-parallel ranks would each sample their own tokens"
    if limits.inputs and limits.labels and limits.labels > limits.inputs:
        return f"it predicts {limits.labels} tokens but can read only {limits.inputs}"
    if has_activated_lora(base):
        return "its activated LoRA adapter does not see its invocation in a cache"
    return None


def _forced_logits(capabilities: Capabilities, step: Step, ids: Tensor, mask: Tensor) -> Tensor:
    """The first row's logits (_NEW, V), while both rows are made to continue as `ids` does."""
    seen: list[Tensor] = []
    width = mask.shape[1]

    def force(logits: Tensor) -> Tensor:
        wanted = ids[:, min(width + len(seen), ids.shape[1] - 1), None]
        seen.append(logits[0].clone())
        return torch.zeros_like(logits).scatter_(1, wanted, 1.0)

    decode(capabilities, step, ids[:, :width], mask, force, max_new_tokens=_NEW, do_sample=False)
    return torch.stack(seen[:_NEW])


def _distance(got: Tensor, want: Tensor) -> float:
    """The typical error of (T, V) logits, as a share of how much they vary from one position to the next."""
    got, want = (logits.float().log_softmax(-1).clamp(min=-1e4) for logits in (got, want))
    if not want.isfinite().all():
        raise FloatingPointError(NOT_FINITE)
    return float((got - want).norm(dim=-1).median() / ((want - want.mean(0)).norm(dim=-1).median() + 1e-3))
