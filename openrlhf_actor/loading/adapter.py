"""Adds a LoRA adapter, new or saved."""

import copy
from typing import Any

from peft import LoraConfig, get_peft_model, load_peft_weights, set_peft_model_state_dict
from peft.tuners.lora import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper

from ..distributed.sharding import gathered
from ..hf.clone import meta_copy
from ..hf.structure import is_value_model, output_layer
from .checkpoint import SavedAdapter
from .new_adapter import add_new
from .options import LoadOptions
from .value_head import train_with_adapter


def add_saved(model: Any, adapter: SavedAdapter) -> Any:
    """The saved adapter's layers, trainable. `fill` gives them their weights."""
    config = copy.deepcopy(adapter.config)
    config.inference_mode, config.base_model_name_or_path = False, None
    if all(parameter.is_meta for parameter in model.parameters()):  # PiSSA and its like would read the weights
        config.init_lora_weights = True
    if is_value_model(model):
        train_with_adapter(config, model.value_head_prefix, adapter)
    return get_peft_model(model, config)


def check_same(model: Any, adapter: SavedAdapter, options: LoadOptions) -> None:
    """A script may resume with the options it started with, but not with others."""
    saved = adapter.config
    if not isinstance(saved, LoraConfig):
        raise ValueError(f"The adapter {adapter.name!r} is not a LoRA adapter; pass lora_rank=0 to take it as it is.")
    pairs = {"lora_rank": saved.r, "lora_alpha": saved.lora_alpha, "lora_dropout": saved.lora_dropout}
    if saved.target_parameters:  # peft saves no dropout beside them
        del pairs["lora_dropout"]
    others = [f"{name}={value}" for name, value in pairs.items() if getattr(options, name) != value]
    if options.target_modules is not None:
        asked, held = add_new(meta_copy(model), options), add_saved(meta_copy(model), adapter)
        # An adapter may have been made by a peft whose "all-linear" leaves the fused experts out.
        ignored = (ParamWrapper,) if "all-linear" in options.target_modules else ()
        if _adapted(asked, ignored) != _adapted(held, ignored):
            others.append(f"target_modules={saved.target_modules}")
    if others:
        raise ValueError(
            f"The adapter {adapter.name!r} has {', '.join(others)}, and the options say otherwise; "
            "pass those values, or lora_rank=0 to take the adapter as it is."
        )


def fill(model: Any, adapter: SavedAdapter) -> None:
    weights = load_peft_weights(adapter.name, device="cpu", **adapter.keywords)
    head: Any = output_layer(model)
    if is_value_model(model) and model.value_head_prefix != "lm_head":  # which a policy's adapter may reach
        weights = {key: value for key, value in weights.items() if not key.startswith("base_model.model.lm_head.")}
    if is_value_model(model) and isinstance(head, ModulesToSaveWrapper):  # peft wants it, and the file may not have it
        weights.setdefault(f"base_model.model.{model.value_head_prefix}.weight", head.weight.detach().clone())
    # An adapter may carry embeddings or biases of the base model, which ZeRO-3 has partitioned by now.
    carried = [parameter for name, parameter in model.named_parameters(remove_duplicate=False) if name in weights]
    with gathered(carried, write=True):
        try:
            report = set_peft_model_state_dict(model, weights)
        except RuntimeError as error:
            raise ValueError(
                f"The adapter {adapter.name!r} does not fit its base model. Build the model that it was trained on, "
                f"add the adapter with peft.PeftModel.from_pretrained, and pass that. peft says: {error}"
            ) from error
    prefix = ".lora_" if isinstance(adapter.config, LoraConfig) else f".{model.base_model.prefix}"
    absent = set(report.missing_keys)
    # A parameter that layers share, as VB-LoRA's bank, is filled through any one of its names.
    filled = {id(value) for name, value in model.named_parameters(remove_duplicate=False) if name not in absent}
    unfilled = {name for name, value in model.named_parameters() if value.requires_grad and id(value) not in filled}
    missing = [key for key in report.missing_keys if prefix in key and key in unfilled]
    # peft renames keys as if they were an older checkpoint's, which breaks some that are right already (Laguna's).
    misnamed = {key: weights[saved] for key in missing if (saved := key.replace(".default", "")) in weights}
    if misnamed and len(misnamed) == len(missing) == len(report.unexpected_keys):
        model.load_state_dict(misnamed, strict=False)
    elif missing or report.unexpected_keys:
        raise ValueError(
            f"The adapter {adapter.name!r} does not match its own configuration: it lacks {missing[:4]}, and has "
            f"{report.unexpected_keys[:4]} to spare. Pass a whole adapter, saved for this base model."
        )


def _adapted(model: Any, ignored: tuple[type, ...]) -> set[str]:
    layers = ((name, module) for name, module in model.named_modules() if isinstance(module, BaseTunerLayer))
    return {name for name, layer in layers if not isinstance(layer, ignored)}
