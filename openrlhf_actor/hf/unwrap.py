"""Looks through what trainers wrap a model in: DeepSpeed, FSDP, DDP, torch.compile and peft."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from ..distributed.sharding import needs_wrapper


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


def path_to(model: nn.Module, target: nn.Module) -> list[nn.Module]:
    """The modules from `model` down to `target`, both included; none if it is not there."""
    if model is target:
        return [model]
    return next(([model, *path] for child in model.children() if (path := path_to(child, target))), [])


def wrappers(model: nn.Module) -> list[nn.Module]:
    """The modules whose output is the model's: the trainer's wrappers from the outside in, then `unwrapped`."""
    return path_to(model, unwrapped(model))


def callable_alone(model: nn.Module) -> nn.Module:
    """What to call outside a training step, where DDP would communicate and torch.compile recompile."""
    return model if needs_wrapper(model) else outermost(model)


def peeled(module: nn.Module) -> nn.Module:
    """A layer without the wrappers that FSDP 1, activation checkpointing and torch.compile put around it."""
    for name in "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod":
        if (inner := module._modules.get(name)) is not None:
            return peeled(inner)
    return module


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
