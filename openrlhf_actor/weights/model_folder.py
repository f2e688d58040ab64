"""Writes a transformers folder."""

import copy
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from ..hf.clone import own_configs, rebuilt, structural_copy
from ..hf.structure import configs
from . import drafts
from .config import buildable, check_builds, pads_outside, parts
from .conversions import undone_by_saving
from .gather import Whole


class ModelFolder:
    """A whole model, checked and ready to be written."""

    def __init__(self, base: Any, state: dict[str, Whole]) -> None:
        self._built = built = writer_for(base, state.get)
        check_builds(base, built, {name: item.tensor.shape for name, item in state.items()})
        # transformers writes a shared tensor once, which is right only for names that loading ties again.
        tied = {name for pair in built.all_tied_weights_keys.items() for name in pair}
        self._tensors = {
            name: item.tensor if name == item.name or name in tied else item.tensor.clone()
            for name, item in state.items()
        }
        self.config = built.config
        self._drafts = drafts.take_over(base, built)

    def write(self, folder: Path) -> None:
        dtype = max(self._tensors.values(), key=Tensor.numel).dtype
        self._built.save_pretrained(folder, state_dict=self._tensors)
        for part in parts(self._built.config):  # transformers took it from the model without weights
            part.dtype = dtype
        self._built.config.save_pretrained(folder)
        if self._drafts:
            drafts.add_shard(self._drafts, folder)


class QuantizedFolder:
    """A quantized model without an adapter, ready to be written as it is."""

    def __init__(self, base: Any) -> None:
        check_builds(base, rebuilt(base, saved := buildable(base)), None)
        self._model = model = structural_copy(base)  # saving edits the config
        own_configs(model)
        if pads_outside(text := model.config.get_text_config()):
            text.pad_token_id = saved.get_text_config().pad_token_id
        for config in configs(model):
            for name, value in ("use_cache", True), ("output_router_logits", False):
                if hasattr(config, name):
                    setattr(config, name, value)
        drafts.declare_none(model.config)
        _copy_settings(base, model)

    def write(self, folder: Path) -> None:
        self._model.save_pretrained(folder)


def writer_for(base: Any, weight: Callable[[str], object | None]) -> Any:
    """Returns the model without weights whose `save_pretrained` writes the folder of `base`.

    `weight` gives one object for all the names of a tied weight, and None for a name that `base` lacks.
    """
    config = buildable(base)
    built = rebuilt(base, config)
    pairs = [(weight(one), weight(other)) for one, other in built.all_tied_weights_keys.items()]
    if any(one is not other and one is not None and other is not None for one, other in pairs):
        for part in parts(config):
            if hasattr(part, "tie_word_embeddings"):
                part.tie_word_embeddings = False
        built = rebuilt(base, config)
    _copy_settings(base, built)
    built._weight_conversions = undone_by_saving(built)
    return built


def _copy_settings(base: Any, writer: Any) -> None:
    """Gives the model that writes the folder the generation config of `base`, and its checkpoint's layout."""
    if base.can_generate():
        writer.generation_config = _savable(base.generation_config)
    if (conversions := getattr(base, "_weight_conversions", None)) is not None:  # saving reverses these
        writer._weight_conversions = [step for step in conversions if _is_the_models_own(step)]


def _is_the_models_own(conversion: Any) -> bool:
    """Not bitsandbytes' unpacking, which has no reverse, nor the renaming of an adapter that transformers loaded."""
    return not any(re.search("quant_state.bitsandbytes|base_model|lora_", name) for name in conversion.source_patterns)


def _savable(generation_config: Any) -> Any:
    """transformers loads sampling settings without `do_sample`, but then refuses to save them, or the weights."""
    config = copy.deepcopy(generation_config)
    if config.use_cache is False:
        config.use_cache = True
    try:
        config.validate(strict=True)
    except ValueError:
        text = config.to_json_string()
        config.save_pretrained = lambda folder: Path(folder, "generation_config.json").write_text(text, "utf-8")
    return config
