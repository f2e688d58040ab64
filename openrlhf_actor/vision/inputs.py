"""A vision-language model's extra inputs: their check, and their place in a layout."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..checks import check_tensor
from ..hf.placeholders import Disguised
from ..hf.structure import has_vision, model_name
from ..hf.unwrap import base_model
from ..layout import Layout
from ..layout.upload import upload
from ..probe import Capabilities
from . import placeholders
from .families import FAMILIES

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
PER_TOKEN = ("mm_token_type_ids", "token_type_ids", "cross_attention_mask")
_VISUAL = ("pixel_values", "image_patches", "flattened_patches")  # and names that start so
_AUDIO = ("input_features", "input_values")


def check_inputs(model: nn.Module, inputs: dict[str, Any], packing: bool) -> dict[str, Any]:
    """Returns those of a forward's `inputs` that count, and raises for any that would be ignored or misplaced."""
    given = check_keywords(model, inputs, "forward")
    return _packable(base_model(model), given) if given and packing else given


def check_keywords(model: nn.Module, inputs: dict[str, Any], call: str) -> dict[str, Any]:
    """Returns those of `inputs` that are not None, and raises for a misspelt one, which transformers would ignore."""
    if not inputs:
        return inputs
    base = base_model(model)
    if not has_vision(base.config):
        raise TypeError(f"{call}() got unexpected keywords {list(inputs)}; leave them out.")
    if unknown := sorted(set(inputs) - _keywords(base)):
        raise TypeError(
            f"{call}() got unexpected keywords {unknown}; {model_name(model)} takes {sorted(_keywords(base))}."
        )
    given = {name: value for name, value in inputs.items() if value is not None}
    return given | {name: check_tensor(name, given[name]) for name in PER_TOKEN if name in given}


def _packable(base: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Returns `inputs`, or none if they only mark tokens. Raises for those that cannot be packed."""
    if (family := FAMILIES.get(base.config.model_type)) is None:
        raise ValueError(
            f"{list(inputs)} cannot be packed for {model_name(base)}, only text can; build the Actor with "
            f"packing_samples=False. Images are packed for the model types {sorted(FAMILIES)}."
        )
    if others := sorted(inputs.keys() - {*family.keywords, family.marks}):
        raise ValueError(
            f"{others} cannot be packed, only text and {list(family.keywords)} can; "
            "build the Actor with packing_samples=False."
        )
    return inputs if inputs.keys() - {family.marks} else {}


def encoder_runs(inputs: dict[str, Any]) -> int:
    """How often each encoder runs, as one number: the visual one's runs, plus 100 for each of the audio one's."""
    return sum(name.startswith(_VISUAL) + 100 * (name in _AUDIO) for name in inputs)


def lay_out(
    capabilities: Capabilities, inputs: dict[str, Any], layout: Layout, has_actions: bool, device: torch.device
) -> tuple[dict[str, Any], Disguised | None]:
    """Returns `inputs` and `input_ids` for the layout's tokens, which are not where the caller had them.

    Placeholders that stand for no image are disguised in those ids; the second result says which.
    """
    base, batch = base_model(capabilities.model), layout.batch
    if "cross_attention_mask" in inputs and len(batch.lengths) != batch.shape[0]:
        raise ValueError("cross_attention_mask pairs each row with its images; pass one non-empty sample in each row.")
    placed, keyword = dict(inputs), _type_keyword(base)
    for name in PER_TOKEN:
        if name in inputs and name != keyword:
            placed[name] = _moved(name, inputs[name].to(device), layout)

    types = np.zeros_like(layout.input_ids)
    if inputs.keys() - set(PER_TOKEN):  # images, or their features
        types.reshape(-1)[layout.packed_index] = placeholders.token_types(
            base.config, batch, inputs.get(keyword or ""), has_actions
        )
    ids, disguised = placeholders.disguise(base.config, layout, types, capabilities.embedded_as)
    placed["input_ids"] = upload(ids, device)
    if keyword is not None:
        placed[keyword] = upload(types, device)
    return placed, disguised


def _keywords(model: Any) -> frozenset[str]:
    """The inputs that a caller may pass to the model."""
    # Some models name one only in the forward of the model inside.
    return _arguments(type(model)) | _arguments(type(model.base_model))


def _arguments(kind: Any) -> frozenset[str]:
    parameters = inspect.signature(kind.forward).parameters.values()
    return frozenset(p.name for p in parameters if p.kind is not p.VAR_KEYWORD) - _RESERVED


def _type_keyword(model: Any) -> str | None:
    """The input that marks image tokens. In other models `token_type_ids` means something else."""
    if "mm_token_type_ids" in _keywords(model):
        return "mm_token_type_ids"
    return "token_type_ids" if model.config.model_type in ("gemma3", "gemma3n") else None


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
