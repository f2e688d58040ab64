"""Reads a checkpoint: first its description, and then, if the options allow, its weights."""

import copy
import os
import re
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from peft import PeftConfig, load_peft_weights
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
    PreTrainedConfig,
)
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file, find_adapter_config_file

from ..distributed import zero3
from ..hf import origin
from ..hf.clone import without_weights
from ..hf.stored import BASE_CONFIG, BASE_FOLDER, HUB_KEYWORDS, StoredWeights, weight_files
from ..hf.structure import has_vision
from .options import HeadOptions, LoadOptions
from .partitioned import whole_shapes

# With these, from_pretrained reads other weights than the model's name and revision alone would give.
_OTHER_WEIGHTS = {"subfolder", "variant", "gguf_file", "key_mapping", "use_safetensors"}


@dataclass(frozen=True)
class SavedAdapter:
    name: str
    keywords: dict[str, Any]  # that find its files
    config: Any

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        """The shape of each saved tensor, by its name within the base model."""
        weights = load_peft_weights(self.name, device="cpu", **self.keywords)  # mapped, not read
        return {key.removeprefix("base_model.model."): tensor.shape for key, tensor in weights.items()}


@dataclass(frozen=True)
class Checkpoint:
    name: str  # of the base model
    keywords: dict[str, Any]  # for from_pretrained
    config: Any
    adapter: SavedAdapter | None
    value_class: Any = None  # builds the model, if that is a value model

    def replaced_weights(self, head: HeadOptions | None) -> set[str]:
        """Names the weights that the base model may lack: a value head that is drawn anew, or is in the adapter."""
        if head is None:
            return set()
        prefix, carried = self.config.value_head_prefix, self.adapter.shapes if self.adapter else {}
        weight = f"{prefix}.weight"
        return {weight} if head.init or weight in carried or f"{prefix}.base_layer.weight" in carried else set()

    @property
    def auto_class(self) -> Any:
        if self.value_class is not None:
            return self.value_class
        remote = "AutoModelForImageTextToText" in getattr(self.config, "auto_map", {})
        sees = has_vision(self.config) and (remote or type(self.config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
        return AutoModelForImageTextToText if sees and not self._adapts_text_class else AutoModelForCausalLM

    @property
    def _adapts_text_class(self) -> bool:
        """Whether the adapter was made on the language model that transformers can load alone from this checkpoint."""
        if self.adapter is None or type(self.config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            return False
        alone = MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)].config_class is type(self.config.get_text_config())
        return alone and any(re.match(r"model\.(layers|embed_tokens|norm)\.", key) for key in self.adapter.shapes)


def describe(name: str, options: LoadOptions) -> Checkpoint:
    """Reads configuration files only."""
    keywords = dict(options.model_kwargs or {})
    if os.path.isdir(name) and keywords.get("subfolder"):
        name = os.path.join(name, keywords.pop("subfolder"))
    adapter = _saved_adapter(name, {key: keywords[key] for key in HUB_KEYWORDS if key in keywords})
    if adapter is not None:  # revision and subfolder were the adapter's
        name = adapter.config.base_model_name_or_path
        keywords = {key: value for key, value in keywords.items() if key not in ("revision", "subfolder")}
        keywords |= {"revision": adapter.config.revision} if adapter.config.revision else {}
        if os.path.basename(name) == BASE_FOLDER and (path := beside(adapter, f"{BASE_FOLDER}/config.json")):
            name = os.path.dirname(path) if os.path.isdir(adapter.name) else _download_base(adapter)
    if os.path.isdir(name):  # an adapter records this path, and may be loaded from another directory
        name = os.path.abspath(name)
    elif os.path.isabs(name) or name.startswith("."):
        role = f"The base model of the adapter {adapter.name!r} is " if adapter else "pretrain_or_model is "
        raise FileNotFoundError(f"{role}{name!r}, which is not a folder; correct the path.")
    config = keywords.get("config", name)
    if isinstance(config, str | os.PathLike):
        overrides = {key: value for key, value in keywords.items() if key not in ("config", "quantization_config")}
        config = AutoConfig.from_pretrained(config, trust_remote_code=bool(options.trust_remote_code), **overrides)
        if "config" in keywords:
            keywords = with_config(keywords, config)
        elif adapter is not None and (path := beside(adapter, BASE_CONFIG)):
            config = _edited_config(path, config, overrides)
            keywords = with_config(keywords, config)
    return Checkpoint(name, keywords, config, adapter)


def _edited_config(path: str, stored: Any, overrides: dict[str, Any]) -> Any:
    """Reads the config that an adapter was trained with, in the class of the `stored` one or of its text part."""
    settings, _ = PreTrainedConfig.get_config_dict(path)
    kind = type(stored if settings.get("model_type") == stored.model_type else stored.get_text_config())
    config = kind.from_dict(settings, **overrides)
    config.name_or_path = stored.name_or_path  # where the checkpoint's own code is
    return config


def with_config(keywords: dict[str, Any], config: Any) -> dict[str, Any]:
    """Returns `keywords` with `config` in place of the overrides that it holds, which the model would be handed."""
    own = "dtype", "quantization_config"
    return {key: value for key, value in keywords.items() if key in own or not hasattr(config, key)} | {
        "config": config
    }


def beside(adapter: SavedAdapter, file: str) -> str | None:
    """Returns the path of a file in the adapter's folder, if it has one of that name."""
    return cached_file(
        adapter.name,
        file,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **adapter.keywords,
    )


def _download_base(adapter: SavedAdapter) -> str:
    """Returns the local folder of the base model that was uploaded with an adapter."""
    subfolder = os.path.join(adapter.keywords.get("subfolder") or "", BASE_FOLDER)
    beside(adapter, f"{BASE_FOLDER}/generation_config.json")
    if not (files := weight_files(adapter.name, {**adapter.keywords, "subfolder": subfolder})):
        raise FileNotFoundError(f"The adapter {adapter.name!r} lacks the weights in {subfolder}; upload it whole.")
    return os.path.dirname(files[0])


def _saved_adapter(name: str, keywords: dict[str, Any]) -> SavedAdapter | None:
    if not os.path.isdir(name) and (os.path.isabs(name) or name.startswith(".")):
        return None
    if (path := find_adapter_config_file(name, **keywords)) is None:
        return None
    folder = os.path.dirname(path)
    if os.path.isdir(name) and {SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME} & set(os.listdir(folder)):
        raise ValueError(f"{name!r} holds both a whole model and an adapter; move one of them to its own folder.")
    config = PeftConfig.from_pretrained(folder)
    if config.is_prompt_learning or not config.base_model_name_or_path:
        raise ValueError(
            f"{name!r} is a learned prompt, or does not name its base model; "
            "load it with peft.PeftModel.from_pretrained and pass the built model."
        )
    return SavedAdapter(name, keywords, config)


def skeleton(checkpoint: Checkpoint, options: LoadOptions) -> Any:
    """The model without its weights."""
    with without_weights():
        model = checkpoint.auto_class.from_config(
            copy.deepcopy(checkpoint.config),
            dtype=options.dtype,
            trust_remote_code=bool(options.trust_remote_code),
        )
        _fit_vocabulary(model, checkpoint.adapter)
    return model


def read(checkpoint: Checkpoint, options: LoadOptions, attention: str | None, empty: Any) -> Any:
    """The base model, with every weight from the checkpoint. `empty` is its `skeleton`."""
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
    with ExitStack() as stack:
        if options.ds_config and options.zero_stage == 3:
            dtype = options.dtype or zero3.precision(options.ds_config) or checkpoint.config.dtype or torch.float32
            keywords["dtype"] = dtype
            stack.enter_context(zero3.partitioning(options.ds_config, dtype))
        if partitioned := zero3.is_registered():  # just now, or by the caller's trainer
            stack.enter_context(whole_shapes(empty))
        # transformers leaves a head of its own untied, but cannot see one under ZeRO-3, and ties it when it resizes.
        if (partitioned or checkpoint.adapter) and _has_own_head(checkpoint, empty):
            config = copy.deepcopy(checkpoint.config)
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
            keywords = with_config(keywords, config)
        model, report = checkpoint.auto_class.from_pretrained(checkpoint.name, **keywords)
        resized = _fit_vocabulary(model, checkpoint.adapter)
    missing = set(report["missing_keys"]) - checkpoint.replaced_weights(options.value_head)
    if absent := sorted({*missing, *(key for key, *_ in report["mismatched_keys"])}):
        raise ValueError(
            f"{checkpoint.name!r} lacks {len(absent)} of {type(model).__name__}'s weights, or holds them in another "
            f"shape, such as {absent[:4]}. They would be random; pass a whole checkpoint of a causal language model."
        )
    origin.origin(model).cache_dir = keywords.get("cache_dir")
    if (checkpoint.adapter or options.lora_rank) and not _OTHER_WEIGHTS & keywords.keys():
        files = weight_files(checkpoint.name, {**keywords, "local_files_only": True, "force_download": False})
        origin.record(model, files, skip={id(parameter) for layer in resized for parameter in layer.parameters()})
    return model


def _has_own_head(checkpoint: Checkpoint, empty: Any) -> bool:
    """Whether the config ties the head to the embedding, while the files hold two different weights."""
    if not empty.all_tied_weights_keys:
        return False
    stored = StoredWeights(weight_files(checkpoint.name, checkpoint.keywords), empty)
    return stored.ties() != empty.all_tied_weights_keys


def _fit_vocabulary(model: Any, adapter: SavedAdapter | None) -> list[Any]:
    """Resizes the embedding and the head to those that the adapter carries, if any. Returns the resized layers."""
    if adapter is None:
        return []
    table = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is table)
    wrappers = "", ".base_layer", ".original_module", ".token_adapter.base_layer"
    shape = next(filter(None, (adapter.shapes.get(f"{name}{wrapper}.weight") for wrapper in wrappers)), None)
    if shape is None or shape[0] == getattr(table.weight, "ds_shape", table.weight.shape)[0]:
        return []
    with torch.random.fork_rng([]):  # the new rows are overwritten
        model.resize_token_embeddings(shape[0], mean_resizing=False)
    return [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]
