"""Finds out, by decoding a few tokens, whether the engine, or transformers' cache, agrees with a plain forward."""

import warnings

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationMixin

from ..distributed.sharding import is_tensor_parallel
from ..hf.structure import has_activated_lora, model_name
from ..hf.unwrap import base_model
from ..layers import attention
from ..layers.metadata import CannotPack
from ..layout.upload import upload
from ..ops.recurrent.backends import MissingKernels
from ..probe import Capabilities, is_coarse, probe, probe_tokens
from .engine import Engine
from .hf_generate import decode
from .kv_cache import KVCache
from .lockstep import Step
from .result import NOT_FINITE

_PROMPT, _PADDING, _NEW = 4, 9, 6


def ignores_padding(capabilities: Capabilities, step: Step, device: torch.device) -> bool:
    """Whether prompts of different lengths can share a batch. Raises if not even one alone decodes correctly."""
    name = model_name(capabilities.model)
    width = _PADDING + _PROMPT
    ids = probe_tokens(width + _NEW, capabilities.limits.labels, device)
    mask = torch.ones(2, width, dtype=torch.bool, device=device)
    mask[0, :_PADDING] = False

    with torch.compiler.set_stance("force_eager"):
        plain = step(input_ids=ids[:1, _PADDING:], use_cache=False)["logits"]

    def agrees(start: int) -> bool:
        got = _forced_logits(capabilities, step, ids[:, start:], mask[:, start:])
        return _agree(capabilities, got, plain)

    if agrees(0):
        return True
    if not agrees(_PADDING):
        raise ValueError(
            f"{name} cannot generate: decoding token by token gives other logits than its own forward. "
            "Sample elsewhere, and score the result with forward."
        )
    warnings.warn(
        f"{name} is affected by left padding, so generate runs prompts of each length apart, which is slower.",
        stacklevel=5,
    )
    return False


def check_engine(engine: Engine) -> None:
    """Tries the engine on a model that stands alone, and notes in its findings what came of that."""
    capabilities, device, findings = engine.capabilities, engine.device, engine.findings
    ids = probe_tokens(_PROMPT + _NEW, capabilities.limits.labels, device)
    is_probed = attention.is_installed(base_model(capabilities.model))
    cache = KVCache(np.full(2, _PROMPT), np.arange(2), _NEW)
    spans = upload(cache.spans, device)
    try:
        with torch.compiler.set_stance("force_eager"):
            plain = capabilities.model(input_ids=ids[:1], use_cache=False, return_dict=True)["logits"]
        with engine.attending():
            if not is_probed:
                probe(capabilities.model, device, True)
            got = [engine.prefill(list(ids[:, :_PROMPT].cpu().numpy()), cache, 2 * _PROMPT)[0]]
            got += [engine.decode(tokens, cache, spans)[0] for tokens in ids.T[_PROMPT:-1].contiguous()]
    except torch.OutOfMemoryError:
        raise
    except CannotPack as reason:
        findings.cannot_serve = str(reason)
    except MissingKernels as error:
        findings.cannot_serve = error.reason
    except Exception as error:  # a model's own code may do anything with an attention that it was not loaded with
        findings.cannot_serve = f"a trial run raised {type(error).__name__} ({error})"
    else:
        if not _agree(capabilities, torch.stack(got), plain):
            findings.cannot_serve = "a trial run gave other logits than its own forward"
        findings.slot_bytes = max(1, cache.slot_bytes)  # a model may have no attention
        findings.state_bytes = cache.mixers.row_bytes
    finally:
        cache.close()


def check_can_generate(capabilities: Capabilities) -> None:
    if reason := _why_cannot_generate(capabilities):
        name = model_name(capabilities.model)
        raise ValueError(f"{name} cannot generate: {reason}. Sample elsewhere, and score the result with forward.")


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

    decode(capabilities, step, ids[:, :width], mask, force, _NEW)
    return torch.stack(seen[:_NEW])


def _agree(capabilities: Capabilities, got: Tensor, plain: Tensor) -> bool:
    """Whether decoded logits (_NEW, V) are those of a plain forward (1, _PROMPT + _NEW, V)."""
    tolerance = 0.15 if is_coarse(capabilities.model, plain, got.device) else 0.01  # TF32 is within the second
    return _distance(got, plain[0, _PROMPT - 1 : -1].to(got.device)) <= tolerance


def _distance(got: Tensor, want: Tensor) -> float:
    """The typical error of (T, V) logits, as a share of how much they vary from one position to the next."""
    got, want = (logits.float().log_softmax(-1).clamp(min=-1e4) for logits in (got, want))
    if not want.isfinite().all():
        raise FloatingPointError(NOT_FINITE)
    return float((got - want).norm(dim=-1).median() / ((want - want.mean(0)).norm(dim=-1).median() + 1e-3))
