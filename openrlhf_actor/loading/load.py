"""Loads a model or takes a built one, and applies the options to it."""

import os
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from ..hf import encoder
from ..hf.clone import meta_copy
from ..hf.unwrap import base_model
from ..layers import attention, experts, liger
from . import checkpoint, conflicts
from .adapter import add_new, add_saved, check_same, fill
from .options import LoadOptions


def load(source: str | os.PathLike[str] | nn.Module, options: LoadOptions) -> nn.Module:
    """Tries the options on a model without weights first, so a refusal is quick and changes nothing."""
    if not isinstance(source, str | os.PathLike | nn.Module):
        raise TypeError(f"pretrain_or_model is a {type(source).__name__}; pass a hub name, a folder or a model.")
    reasons = conflicts.Reasons()
    reasons.errors += conflicts.in_general(options)
    model = _take(source, options, reasons) if isinstance(source, nn.Module) else _read(source, options, reasons)
    if options.use_liger_kernel:
        liger.apply(base_model(model))
    experts.mark_leaves(model)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # bitsandbytes would repack a 4-bit weight in its first no-grad forward, and get later gradients wrong.
            vars(module)["support_avx512bf16_for_cpu"] = False
    return model


def _take(model: nn.Module, options: LoadOptions, reasons: conflicts.Reasons) -> nn.Module:
    base, name = base_model(model), options.attention
    reasons.errors += conflicts.when_built(model, options)
    if name is None and base.config._attn_implementation == "eager" and not options.packing_samples:
        name = "eager"
    _dry_run(meta_copy(base), options, name, None, reasons)
    adapted = _configure(base, options, name, None, nullcontext)
    return adapted if options.lora_rank else model


def _read(source: str | os.PathLike[str], options: LoadOptions, reasons: conflicts.Reasons) -> nn.Module:
    reasons.errors += conflicts.when_loading(options)
    try:
        found = checkpoint.describe(os.fspath(source), options)
        skeleton = checkpoint.skeleton(found, options)
    except (OSError, ValueError) as error:
        reasons.errors.append(error)
    else:
        reasons.errors += conflicts.with_checkpoint(found, options)
        _dry_run(skeleton, options, options.attention, found.adapter, reasons)
    reasons.raise_any()
    # Where this package's attention will take over, transformers may not know the one that was asked for.
    first = "eager" if options.attention and attention.is_installed(skeleton) else options.attention
    model = checkpoint.read(found, options, None if options.packing_samples else first)
    model = _configure(model, options, options.attention, found.adapter, nullcontext)
    if found.adapter is not None:
        fill(model, found.adapter)
    return model.eval()


def _dry_run(
    model: Any,
    options: LoadOptions,
    attention_name: str | None,
    adapter: checkpoint.SavedAdapter | None,
    reasons: conflicts.Reasons,
) -> None:
    with warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")  # the real model gives them again
        if adapter is not None and options.lora_rank:
            with reasons.noting():
                check_same(model, adapter, options)
        _configure(model, options, attention_name, adapter, reasons.noting)
    reasons.raise_any()


def _configure(
    base: Any,
    options: LoadOptions,
    attention_name: str | None,
    adapter: checkpoint.SavedAdapter | None,
    step: Callable[[], AbstractContextManager[None]],
) -> Any:
    """Changes the transformers model `base`, and returns it or its peft model. Each change runs within `step()`."""
    model, training = base, base.training
    with step():
        attention.prepare(base, attention_name, options.packing_samples)
    with step():
        if options.experts_implementation is not None:
            experts.set_implementation(base, options.experts_implementation)
    with step():
        if options.use_liger_kernel:
            liger.check_model(base)
    with step():
        if adapter is not None:
            model = add_saved(base, adapter).train(training)
        elif options.lora_rank:
            model = add_new(base, options).train(training)
    with step():
        if options.freeze_visual_encoder:
            encoder.freeze_encoder(base)
    return model
