"""Reads single tensors from a transformers checkpoint, without loading the model."""

import copy
import json
import os
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME, cached_file

HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# What a saved adapter has beside peft's files, if its base model is not the one that was loaded.
BASE_FOLDER = "adapter_base_model"
BASE_CONFIG = "adapter_base_config.json"


def weight_files(name: str, keywords: Mapping[str, Any]) -> list[str]:
    """Returns the weight files that `from_pretrained(name, **keywords)` reads, or none if they cannot all be had."""
    hub = {key: keywords[key] for key in HUB_KEYWORDS if key in keywords}

    def find(file: str) -> str | None:
        try:
            return cached_file(name, file, **hub)
        except (OSError, ValueError):
            return None

    for file in SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME:
        stem, _, extension = file.rpartition(".")
        if (path := find(".".join(filter(None, [stem, keywords.get("variant"), extension])))) is None:
            continue
        if extension != "json":
            return [path]
        with open(path, encoding="utf-8") as index:
            shards = [find(shard) for shard in sorted(set(json.load(index)["weight_map"].values()))]
        return [shard for shard in shards if shard] if all(shards) else []
    return []


def stamp(files: list[str]) -> tuple[Any, ...]:
    """Returns a value that changes when one of the files is replaced or written."""
    return tuple((os.path.realpath(file), os.path.getsize(file), os.stat(file).st_mtime_ns) for file in files)


class StoredWeights:
    """The tensors in `files`, under the names and in the layouts of `model`, which need not have weights."""

    def __init__(self, files: list[str], model: Any) -> None:
        self._model = model
        self._files = files
        self._converted: dict[str, Any] = {}  # the last conversion's results

    @cached_property
    def keys(self) -> dict[str, str]:
        """The file that holds each tensor, by its name in the checkpoint."""
        return {key: file for file in self._files for key in _keys(file)}

    def raw(self, key: str) -> Tensor:
        """Returns a tensor as it is in the checkpoint. Its file is mapped for as long as it lives."""
        if not self.keys[key].endswith(".safetensors"):
            return _unpickled(self.keys[key])[key]
        with safe_open(self.keys[key], framework="pt") as file:
            return file.get_tensor(key)

    def get(self, name: str) -> Tensor | None:
        """Returns what transformers would load for `name`, before it casts or ties; None if the files lack it."""
        if name not in self._sources:
            return None
        first, converter, parts = self._sources[name]
        if converter is None:
            return self.raw(parts[0][0])
        if name not in self._converted:
            converter = copy.deepcopy(converter)
            for key, pattern in parts:
                converter.add_tensor(first, key, pattern, partial(self.raw, key))
            self._converted = converter.convert(first, model=self._model, config=self._model.config)
        value = self._converted.pop(name, None)
        return value[0] if isinstance(value, list) else value

    def ties(self) -> dict[str, str]:
        """Returns the pairs of names that share a weight once loaded: the config ties them, and the files agree."""
        pairs = self._model.all_tied_weights_keys.items()
        return {one: other for one, other in pairs if not self._holds_apart(one, other)}

    def _holds_apart(self, *names: str) -> bool:
        one, other = map(self.get, names)
        return one is not None and other is not None and not torch.equal(one, other.to(one.dtype))

    @cached_property
    def _sources(self) -> dict[str, tuple[str, Any, list[tuple[str, Any]]]]:
        """For each of the model's names: its conversion's first result, the converter, and the keys that go in."""
        steps, names = get_model_conversion_mapping(self._model), self._model.state_dict()
        renamings = [step for step in steps if isinstance(step, WeightRenaming)]
        converters = [step for step in steps if isinstance(step, WeightConverter)]
        by_pattern = {pattern: step for step in converters for pattern in step.source_patterns}
        sources: dict[str, tuple[str, Any, list[tuple[str, Any]]]] = {}
        for key in sorted(self.keys, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, self._model.base_model_prefix, names)
            if name not in names and key in names:
                name, pattern = key, None
            converter: Any = by_pattern.get(pattern)
            source = sources.setdefault(name, (name, converter, []))
            source[2].append((key, pattern))
            for target in converter.target_patterns[1:] if converter else []:  # one key that is split into several
                sources[name.replace(converter.target_patterns[0], target)] = source
        return sources


def _keys(file: str) -> list[str]:
    if not file.endswith(".safetensors"):
        return list(_unpickled(file))
    with safe_open(file, framework="pt") as opened:
        return list(opened.keys())


def _unpickled(file: str) -> dict[str, Tensor]:
    return torch.load(file, map_location="cpu", weights_only=True, mmap=is_zipfile(file))
