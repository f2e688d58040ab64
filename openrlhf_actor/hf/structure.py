"""Facts about a model that can be read from its modules and config."""

import re
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedConfig

from .unwrap import base_model
from .value_head import WithValueHead

_NOISE = re.compile(r"(?!summary|classifier).*(dropout|pdrop|layerdrop|jitter|drop_prob|drop_path)")
_EXPERTS = re.compile("expert|router|moe")
_POSITION_TABLE = re.compile(r"(.*\.)?(wpe|positions?_embed(ding)?s?|embed_positions|pos_encoding)")


def decoder_layers(model: nn.Module) -> list[Any]:
    """The language model's transformer blocks, in order. A visual encoder's are not among them."""
    return [module for module in decoder_modules(model) if isinstance(module, GradientCheckpointingLayer)]


def decoder_modules(model: nn.Module) -> list[Any]:
    """Every module of the language model, without its head."""
    return list(base_model(model).get_decoder().modules())


def expert_blocks(model: nn.Module) -> list[nn.Module]:
    """The modules that route tokens to experts."""
    return [
        module
        for module in model.modules()
        if "experts" in module._modules or type(module).__name__.lower().endswith(("moe", "moeblock"))
    ]


def output_layer(model: nn.Module) -> nn.Module | None:
    """The layer that gives the logits, or a value model's head."""
    base: Any = base_model(model)
    return getattr(base, base.value_head_prefix) if isinstance(base, WithValueHead) else base.get_output_embeddings()


def is_value_model(model: nn.Module) -> bool:
    return isinstance(base_model(model), WithValueHead)


def has_vision(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None


def has_router(model: nn.Module) -> bool:
    """Whether the model can be asked for router logits."""
    # The config alone does not tell: some describe a dense model, which then fails when asked.
    asked = any(hasattr(config, "output_router_logits") for config in configs(model))
    return asked and any(_EXPERTS.search(name) for name, _ in model.named_modules())


def dropout_settings(model: nn.Module) -> list[tuple[Any, str]]:
    """Attributes that make a training forward random while they are above 0."""
    found: list[tuple[Any, str]] = []
    for owner in *model.modules(), *configs(model):
        if isinstance(owner, nn.modules.dropout._DropoutNd):
            found.append((owner, "p"))
        found += [(owner, name) for name, value in vars(owner).items() if type(value) is float and _NOISE.match(name)]
    return found


def input_vocabulary(model: nn.Module) -> int | None:
    table = base_model(model).get_input_embeddings()
    return next((module.num_embeddings for module in table.modules() if isinstance(module, nn.Embedding)), None)


def position_limit(model: nn.Module) -> int | None:
    """The longest sample of a model that looks its positions up in a table."""
    base = base_model(model)
    config = text_config(base)
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
    for name, table in *base.named_modules(), *base.named_buffers():
        if limit is None or not _POSITION_TABLE.fullmatch(name):
            continue
        if isinstance(table, nn.Embedding) and 0 <= table.num_embeddings - limit <= 2:
            return limit if table.padding_idx is None else min(limit, table.num_embeddings - table.padding_idx - 1)
        if isinstance(table, Tensor) and table.shape[:1] == (limit,):
            return limit
    return None


def is_adapter_layer(module: nn.Module) -> bool:
    return isinstance(module, (BaseTunerLayer, AuxiliaryTrainingWrapper))


def adapter_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if is_adapter_layer(module)]


def has_activated_lora(base: nn.Module) -> bool:
    """Whether an adapter switches on only where it finds its invocation tokens in the input."""
    return any(
        getattr(adapter, "alora_invocation_tokens", None) for adapter in getattr(base, "peft_config", {}).values()
    )


def text_config(base: Any) -> Any:
    return base.config.get_text_config(decoder=True)


def configs(model: nn.Module) -> list[Any]:
    """Every distinct config that a module of the model reads."""
    held = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in held if isinstance(config, PreTrainedConfig)}.values())


def model_name(model: nn.Module) -> str:
    base = base_model(model)
    return f"{type(base).__name__} ({base.config.model_type})"
