"""Copies of a model's structure, which can be changed or filled without touching the model."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedConfig, PreTrainedModel

from ..distributed import zero3
from .unwrap import peeled


def structural_copy(module: nn.Module, convert: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Any:
    """New modules, without the trainer's wrappers, that hold `convert` of each parameter. Not meant to be run."""
    module = peeled(module)
    kind = type(module).__bases__[-1] if isinstance(module, FSDPModule) else type(module)
    new: Any = object.__new__(kind)
    for name, value in vars(module).items():
        vars(new)[name] = copy.copy(value) if type(value) in (list, set, dict, OrderedDict) else value
    vars(new)["_parameters"] = {name: p if p is None else convert(p) for name, p in module._parameters.items()}
    vars(new)["_modules"] = {
        name: m if m is None else structural_copy(m, convert) for name, m in module._modules.items()
    }
    return new


def meta_copy(model: nn.Module) -> Any:
    """A structural copy with its own configs, whose parameters have no storage."""
    made: dict[int, nn.Parameter] = {}  # tied parameters stay tied

    def empty(parameter: Tensor) -> Tensor:
        if id(parameter) not in made:
            dtype = parameter.dtype if parameter.is_floating_point() else torch.float32
            shape = getattr(parameter, "ds_shape", parameter.shape)
            new = made[id(parameter)] = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"))
            # peft reads a quantized weight's settings. For FSDP, 4-bit codes are stored as floats.
            if not parameter.is_floating_point() or hasattr(parameter, "quant_state"):
                vars(new).update(vars(parameter))
        return made[id(parameter)]

    new = structural_copy(model, empty)
    own_configs(new)
    return new


@contextmanager
def without_weights() -> Iterator[None]:
    """Modules that are built in this block get parameters without storage, and leave the random state alone."""
    # Not under torch.device("meta"): a model's code may be imported in here, and may make tensors that it keeps.
    with zero3.suspended(), init_empty_weights(include_buffers=False), torch.random.fork_rng([]):
        yield


def rebuilt(base: Any, config: Any, dtype: torch.dtype = torch.float32) -> Any:
    """Returns the model without weights that loading would build from `config`, of the same kind as `base`."""
    kinds = [kind for kind in type(base).__mro__ if issubclass(kind, PreTrainedModel)]
    loadable = (kind for kind in kinds if kind.__module__.startswith(("transformers.models", "transformers_modules")))
    own = kinds[1] if isinstance(base, FSDPModule) else kinds[0]
    kind: Any = next((kind for kind in loadable if not kind.__name__.endswith("PreTrainedModel")), own)
    with without_weights():
        model = kind._from_config(
            copy.deepcopy(config), dtype=dtype, attn_implementation="eager", experts_implementation="eager"
        )
    model.tie_weights()
    return model


def own_configs(model: nn.Module) -> None:
    """Gives the model copies of its configs, which other models may have been built from too."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            vars(module)["config"] = copy.deepcopy(config, copies)
