"""Adds a new LoRA adapter."""

from typing import Any

from peft import LoraConfig, TaskType, get_peft_model

from ..hf.encoder import encoder_pattern
from ..hf.structure import model_name
from .options import LoadOptions


def add_new(model: Any, options: LoadOptions) -> Any:
    targets = options.target_modules
    if targets is not None and not isinstance(targets, str):
        targets = "all-linear" if "all-linear" in targets else list(targets)
    config = LoraConfig(
        task_type=TaskType.CAUSAL_LM,
        r=int(options.lora_rank),
        lora_alpha=options.lora_alpha,
        lora_dropout=float(options.lora_dropout),
        target_modules=targets,
        exclude_modules=encoder_pattern(model) if options.freeze_visual_encoder else None,
    )
    problem = f"target_modules={options.target_modules!r} does not fit {model_name(model)}"
    try:
        adapted = get_peft_model(model, config, revision=(options.model_kwargs or {}).get("revision"))
    except ValueError as error:
        raise ValueError(f'{problem}; pass names of its linear layers, or "all-linear". peft says: {error}') from error
    if isinstance(targets, list):  # peft is content if one name matches
        found = [f".{name}" for name in adapted.base_model.targeted_module_names]
        asked = set(targets) & set(adapted.active_peft_config.target_modules)  # less those that name fused experts
        if unused := sorted(name for name in asked if not any(full.endswith(f".{name}") for full in found)):
            raise ValueError(f"{problem}, which has no {unused} to adapt; leave those out.")
    return adapted
