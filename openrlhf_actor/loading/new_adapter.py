"""Adds a new LoRA adapter."""

import re
import warnings
from typing import Any

from peft import LoraConfig, TaskType, get_peft_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import nn

from ..hf.encoder import encoder_pattern
from ..hf.structure import adapter_layers, is_value_model, model_name
from .options import LoadOptions
from .targets import ALL_LINEAR, Request, Targets, is_linear, resolve
from .value_head import train_with_adapter


def add_new(model: Any, options: LoadOptions) -> Any:
    """Wraps `model` in peft. Raises for a name that matches nothing, and warns of layers that get no adapter."""
    problem = f"target_modules={options.target_modules!r} does not fit {model_name(model)}"
    frozen = encoder_pattern(model) if options.freeze_visual_encoder else None
    try:
        targets = resolve(model, _request(options), frozen)
    except re.error as error:
        raise ValueError(f"{problem}: it is no regular expression ({error}); pass a list of names.") from error
    config, fix = _config(model, options, targets, frozen), _fix(model, targets)
    if is_value_model(model):
        train_with_adapter(config, model.value_head_prefix)
    try:
        adapted = get_peft_model(model, config, revision=(options.model_kwargs or {}).get("revision"))
    except ValueError as error:
        raise ValueError(f"{problem}; {fix}. peft says: {error}") from error

    # peft is content if one name matches. It drops those that it takes for older names of fused experts.
    if unused := sorted(set(targets.unused) & set(adapted.active_peft_config.target_modules or ())):
        raise ValueError(f"{problem}, which has no {unused} to adapt; leave those out.")
    _warn_of_missed(adapted, targets, options)
    add_dropout(adapted, float(options.lora_dropout))
    return adapted


def add_dropout(adapted: Any, probability: float) -> None:
    """Puts dropout on the input of each adapter that has an input of its own."""
    if not probability:
        return
    layers = [layer for layer in adapter_layers(adapted) if isinstance(layer, LoraLayer)]
    for layer in layers:
        if not isinstance(layer, ParamWrapper):
            layer.lora_dropout[adapted.active_adapter] = nn.Dropout(probability)
    if not any(isinstance(layer, ParamWrapper) for layer in layers):
        adapted.active_peft_config.lora_dropout = probability
        return
    warnings.warn(
        f"lora_dropout={probability} applies to {model_name(adapted)}'s linear layers, but not to its fused experts "
        "and routers, whose adapters are added to the weights. peft cannot load that mixture, so the saved adapter "
        "has lora_dropout=0.",
        stacklevel=2,
    )


def _request(options: LoadOptions) -> Request:
    names = options.target_modules
    if isinstance(names, str):
        return ALL_LINEAR if names.lower() == ALL_LINEAR else names
    return None if names is None else ALL_LINEAR if ALL_LINEAR in names else list(names)


def _config(model: Any, options: LoadOptions, targets: Targets, frozen: str | None) -> Any:
    """peft's config, without dropout."""
    request = targets.request
    if isinstance(request, list):
        request = request + targets.modules
    elif request and targets.modules:
        request = "|".join([request, *map(re.escape, targets.modules)])
    excluded = [*filter(None, [frozen]), *map(re.escape, targets.excluded)]
    return LoraConfig(
        task_type=TaskType.CAUSAL_LM,
        r=int(options.lora_rank),
        lora_alpha=options.lora_alpha,
        target_modules=request,
        target_parameters=_shortened(targets.parameters, [name for name, _ in model.named_parameters()]) or None,
        exclude_modules="|".join(excluded) or None,
    )


def _shortened(names: list[str], everything: list[str]) -> list[str]:
    """What follows the layer's number in `names`, as in "mlp.experts.down_proj", if that picks out no others."""
    ends = sorted({re.sub(r".*\.\d+\.", "", name) for name in names})
    suffixes = tuple(f".{end}" for end in ends)
    return ends if {name for name in everything if name.endswith(suffixes)} == set(names) else names


def _fix(model: Any, targets: Targets) -> str:
    names = {name.rpartition(".")[2] for name, module in model.named_modules() if is_linear(module)}
    other = "" if targets.request == ALL_LINEAR else f', or "{ALL_LINEAR}"'
    return f"pass names of its linear layers{other}. They are {sorted(names)}"


def _warn_of_missed(adapted: Any, targets: Targets, options: LoadOptions) -> None:
    tuner = adapted.base_model
    done = {*tuner.targeted_parameter_names, *(f"{name}.weight" for name in tuner.targeted_module_names)}
    done |= {name[: match.end()] for name in done if (match := re.search(r"\.experts(?=\.)", name))}
    if missed := sorted({re.sub(r".*\.\d+\.", "", name) for name in targets.expected if name not in done}):
        warnings.warn(
            f"target_modules={options.target_modules!r} puts no adapter on {model_name(adapted)}'s {missed}. Fused "
            "experts get one if they are unquantized (experts, rows, columns) weights and are listed by these names; "
            "linear layers that are named like them need peft 0.22.",
            stacklevel=2,
        )
