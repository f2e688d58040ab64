"""Finds out what a model does by running it on a few tokens, once, before its first real forward.

Names in configs mislead, and flags such as `_supports_attention_backend` promise too much; behaviour does not.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .distributed.sharding import is_tensor_parallel, needs_wrapper
from .hf import structure
from .hf.structure import configs, model_name, text_config
from .hf.unwrap import base_model, callable_alone, evaluating, outermost, unwrapped
from .layers.attention import CannotPack, is_installed, planned, prepare, uninstall
from .layers.lm_head import LogitTransform, output_layer, replaced, same_values
from .layers.moe import find_top_k
from .layers.rope import Rope
from .layout import Limits, Segments
from .ops.attention.segments import Options, Plan

_TOKENS = 8


@dataclass(frozen=True)
class Capabilities:
    model: nn.Module  # the unwrapped model that was probed
    packing: bool
    configs: list[Any]
    fingerprint: list[Any]
    limits: Limits
    rope: Rope
    noise: list[tuple[Any, str]]
    logit_transform: LogitTransform | None  # None: only the model's real logits will do
    has_aux_loss: bool
    top_k: int | None  # of `load_balancing_loss`, if that is the model's aux_loss

    def describes(self, model: nn.Module, packing: bool) -> bool:
        return packing == self.packing and _fingerprint(model, self.configs) == self.fingerprint

    @property
    def has_active_dropout(self) -> bool:
        return self.model.training and any(getattr(owner, name) > 0 for owner, name in self.noise)


def _fingerprint(model: nn.Module, configs: list[Any]) -> list[Any]:
    """What users change between calls, and a capabilities depends on."""
    settings = [(config._attn_implementation, getattr(config, "vocab_size", None)) for config in configs]
    base = base_model(model)
    own, adapters = any(config is base.config for config in configs), list(getattr(base, "peft_config", {}).values())
    return [outermost(model), unwrapped(model), own, settings, adapters]


@torch.compiler.disable
def probe(model: nn.Module, device: torch.device, packing: bool) -> Capabilities:
    """Raises for a model that cannot be scored, or packed. Collective when the weights are sharded."""
    _check_device(model, device)
    base = base_model(model)
    try:
        if packing and not is_installed(base):
            prepare(base, None, packing)
        return _observe(model, device, packing)
    except CannotPack as reason:
        uninstall(base)
        if packing:
            raise reason.about(model_name(model)) from reason
        return _observe(model, device, packing)


def _observe(model: nn.Module, device: torch.device, packing: bool) -> Capabilities:
    bare, segmented = unwrapped(model), is_installed(base_model(model))
    runner = callable_alone(model)
    inputs = structure.input_vocabulary(model)
    ids = probe_tokens(_TOKENS, inputs, device)
    ids[1, : _TOKENS // 2] = ids[0, : _TOKENS // 2]

    def run(input_ids: Tensor, **kwargs: Any) -> Any:
        return runner(input_ids=input_ids, use_cache=False, return_dict=True, **kwargs)

    with _undisturbed(model, device):
        output = run(ids, **({"output_router_logits": True} if structure.has_router(model) else {}))
        logits = output.get("logits")
        if logits is None or logits.shape[:-1] != ids.shape:
            raise ValueError(
                f"{model_name(model)} gives no row of logits for each token; pass a causal language model."
            )
        vocabulary = getattr(text_config(base_model(model)), "vocab_size", 0)
        if logits.shape[-1] < vocabulary and is_tensor_parallel(model):
            raise ValueError(
                f"Tensor parallelism leaves this rank {logits.shape[-1]} of {model_name(model)}'s {vocabulary} logits; "
                "untie its head from its embedding, or use ZeRO-3."
            )
        if logits.dtype == torch.float64:
            raise TypeError(f"{model_name(model)} computes in float64; cast it to float32, bfloat16 or float16.")
        tolerance = 0.1 if is_coarse(model, logits, device) else 2e-4
        if segmented:
            _check_packing(run, configs(model), ids, logits, tolerance)
        if _differ(logits[0, : _TOKENS // 2], logits[1, : _TOKENS // 2], tolerance):
            raise ValueError(
                f"{model_name(model)} lets a token see later ones, so its outputs are not log-probabilities; "
                "pass a causal model (for an encoder, set is_decoder=True in its config)."
            )
        aux_loss = output.get("aux_loss")
        return Capabilities(
            model=bare,
            packing=packing,
            configs=configs(model),
            fingerprint=_fingerprint(model, configs(model)),
            rope=Rope.of(model),
            limits=Limits(inputs, logits.shape[-1], structure.position_limit(model)),
            noise=structure.dropout_settings(bare),
            logit_transform=_logit_transform(run, output_layer(model), ids) if outermost(model) is bare else None,
            has_aux_loss=isinstance(aux_loss, Tensor),
            top_k=find_top_k(output.get("router_logits"), aux_loss) if isinstance(aux_loss, Tensor) else None,
        )


def probe_tokens(length: int, vocabulary: int | None, device: torch.device) -> Tensor:
    """Two rows of varied ids, the same on every rank."""
    return (torch.arange(2 * length, device=device).view(2, length) * 7 + 11) % (vocabulary or 2)


def is_coarse(model: nn.Module, logits: Tensor, device: torch.device) -> bool:
    """Whether anything on the way to `logits` rounds to fewer than 32 bits."""
    return torch.is_autocast_enabled(device.type) or any(t.element_size() < 4 for t in (logits, *model.parameters()))


def _check_device(model: nn.Module, device: torch.device) -> None:
    """Sharded and offloaded weights rest on another device than the one they compute on."""
    homes = {p.device for p in model.parameters()}
    managed = needs_wrapper(model) or any(hasattr(p, "device_mesh") for p in model.parameters())
    if len(homes) == 1 and device not in homes and not managed and not hasattr(base_model(model), "_hf_hook"):
        raise ValueError(f"sequences is on {device} but the model is on {homes.pop()}; move them to one device.")


@contextmanager
def _undisturbed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """The modules' modes and the random state come back as they were."""
    with (
        evaluating(model),
        torch.no_grad(),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.compiler.set_stance("force_eager"),
    ):
        yield


def _differ(a: Tensor, b: Tensor, tolerance: float) -> bool:
    """Whether two (T, V) logits disagree. Rounding flips a few tokens; a fault shows in most."""
    a, b = (t.float().log_softmax(-1).clamp(min=-1e4) for t in (a, b))
    return bool((a - b).norm(dim=-1).quantile(0.6) > tolerance * (a - a.mean(0)).norm(dim=-1).median() + 1e-5)


def _check_packing(run: Callable[..., Any], configs: list[Any], ids: Tensor, logits: Tensor, tolerance: float) -> None:
    """Apart from our attention, the model must treat each token by its id and its position id alone."""
    positions = torch.arange(_TOKENS, device=ids.device)
    calls = []

    def tokenwise(q: Tensor, k: Tensor, v: Tensor, plan: Plan, options: Options) -> Tensor:
        calls.append(options)
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        return v * (1 + torch.tanh((q + k).float().sum(-1, keepdim=True) * options.scale) / 2).to(v.dtype)

    there_and_back = torch.cat([positions, positions.flip(0)])[None]
    bounds = np.array([0, 2 * _TOKENS])
    try:
        counted = run(ids, position_ids=positions.expand_as(ids).contiguous())["logits"]
        with planned(configs, Plan(Segments(bounds, bounds, None), tokenwise)):
            mask = torch.ones_like(there_and_back)
            packed = run(ids[0, there_and_back], position_ids=there_and_back, attention_mask=mask)["logits"][0]
    except (AttributeError, IndexError, TypeError) as error:
        raise CannotPack(f"it fails on position ids or on a packed mask ({error})") from error
    if not calls:
        raise CannotPack("it never calls transformers' attention interface")
    if _differ(logits[0], counted[0], tolerance):
        raise CannotPack("its position ids do not count from 0")
    if _differ(packed[:_TOKENS], packed[_TOKENS:].flip(0), tolerance):
        raise CannotPack("it mixes tokens outside attention, or ignores position ids")


def _logit_transform(run: Callable[..., Any], layer: nn.Module | None, ids: Tensor) -> LogitTransform | None:
    """Puts known values in the place of the output layer's result, and fits what comes out of the model."""
    if layer is None or (width := getattr(layer, "out_features", None)) is None:
        return None
    seen: list[bool] = []
    known: list[Tensor] = []

    def inject(*args: Tensor) -> Tensor:
        ladder = torch.logspace(-3, 4, 29, device=args[0].device, dtype=torch.float32)
        steps = torch.arange(ids.numel() * width, device=args[0].device).view(*ids.shape, -1)
        known.append(torch.cat([ladder, -ladder])[steps % 58])
        seen.append(len(args) == 1 and args[0].shape[:-1] == ids.shape)
        return known[-1].clone()

    def compare(out: Tensor) -> Tensor:
        seen.append(same_values(out, known[-1]))
        return out

    try:
        with replaced(layer, inject, compare):
            logits = run(ids)["logits"]
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, RuntimeError, TypeError):  # later code takes only the layer's own type, dtype or shape
        return None
    if seen != [True, True] or logits.shape != known[0].shape:
        return None
    return _fit(known[0].cpu().double().flatten(), logits.cpu().double().flatten())


def _fit(known: Tensor, got: Tensor) -> LogitTransform | None:
    def tidy(value: float) -> float:
        return float(f"{value:.6g}") if math.isclose(float(f"{value:.6g}"), value, rel_tol=2e-7) else value

    top = int(known.argmax())
    scale, cap = tidy(float(got[top] / known[top])), tidy(float(got[top]))
    if scale > 0 and torch.allclose(got, scale * known, rtol=2e-6, atol=0):
        return LogitTransform(scale, None)
    if cap > 0:
        small = (known > 0) & (got < cap / 4)
        scale = tidy(float((cap * torch.atanh(got[small] / cap) / known[small]).mean()))
        if scale > 0 and torch.allclose(got, cap * torch.tanh(scale * known / cap), rtol=2e-6, atol=0):
            return LogitTransform(scale, cap)
    return None
