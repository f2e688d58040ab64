"""The config that a save writes, and whether the model that it builds is the one in memory."""

import copy
import json
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from ..hf.clone import rebuilt
from .settings import HARMLESS, is_read_while_running, other_settings

_PAD = "pad_token_id"


def parts(config: Any) -> list[Any]:
    """Returns `config` and every config within it."""
    inner = (getattr(config, name, None) for name in config.sub_configs)
    return [config, *(part for sub in inner if sub is not None for part in parts(sub))]


def for_saving(config: Any) -> Any:
    """Returns a copy of `config` as it would be read back, without what a trainer sets for training alone."""
    config = type(config).from_dict(copy.deepcopy(config.to_diff_dict()))
    for part in parts(config):
        vars(part).pop("quantization_config", None)
        for name, value in ("use_cache", True), ("output_router_logits", False):
            if hasattr(part, name):
                setattr(part, name, value)
    return config


def buildable(base: Any) -> Any:
    """Returns the config of `base` for saving, without a pad id that keeps it from building a model."""
    config = for_saving(base.config)
    if pads_outside(text := config.get_text_config()):
        try:
            rebuilt(base, config)
        except (AssertionError, IndexError):  # not every model hands the id to its embedding
            tables = (module for module in base.get_input_embeddings().modules() if hasattr(module, "padding_idx"))
            pad, text.pad_token_id = text.pad_token_id, next((table.padding_idx for table in tables), None)
            warnings.warn(
                f"pad_token_id={pad} is outside the vocabulary of {text.vocab_size} and would not load, so it is not "
                "saved. To keep it, call resize_token_embeddings.",
                stacklevel=2,
            )
    return config


def pads_outside(text: Any) -> bool:
    """Whether the pad id of a language model's config is no row of its embedding."""
    pad, size = getattr(text, "pad_token_id", None), getattr(text, "vocab_size", None)
    return isinstance(pad, int) and isinstance(size, int) and not -size <= pad < size


def edits(config: Any, stored: Any) -> list[tuple[int, str]]:
    """Lists the settings that may change a score and differ between two configs, each with its index in `parts`."""
    found = []
    for index, (ours, theirs) in enumerate(zip(parts(config), parts(stored), strict=False)):
        one, other = (json.loads(part.to_json_string(use_diff=False)) for part in (ours, theirs))
        keys = sorted({*one, *other} - {*ours.sub_configs, "vocab_size", "tie_word_embeddings"})
        found += [(index, key) for key in keys if one.get(key) != other.get(key) and not HARMLESS.fullmatch(key)]
    return found


def moved_positions(built: Any, stored: Any) -> list[tuple[int, str]]:
    """Lists the pad id as an edit if `built` counts its positions from it, as RoBERTa does, and it has changed."""
    tables = [module for name, module in built.named_modules() if "position" in name]
    counts = any(getattr(table, "padding_idx", None) is not None for table in tables)
    return [(0, _PAD)] if counts and vars(built.config).get(_PAD) != vars(stored).get(_PAD) else []


def in_effect(base: Any, stored: Any) -> Any:
    """Returns the config of `base`, less the edits since `stored` that came too late to reach its layers."""
    config = buildable(base)
    pairs = enumerate(zip(parts(config), parts(stored), strict=False))
    # Some models count positions from the pad id.
    pads = [(index, _PAD) for index, (ours, theirs) in pairs if vars(ours).get(_PAD) != vars(theirs).get(_PAD)]
    for index, key in edits(config, stored) + pads:
        if not (count := len(other_settings(base, built := rebuilt(base, config)))):
            break
        if key != _PAD and is_read_while_running(built, key):
            continue
        trial = copy.deepcopy(config)
        vars(parts(trial)[index])[key] = vars(parts(stored)[index]).get(key)
        if key == _PAD and pads_outside(parts(trial)[index]):
            continue
        if len(other_settings(base, rebuilt(base, trial))) < count:
            config = trial
    return config


def is_within(built: Any, name: str) -> bool:
    """Whether the named tensor is part of the backbone or the head, and not of a module that is kept beside them."""
    return name.partition(".")[0] in built._modules


def check_builds(base: Any, built: Any, shapes: Mapping[str, torch.Size] | None) -> None:
    """Raises unless `built`, a model without weights, has the settings of `base` and tensors of these `shapes`."""
    problems = other_settings(base, built)
    if shapes is not None:
        needed = built.state_dict()
        problems += [f"it has no {name}" for name in needed if name not in shapes]
        problems += [
            f"{name} has the shape {tuple(shapes[name])}, not {tuple(tensor.shape)}"
            for name, tensor in needed.items()
            if shapes.get(name, tensor.shape) != tensor.shape
        ]
        spare = [name for name in shapes if name not in needed and is_within(built, name)]
        if getattr(base, "is_quantized", False):  # its layers have scales and the like
            spare = [name for name in spare if name.endswith((".weight", ".bias"))]
        problems += [f"it has {name} to spare" for name in spare]
    if first := list(dict.fromkeys(problems))[:3]:
        raise ValueError(
            f"The model is not the one that its config builds, so it would not load back: {'; '.join(first)}. "
            "Make the config describe the model. Layers read it as they are built, so pass new values in model_kwargs. "
            "Put back any module that was replaced or added, or build it in the checkpoint's own modeling code."
        )
