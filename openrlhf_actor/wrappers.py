"""Looks through what trainers wrap a model in: DeepSpeed, FSDP, DDP, torch.compile and peft."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedConfig, PreTrainedModel


def _first(model: nn.Module, kinds: Any) -> Any:
    for module in model.modules():
        if isinstance(module, kinds):
            return module
    raise TypeError(f"The model is a {type(model).__name__} that holds no transformers model; pass a causal model.")


def unwrapped(model: nn.Module) -> Any:
    """The peft or transformers model inside the trainer's wrappers."""
    return _first(model, (PeftModel, PreTrainedModel))


def base_model(model: nn.Module) -> Any:
    """The transformers model, under peft too."""
    return _first(model, PreTrainedModel)


def outermost(model: nn.Module) -> nn.Module:
    """As `unwrapped`, but stops at a user's own wrapper, which may change what the model returns."""
    foreign = (m for m in model.modules() if type(m).forward.__module__.partition(".")[0] not in ("torch", "deepspeed"))
    return next(foreign, model)


def callable_alone(model: nn.Module) -> nn.Module:
    """What to call outside a training step, where DDP would communicate and torch.compile recompile."""
    return model if needs_wrapper(model) else outermost(model)


def is_adapter_layer(module: nn.Module) -> bool:
    return isinstance(module, (BaseTunerLayer, AuxiliaryTrainingWrapper))


def adapter_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if is_adapter_layer(module)]


def has_activated_lora(base: nn.Module) -> bool:
    """Such an adapter switches on where it finds its invocation tokens in the input."""
    return any(
        getattr(adapter, "alora_invocation_tokens", None) for adapter in getattr(base, "peft_config", {}).values()
    )


def without_fsdp(module: nn.Module) -> nn.Module:
    return getattr(module, "_fsdp_wrapped_module", module)


def peeled(module: nn.Module) -> nn.Module:
    """A layer without the wrappers that FSDP 1, activation checkpointing and torch.compile put around it."""
    for name in "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod":
        if (inner := module._modules.get(name)) is not None:
            return peeled(inner)
    return module


def is_partitioned(model: nn.Module) -> bool:
    """By ZeRO-3."""
    return any(hasattr(parameter, "ds_id") for parameter in model.parameters())


def gathered(parameters: Iterable[Tensor], write: bool = False) -> AbstractContextManager[None]:
    """Makes partitioned parameters whole. With `write`, rank 0's changes to them are kept."""
    partitioned = [parameter for parameter in parameters if hasattr(parameter, "ds_id")]
    if not partitioned:
        return nullcontext()
    from deepspeed import zero

    return zero.GatheredParameters(partitioned, modifier_rank=0 if write else None)


def _under_fsdp1(model: nn.Module) -> bool:
    return any(without_fsdp(module) is not module for module in model.modules())


def under_fsdp(model: nn.Module) -> bool:
    return _under_fsdp1(model) or any(isinstance(module, FSDPModule) for module in model.modules())


def needs_wrapper(model: nn.Module) -> bool:
    """Whether weights are whole only during a call of `model` itself."""
    return is_partitioned(model) or _under_fsdp1(model)


def is_tensor_parallel(module: nn.Module) -> bool:
    """Whether DeepSpeed's AutoTP has left each rank a slice of some layer."""
    return any(type(inner).__module__.startswith("deepspeed.module_inject") for inner in module.modules())


def text_config(base: Any) -> Any:
    return base.config.get_text_config(decoder=True)


def configs(model: nn.Module) -> list[Any]:
    """Every distinct config that a module of the model reads."""
    held = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in held if isinstance(config, PreTrainedConfig)}.values())


def own_configs(model: nn.Module) -> None:
    """Gives the model copies of its configs, which other models may have been built from too."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            vars(module)["config"] = copy.deepcopy(config, copies)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which each module gets its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        for module, _ in modes:
            module.training = False
        yield
    finally:
        for module, training in modes:
            module.training = training


def model_name(model: nn.Module) -> str:
    base = base_model(model)
    return f"{type(base).__name__} ({base.config.model_type})"
