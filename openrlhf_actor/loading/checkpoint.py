"""Reads a checkpoint: first its description, and then, if the options allow, its weights."""

import copy
import os
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import LoraConfig, PeftConfig
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
)
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, find_adapter_config_file

from ..distributed import zero3
from ..hf.structure import has_vision
from .options import LoadOptions

_HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


@dataclass(frozen=True)
class SavedAdapter:
    name: str
    keywords: dict[str, Any]  # that find its files
    config: Any


@dataclass(frozen=True)
class Checkpoint:
    name: str  # of the base model
    keywords: dict[str, Any]  # for from_pretrained
    config: Any
    adapter: SavedAdapter | None

    @property
    def auto_class(self) -> Any:
        remote = "AutoModelForImageTextToText" in getattr(self.config, "auto_map", {})
        sees = has_vision(self.config) and (remote or type(self.config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
        return AutoModelForImageTextToText if sees else AutoModelForCausalLM


def describe(name: str, options: LoadOptions) -> Checkpoint:
    """Reads configuration files only."""
    keywords = dict(options.model_kwargs or {})
    if os.path.isdir(name) and keywords.get("subfolder"):
        name = os.path.join(name, keywords.pop("subfolder"))
    adapter = _saved_adapter(name, {key: keywords[key] for key in _HUB_KEYWORDS if key in keywords})
    if adapter is not None:  # revision and subfolder were the adapter's
        name = adapter.config.base_model_name_or_path
        keywords = {key: value for key, value in keywords.items() if key not in ("revision", "subfolder")}
        keywords |= {"revision": adapter.config.revision} if adapter.config.revision else {}
    if os.path.isdir(name):  # an adapter records this path, and may be loaded from another directory
        name = os.path.abspath(name)
    elif os.path.isabs(name) or name.startswith("."):
        role = f"The base model of the adapter {adapter.name!r} is " if adapter else "pretrain_or_model is "
        raise FileNotFoundError(f"{role}{name!r}, which is not a folder; correct the path.")
    config = keywords.get("config", name)
    if isinstance(config, str | os.PathLike):
        overrides = {key: value for key, value in keywords.items() if key not in ("config", "quantization_config")}
        config = AutoConfig.from_pretrained(config, trust_remote_code=bool(options.trust_remote_code), **overrides)
    return Checkpoint(name, keywords, config, adapter)


def _saved_adapter(name: str, keywords: dict[str, Any]) -> SavedAdapter | None:
    if not os.path.isdir(name) and (os.path.isabs(name) or name.startswith(".")):
        return None
    if (path := find_adapter_config_file(name, **keywords)) is None:
        return None
    folder = os.path.dirname(path)
    if os.path.isdir(name) and {SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME} & set(os.listdir(folder)):
        raise ValueError(f"{name!r} holds both a whole model and an adapter; move one of them to its own folder.")
    config = PeftConfig.from_pretrained(folder)
    if not isinstance(config, LoraConfig) or not config.base_model_name_or_path:
        raise ValueError(
            f"{name!r} is not a LoRA adapter that names its base model; "
            "load it with peft.PeftModel.from_pretrained and pass the built model."
        )
    return SavedAdapter(name, keywords, config)


def skeleton(checkpoint: Checkpoint, options: LoadOptions) -> Any:
    """The model without its weights."""
    # Not under torch.device("meta"): the model's code is imported in here, and may make tensors that it keeps.
    with zero3.suspended(), init_empty_weights(include_buffers=False), torch.random.fork_rng([]):
        return checkpoint.auto_class.from_config(
            copy.deepcopy(checkpoint.config),
            dtype=options.dtype,
            trust_remote_code=bool(options.trust_remote_code),
        )


def read(checkpoint: Checkpoint, options: LoadOptions, attention: str | None) -> Any:
    """The base model, with every weight from the checkpoint."""
    keywords = {
        "dtype": options.dtype or "auto",
        "device_map": options.device_map,
        "trust_remote_code": bool(options.trust_remote_code),
        **({"attn_implementation": attention} if attention else {}),
        **({"experts_implementation": options.experts_implementation} if options.experts_implementation else {}),
        **({"use_kernels": False} if options.use_liger_kernel else {}),
        **checkpoint.keywords,
        "output_loading_info": True,
    }
    if options.load_in_4bit:
        keywords["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
    placement: Any = nullcontext()
    if options.ds_config and options.zero_stage == 3:
        dtype = options.dtype or zero3.precision(options.ds_config) or checkpoint.config.dtype or torch.float32
        keywords["dtype"], placement = dtype, zero3.partitioning(options.ds_config, dtype)
    with placement:
        model, report = checkpoint.auto_class.from_pretrained(checkpoint.name, **keywords)
    if absent := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        raise ValueError(
            f"{checkpoint.name!r} lacks {len(absent)} of {type(model).__name__}'s weights, or holds them in another "
            f"shape, such as {absent[:4]}. They would be random; pass a whole checkpoint of a causal language model."
        )
    return model
