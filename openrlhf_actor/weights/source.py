"""Finds the checkpoint that a model in memory names as its source."""

import os
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig
from transformers.utils import CONFIG_NAME, cached_file

from ..hf.origin import origin
from ..hf.stored import weight_files
from ..hf.value_head import head_settings


@dataclass(frozen=True)
class Source:
    name: str
    config: Any  # of the class that the model's config has
    files: list[str]  # of weights; none if they are on the hub and not in this machine's cache
    quantization: dict[str, Any] | None

    @property
    def is_quantized(self) -> bool:
        return bool(self.quantization)


def find(base: Any, name: str | None, revision: str | None) -> Source | None:
    """Returns the checkpoint `name`, if there is one and it holds a model like `base`. No weights are downloaded."""
    is_folder = bool(name) and os.path.isdir(name or "")
    if not name or (not is_folder and (os.path.isabs(name) or name.startswith("."))):
        return None
    keywords = {"revision": revision, "cache_dir": origin(base).cache_dir}
    files = weight_files(name, {**keywords, "local_files_only": True})
    if is_folder and not files:
        return None
    try:
        path = cached_file(name, CONFIG_NAME, local_files_only=bool(files), **keywords)
        settings, _ = PreTrainedConfig.get_config_dict(path or name)
    except (OSError, ValueError):
        return None
    kind, quantization = type(base.config), settings.get("quantization_config")
    if settings.get("model_type") != kind.model_type and settings.get("text_config"):
        settings = settings["text_config"]  # the language model was loaded alone
    # An adapter's folder holds the settings of a value head itself.
    return Source(name, kind.from_dict(settings | head_settings(base)), files, quantization)
