"""A vision-language model's extra inputs: their check, and their place in a layout."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ..hf.structure import has_vision, model_name
from ..hf.unwrap import base_model
from ..layout import Layout
from ..layout.upload import upload

# Arguments of the model's forward that the Actor sets, or that would undo what it sets.
_RESERVED = {
    "self",
    "input_ids",
    "attention_mask",
    "inputs_embeds",
    "position_ids",
    "labels",
    "logits_to_keep",
    "use_cache",
    "cache",
    "cache_position",
    "past_key_values",
    "return_dict",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
}
_PER_TOKEN = ("mm_token_type_ids", "token_type_ids", "cross_attention_mask")
_TYPES = {"image_token_id": 1, "video_token_id": 2, "audio_token_id": 3}  # as processors number them


def check_inputs(model: nn.Module, inputs: dict[str, Any], packing: bool) -> dict[str, Any]:
    """Those of `inputs` that are not None. transformers would ignore a misspelt one."""
    if not inputs:
        return inputs
    base = base_model(model)
    if not has_vision(base.config):
        raise TypeError(f"forward() got unexpected keywords {list(inputs)}; leave them out.")
    if unknown := sorted(set(inputs) - _keywords(base)):
        raise TypeError(
            f"forward() got unexpected keywords {unknown}; {model_name(model)} takes {sorted(_keywords(base))}."
        )
    given = {name: value for name, value in inputs.items() if value is not None}
    if given and packing:
        raise ValueError(f"{list(given)} cannot be packed, only text can; build the Actor with packing_samples=False.")
    return given


def lay_out(model: nn.Module, inputs: dict[str, Any], layout: Layout, device: torch.device) -> dict[str, Any]:
    """`inputs` for the layout's tokens, which are not where the caller had them."""
    if not inputs:
        return inputs
    base, placed = base_model(model), dict(inputs)
    if "cross_attention_mask" in inputs and len(layout.batch.lengths) != layout.batch.shape[0]:
        raise ValueError("cross_attention_mask pairs each row with its images; pass one non-empty sample in each row.")
    types = _type_keyword(base)
    for name in _PER_TOKEN:
        if name in inputs and (name != types or inputs[name].shape == layout.batch.shape):
            placed[name] = _moved(name, inputs[name].to(device), layout)
        elif name == types:  # a processor's own cover the prompt alone
            placed[name] = _token_types(base.config, layout, device)
    return placed


def _keywords(model: Any) -> frozenset[str]:
    """Some models name an input only in the forward of the model inside."""
    return _arguments(type(model)) | _arguments(type(model.base_model))


def _arguments(kind: Any) -> frozenset[str]:
    parameters = inspect.signature(kind.forward).parameters.values()
    return frozenset(p.name for p in parameters if p.kind is not p.VAR_KEYWORD) - _RESERVED


def _type_keyword(model: Any) -> str | None:
    """The input that marks image tokens. In other models `token_type_ids` means something else."""
    if "mm_token_type_ids" in _keywords(model):
        return "mm_token_type_ids"
    return "token_type_ids" if model.config.model_type in ("gemma3", "gemma3n") else None


def _token_types(config: Any, layout: Layout, device: torch.device) -> Tensor:
    ids = upload(layout.input_ids, device)
    types = torch.zeros_like(ids)
    for name, number in _TYPES.items():
        if (token := getattr(config, name, None)) is not None:
            types.masked_fill_(ids == token, number)
    return types * upload(layout.multiplicity, device)


def _moved(name: str, values: Tensor, layout: Layout) -> Tensor:
    """(B, S, ...) to the shape of `layout.input_ids`, with zeros at fillers."""
    if values.shape[:2] != layout.batch.shape:
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}; extend it to every token of sequences, {layout.batch.shape}."
        )
    moved = values.new_zeros(layout.input_ids.size, *values.shape[2:])
    moved[upload(layout.packed_index, values.device)] = values.flatten(0, 1)[
        upload(layout.batch.batch_index, values.device)
    ]
    return moved.unflatten(0, layout.input_ids.shape)
