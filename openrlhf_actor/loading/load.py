"""Loads a model or takes a built one, and applies the options to it."""

import os
import warnings
from dataclasses import replace

import torch
from torch import nn

from ..hf.clone import meta_copy
from ..hf.unwrap import base_model
from ..layers import attention
from . import adapter, checkpoint, conflicts, value_head
from .options import LoadOptions
from .steps import STEPS, Build


def load(source: str | os.PathLike[str] | nn.Module, options: LoadOptions) -> tuple[nn.Module, list[str]]:
    """Returns the model, and a line for the log on each change that was made to it.

    The options are first tried on a model without weights, so a refusal is quick and changes nothing.
    """
    if not isinstance(source, str | os.PathLike | nn.Module):
        raise TypeError(f"pretrain_or_model is a {type(source).__name__}; pass a hub name, a folder or a model.")
    reasons = conflicts.Reasons()
    reasons.errors += conflicts.in_general(options)
    build = _take(source, options, reasons) if isinstance(source, nn.Module) else _read(source, options, reasons)
    changes = [f"Layers: {change}." for step in STEPS if (change := step(build))]
    if build.adapter is not None:
        adapter.fill(build.model, build.adapter)
    if options.value_head is not None and options.value_head.init:
        value_head.initialize(build.model)
    return build.model, changes


def _take(model: nn.Module, options: LoadOptions, reasons: conflicts.Reasons) -> Build:
    base, name = base_model(model), options.attention
    reasons.errors += conflicts.when_built(model, options)
    if name is None and base.config._attn_implementation == "eager" and not options.packing_samples:
        name = "eager"
    build = Build(model, options, name, None)
    _dry_run(replace(build, model=meta_copy(base), dry_run=True), reasons)
    return build


def _read(source: str | os.PathLike[str], options: LoadOptions, reasons: conflicts.Reasons) -> Build:
    reasons.errors += conflicts.when_loading(options)
    try:
        found = checkpoint.describe(os.fspath(source), options)
        if options.value_head is not None:
            found = value_head.describe(found, options, options.value_head)
        empty = checkpoint.skeleton(found, options)
    except (OSError, ValueError) as error:
        reasons.errors.append(error)
    else:
        reasons.errors += conflicts.with_checkpoint(found, options)
        skeleton = meta_copy(empty)  # the steps change it
        _dry_run(Build(skeleton, options, options.attention, found.adapter, dry_run=True), reasons)
    if options.value_head is not None and not reasons.errors:  # last, since it may download the weights
        reasons.errors += value_head.conflicts(found, options.value_head)
    reasons.raise_any()
    # Where this package's attention will take over, transformers may not know the one that was asked for.
    first = "eager" if options.attention and attention.is_installed(skeleton) else options.attention
    model = checkpoint.read(found, options, None if options.packing_samples else first, empty)
    return Build(model.eval(), options, options.attention, found.adapter)


def _dry_run(build: Build, reasons: conflicts.Reasons) -> None:
    """Runs every step, and raises one error with all their refusals and the earlier `reasons`."""
    with warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")  # the real model gives them again
        if build.adapter is not None and build.options.lora_rank:
            with reasons.noting():
                adapter.check_same(build.model, build.adapter, build.options)
        for step in STEPS:
            with reasons.noting():
                step(build)
    reasons.raise_any()
