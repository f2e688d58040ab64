"""Multi-token prediction (MTP) layers, which transformers does not load but an engine drafts tokens with."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ..hf.stored import StoredWeights
from .config import parts
from .source import find

_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules")
_SHARD = "model-mtp.safetensors"


def take_over(base: Any, built: Any) -> dict[str, Tensor]:
    """Returns the MTP weights in the checkpoint of `base`. If it has none that fit, `built.config` declares none."""
    if not any(getattr(part, name, 0) for part in parts(built.config) for name in _COUNTS):
        return {}
    if any("mtp" in name for name in built.state_dict()):  # this model holds them itself
        return {}
    source, text, weights = find(base, base.name_or_path, None), built.config.get_text_config(), {}
    if source is not None and source.files and not source.is_quantized:
        sizes = "vocab_size", "hidden_size", "num_hidden_layers"
        if all(getattr(source.config.get_text_config(), size, 0) == getattr(text, size, 0) for size in sizes):
            stored = StoredWeights(source.files, built)
            weights = {key: stored.raw(key) for key in stored.keys if _is_draft(key, text.num_hidden_layers)}
    if not weights:
        declare_none(built.config)
    return weights


def declare_none(config: Any) -> None:
    """Sets the number of MTP layers to 0, under each name that the config has for it."""
    for part in parts(config):
        for name in _COUNTS:
            if getattr(part, name, 0):
                setattr(part, name, 0)


def _is_draft(key: str, depth: int) -> bool:
    """Whether a key is named as an MTP layer's, or belongs to a layer after the decoder's last."""
    layer = re.match(r"model\.(?:language_model\.)?layers\.(\d+)\.", key)
    return bool(re.search(r"(^|\.)mtp", key) or (layer and int(layer[1]) >= depth))


def add_shard(weights: dict[str, Tensor], folder: Path) -> None:
    """Adds `weights` to the checkpoint in `folder` as one more shard, so that their names and layouts stay."""
    index_file = folder / SAFE_WEIGHTS_INDEX_NAME
    if index_file.exists():
        index = json.loads(index_file.read_bytes())
    else:
        first = (folder / SAFE_WEIGHTS_NAME).rename(folder / "model-00001-of-00001.safetensors")
        with safe_open(first, framework="pt") as file:
            keys = list(file.keys())
            size = sum(file.get_tensor(key).nbytes for key in keys)
        index = {"metadata": {"total_size": size}, "weight_map": dict.fromkeys(keys, first.name)}
    save_file({key: tensor.clone() for key, tensor in weights.items()}, folder / _SHARD, {"format": "pt"})
    index["weight_map"] |= dict.fromkeys(weights, _SHARD)
    index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in weights.values())
    index_file.write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", encoding="utf-8")
