"""What loading does for a value model: finds its class and its head, and starts a new head."""

import copy
import json
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import TaskType
from peft.utils.other import ModulesToSaveWrapper
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME

from ..distributed.sharding import gathered
from ..hf.stored import StoredWeights, weight_files
from ..hf.structure import model_name, output_layer
from ..hf.value_head import HEAD_FILE, HEAD_SETTINGS, value_class
from .checkpoint import Checkpoint, SavedAdapter, beside, skeleton, with_config
from .options import HeadOptions, LoadOptions


def describe(checkpoint: Checkpoint, options: LoadOptions, head: HeadOptions) -> Checkpoint:
    """Returns `checkpoint` as that of a value model on the backbone of its language model."""
    language_model = skeleton(checkpoint, options)
    parts = [(name, part) for name, part in language_model.named_children() if isinstance(part, PreTrainedModel)]
    if len(parts) != 1:
        raise ValueError(
            f"{model_name(language_model)} has no single backbone to put a value head on; pass another model."
        )
    config = copy.deepcopy(checkpoint.config)
    if type(config) is not type(language_model.config):  # the language model loads without its visual encoder
        config = config.get_text_config()
    stored = config.to_dict()
    for file in HEAD_FILE, CONFIG_NAME:  # OpenRLHF writes the second beside an adapter
        if checkpoint.adapter is not None and (path := beside(checkpoint.adapter, file)):
            stored |= json.loads(Path(path).read_bytes())
    for name, default in zip(HEAD_SETTINGS, (head.prefix, 0.0, 1.0), strict=True):
        setattr(config, name, stored.get(name, default))
    config.num_labels = 1  # so that AutoModelForSequenceClassification loads what is saved
    [(prefix, backbone)] = parts
    kind = value_class(language_model.__class__, backbone.__class__, prefix)
    return replace(checkpoint, keywords=with_config(checkpoint.keywords, config), config=config, value_class=kind)


def conflicts(checkpoint: Checkpoint, head: HeadOptions) -> Iterator[Exception]:
    """Yields what is wrong with the stored head, without loading the model. Warns if it is to be replaced."""
    prefix, adapter = checkpoint.config.value_head_prefix, checkpoint.adapter
    if not (files := weight_files(checkpoint.name, checkpoint.keywords)):
        return  # loading says what is missing
    stored, weight = StoredWeights(files, None), f"{prefix}.weight"
    shapes = {key: stored.raw(key).shape for key in (weight, f"{prefix}.bias") if key in stored.keys}
    if adapter is not None:
        shapes |= {key: shape for key, shape in adapter.shapes.items() if key in (weight, f"{prefix}.bias")}
    name = checkpoint.name if adapter is None else adapter.name
    if weight in shapes and shapes[weight][0] != 1:
        yield ValueError(
            f"{name!r} has {shapes[weight][0]} outputs in {weight}, and a value is one number; pass a model with one "
            "label, or init_value_head=True with another value_head_prefix."
        )
    elif f"{prefix}.bias" in shapes and not head.init:
        yield ValueError(
            f"{name!r} has {prefix}.bias, and a value head has no bias; pass init_value_head=True to start a new head."
        )
    elif weight not in shapes and not checkpoint.replaced_weights(head):
        inside = f"{checkpoint.value_class.base_model_prefix}.", "lm_head."
        others = [key for key in stored.keys if not key.startswith(inside)][:4]
        hint = f" or the value_head_prefix of the head among {others}," if others else ""
        yield ValueError(
            f"{name!r} has no value head {weight}, so the values would be random; "
            f"pass init_value_head=True to start a new head,{hint} or a trained value model."
        )
    elif weight in shapes and head.init:
        warnings.warn(
            f"init_value_head=True replaces the {weight} in {name!r} with a random one; leave it out to resume.",
            stacklevel=2,
        )


def train_with_adapter(config: Any, prefix: str, saved: SavedAdapter | None = None) -> None:
    """Makes the head part of the adapter that peft's `config` describes, unless `saved` adapts it as it does others."""
    keys = [key.removeprefix(f"{prefix}.") for key in (saved.shapes if saved else ()) if key.startswith(f"{prefix}.")]
    if set(keys) <= {"weight"}:
        config.task_type = TaskType.SEQ_CLS
        config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), prefix]))


def widen(model: nn.Module) -> None:
    """Keeps an adapter's head in fp32, as peft keeps the rest of it, so that small updates are not rounded away."""
    head: Any = output_layer(model)
    if isinstance(head, ModulesToSaveWrapper):
        head.modules_to_save.float()


def initialize(model: nn.Module) -> None:
    """Draws the head's weight anew, as small as OpenRLHF does. Collective under ZeRO-3."""
    head: Any = output_layer(model)
    with gathered([head.weight], write=True), torch.no_grad():
        head.weight.normal_(std=1 / (head.weight.shape[1] + 1))
