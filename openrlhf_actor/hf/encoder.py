"""Finds the weights of a vision-language model that see images, and freezes them."""

import re
from typing import Any

from .structure import has_vision, model_name, output_layer


def encoder_pattern(model: Any) -> str:
    """Matches the name of every module and parameter outside the language model and its head."""
    if not has_vision(model.config):
        raise ValueError(f"freeze_visual_encoder=True, but {model_name(model)} has no visual encoder; leave it out.")
    language = model.get_decoder(), model.get_input_embeddings(), output_layer(model)
    if language[0] is model or language[0] is model.base_model:
        raise ValueError(
            f"freeze_visual_encoder=True cannot tell {model_name(model)}'s encoder from its language model; "
            "leave it out, and call requires_grad_(False) on the encoder."
        )
    names = [re.escape(name) for name, module in model.named_modules() if any(module is part for part in language)]
    return rf"(?!({'|'.join(names)})(\.|$)).*"


def freeze_encoder(model: Any) -> None:
    """Freezes the projector too, as OpenRLHF does."""
    pattern = encoder_pattern(model)
    for name, parameter in model.named_parameters():
        if re.fullmatch(pattern, name):
            parameter.requires_grad_(False)
