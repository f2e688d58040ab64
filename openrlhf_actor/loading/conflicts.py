"""Options that rule each other out, or that this machine or this model cannot serve."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch
from peft import PeftModel
from torch import nn

from ..distributed import zero3
from ..distributed.sharding import is_partitioned, under_fsdp
from ..hf.structure import is_value_model, model_name
from ..hf.unwrap import base_model, unwrapped
from ..layers import attention, liger
from ..layers.lora import LEAVE_THE_BASE_ALONE
from .checkpoint import Checkpoint
from .options import LoadOptions

# In the name of a model's class, or in an adapter's task.
_SCORES_SEQUENCES = re.compile("Classification|Regression|Reward|Critic|SEQ_CLS|TOKEN_CLS")


class Reasons:
    """Collects what is wrong, so that one message tells all of it."""

    def __init__(self) -> None:
        self.errors: list[Exception] = []

    @contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, ImportError) as error:
            self.errors.append(error)

    def raise_any(self) -> None:
        if len(self.errors) == 1:
            raise self.errors[0]
        if self.errors:
            listed = "".join(f"\n- {error}" for error in self.errors)
            kind = ImportError if all(isinstance(error, ImportError) for error in self.errors) else ValueError
            raise kind(f"The Actor cannot be built, for {len(self.errors)} reasons:{listed}")


def in_general(options: LoadOptions) -> Iterator[Exception]:
    try:
        attention.check_choice(options.attention, options.packing_samples)
    except (ValueError, ImportError) as error:
        yield error
    if options.use_liger_kernel:
        yield from _missing("liger_kernel", "use_liger_kernel=True")
        if not liger.has_device():
            yield ValueError("use_liger_kernel=True needs a CUDA device, and there is none; leave it out.")


def when_loading(options: LoadOptions) -> Iterator[Exception]:
    if options.load_in_4bit:
        yield from _missing("bitsandbytes", "load_in_4bit=True")
        if options.dtype != torch.bfloat16:
            yield ValueError(f"load_in_4bit=True computes in bf16, but {options.dtype_option}; leave one out.")
        if "quantization_config" in (options.model_kwargs or {}):
            yield ValueError("load_in_4bit=True and model_kwargs['quantization_config'] both quantize; leave one out.")
    if options.zero_stage == 3:
        yield from _missing("deepspeed", "ds_config with ZeRO stage 3")
        if options.load_in_4bit:
            yield ValueError("load_in_4bit=True gives weights that ZeRO-3 cannot partition; use stage 2 in ds_config.")
        if options.device_map is not None:
            yield ValueError(f"device_map={options.device_map!r} and ZeRO-3 both place the weights; drop device_map.")
        engine = zero3.precision(options.ds_config)
        if engine is not None and options.dtype not in (None, engine):
            yield ValueError(
                f"ds_config partitions the weights as {engine}, but {options.dtype_option} asks for {options.dtype}; "
                "make the two agree."
            )


def with_checkpoint(checkpoint: Checkpoint, options: LoadOptions) -> Iterator[Exception]:
    if options.value_head is None:
        yield from _not_a_language_model(checkpoint)
    stored = getattr(checkpoint.config, "quantization_config", None)
    quantization = checkpoint.keywords.get("quantization_config") or stored
    quantized = quantization and not getattr(quantization, "dequantize", False)
    # Under a trainer's configuration, transformers partitions all but a quantized model.
    if options.zero_stage != 3 and (quantized or options.load_in_4bit or not zero3.is_registered()):
        return
    if quantized:
        yield ValueError(f"{checkpoint.name!r} is quantized, so ZeRO-3 cannot hold it; use stage 2.")
    if checkpoint.adapter is not None:
        config = checkpoint.adapter.config
        reads_weights = {
            "use_dora": getattr(config, "use_dora", False),
            "trainable_token_indices": getattr(config, "trainable_token_indices", None),
            "init_lora_weights": getattr(config, "init_lora_weights", True) not in LEAVE_THE_BASE_ALONE,
        }
        for name in filter(reads_weights.get, reads_weights):
            yield ValueError(
                f"The adapter {checkpoint.adapter.name!r} has {name}={getattr(config, name)!r}, which reads whole "
                "weights as it loads, and ZeRO-3 has partitioned them; use stage 2."
            )


def _not_a_language_model(checkpoint: Checkpoint) -> Iterator[Exception]:
    # With a tied head no weight is missing, so such a checkpoint would load without complaint.
    if checkpoint.adapter is not None:
        name, kinds = checkpoint.adapter.name, [checkpoint.adapter.config.task_type or ""]
    else:
        name, kinds = checkpoint.name, checkpoint.config.architectures or []
    for kind in filter(_SCORES_SEQUENCES.search, kinds):
        yield ValueError(
            f"{name!r} holds a reward model, critic or classifier ({kind}), not a language model; pass the policy's "
            "checkpoint. To use its layers anyway, load it with AutoModelForCausalLM and pass the built model."
        )


def when_built(model: nn.Module, options: LoadOptions) -> Iterator[Exception]:
    wrapped = unwrapped(model) is not model or under_fsdp(model)
    if options.value_head is None and is_value_model(model):
        yield ValueError(f"pretrain_or_model is a value model, {model_name(model)}; pass it to Critic or RewardModel.")
    elif options.value_head is not None and not is_value_model(model):
        yield ValueError(
            f"pretrain_or_model is a built {model_name(model)}, and a value head is added while weights load; "
            "pass its name or folder, or the model of a Critic or RewardModel."
        )
    elif options.value_head is not None and options.value_head.init and wrapped:
        yield ValueError("init_value_head=True would change a weight that a wrapper holds; wrap the model afterwards.")
    loading_only = {
        "load_in_4bit=True": options.load_in_4bit and not getattr(base_model(model), "is_loaded_in_4bit", False),
        f"device_map={options.device_map!r}": options.device_map is not None,
        f"model_kwargs with {list(options.model_kwargs or {})}": options.model_kwargs,
        "ds_config with ZeRO stage 3": options.zero_stage == 3 and not is_partitioned(model),
        options.dtype_option: options.param_dtype and base_model(model).dtype != options.dtype,
    }
    for option, given in loading_only.items():
        if given:
            yield ValueError(
                f"{option} applies while weights load, and this model is already built; "
                "leave it out, or pass the model's name or folder."
            )
    if options.lora_rank and (isinstance(unwrapped(model), PeftModel) or hasattr(base_model(model), "peft_config")):
        yield ValueError(f"lora_rank={options.lora_rank} adds an adapter to a model that has one; pass lora_rank=0.")
    elif (options.lora_rank or options.freeze_visual_encoder) and wrapped:
        option = f"lora_rank={options.lora_rank}" if options.lora_rank else "freeze_visual_encoder=True"
        yield ValueError(
            f"{option} changes which parameters train, and this model is already wrapped; "
            "build the Actor first, then wrap actor.model."
        )


def _missing(package: str, option: str) -> Iterator[Exception]:
    if find_spec(package) is None:
        yield ImportError(f"{option} needs {package}, which is not installed; pip install {package.replace('_', '-')}.")
