"""The config that a save writes, and whether the model that it builds is the one in memory."""

import copy
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..hf.clone import rebuilt
from ..hf.structure import is_adapter_layer
from ..hf.unwrap import peeled

# Keys of a config, and attributes of a layer, that do not change a score in evaluation mode.
_HARMLESS = re.compile(
    r"_.*|architectures|auto_map|transformers_version|dtype|quantization_config|use_cache|return_dict|output_(attentions"
    r"|hidden_states|router_logits)|(pad|bos|eos)_token_id|pretraining_tp|gradient_checkpointing|id2label|label2id|p"
    r"|initializer_range|.*(dropout|pdrop|layerdrop|jitter|drop_prob|drop_path|loss_coef).*"
)
# What layers copy from the config as they are built, beside their float attributes.
_COPIED = ("sliding_window", "top_k", "norm_topk_prob", "n_group", "topk_group", "layer_type", "rope_type")
_ACTIVATIONS = ("transformers.activations", "torch.nn.modules.activation")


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


def edits(config: Any, stored: Any) -> list[tuple[int, str]]:
    """Lists the settings that may change a score and differ between two configs, each with its index in `parts`."""
    found = []
    for index, (ours, theirs) in enumerate(zip(parts(config), parts(stored), strict=False)):
        one, other = (json.loads(part.to_json_string(use_diff=False)) for part in (ours, theirs))
        keys = sorted({*one, *other} - {*ours.sub_configs, "vocab_size", "tie_word_embeddings"})
        found += [(index, key) for key in keys if one.get(key) != other.get(key) and not _HARMLESS.fullmatch(key)]
    return found


def in_effect(base: Any, stored: Any) -> Any:
    """Returns the config of `base`, less the edits since `stored` that came too late to reach its layers."""
    config = for_saving(base.config)
    for index, key in edits(config, stored):
        if not (count := len(list(_other_settings(base, rebuilt(base, config))))):
            break
        trial = copy.deepcopy(config)
        vars(parts(trial)[index])[key] = vars(parts(stored)[index]).get(key)
        if len(list(_other_settings(base, rebuilt(base, trial)))) < count:
            config = trial
    return config


def check_builds(base: Any, built: Any, shapes: Mapping[str, torch.Size] | None) -> None:
    """Raises unless `built`, a model without weights, has the settings of `base` and tensors of these `shapes`."""
    problems = list(_other_settings(base, built))
    if shapes is not None:
        needed = built.state_dict()
        owners = {name.rpartition(".")[0] for name, _ in built.named_parameters(remove_duplicate=False)}
        problems += [f"it has no {name}" for name in needed if name not in shapes]
        problems += [
            f"{name} has the shape {tuple(shapes[name])}, not {tuple(tensor.shape)}"
            for name, tensor in needed.items()
            if shapes.get(name, tensor.shape) != tensor.shape
        ]
        biases = (name for name in shapes if name.endswith(".bias") and name.removesuffix(".bias") in owners)
        problems += [f"it has {name} to spare" for name in biases if name not in needed]
    if problems:
        raise ValueError(
            f"The model is not the one that its config builds, so it would not load back: {'; '.join(problems[:3])}. "
            "Make the config describe the model. Layers read it as they are built, so pass new values in model_kwargs."
        )


def _other_settings(live: nn.Module, built: nn.Module, path: str = "") -> Iterator[str]:
    """Describes each setting in which the layers of `live` differ from those of `built`."""
    live = peeled(live)
    while is_adapter_layer(live):
        wrapper: Any = live
        live = peeled(wrapper.base_layer if "base_layer" in wrapper._modules else wrapper.original_module)
    if type(live) is not type(built) and all(type(module).__module__ in _ACTIVATIONS for module in (live, built)):
        yield f"{path[:-1]} is {type(live).__name__}, not {type(built).__name__}"
    for name, value in vars(built).items():
        ours = vars(live).get(name, value)
        if (type(value) is float or name in _COPIED) and not _HARMLESS.fullmatch(name) and ours != value:
            yield f"{path}{name} is {ours}, not {value}"
    name = "original_inv_freq" if "original_inv_freq" in built._buffers else "inv_freq"  # some RoPEs rescale the latter
    if not _same_frequencies(live._buffers.get(name), built._buffers.get(name)):
        yield f"{path[:-1]} has other frequencies than rope_parameters gives"
    for name, child in built.named_children():
        if (ours := live._modules.get(name)) is not None:
            yield from _other_settings(ours, child, f"{path}{name}.")


def _same_frequencies(live: Tensor | None, built: Tensor | None) -> bool:
    if live is None or built is None or live.is_meta or built.is_meta:
        return True
    # Casting a model rounds these buffers too, to bf16 or fp16 at worst.
    return live.shape == built.shape and torch.allclose(
        live.cpu().float(), built.cpu().float(), rtol=2**-7, atol=2**-24
    )
