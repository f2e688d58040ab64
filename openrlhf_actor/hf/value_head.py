"""A transformers model with one value for each token, under the parameter names of OpenRLHF's value models."""

import os
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import ModelOutput

# What a value model keeps in its config, beside its backbone's settings.
HEAD_SETTINGS = ("value_head_prefix", "mean", "std")
# An adapter's folder has them in this file. With a config.json there, transformers would not look for the base model.
HEAD_FILE = "adapter_value_head.json"


class ValueHead(nn.Linear):
    """A linear layer that computes in fp32, whatever its weight's type and under autocast too."""

    def forward(self, hidden: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        with torch.autocast(hidden.device.type, enabled=False):
            return nn.functional.linear(hidden.float(), self.weight.float(), bias)


@dataclass
class ValueOutput(ModelOutput):
    logits: Tensor | None = None  # (B, S, 1): the values, under the name that the head's result has in any model
    aux_loss: Tensor | None = None
    router_logits: tuple[Tensor, ...] | None = None


class WithValueHead(nn.Module):
    """A language model's backbone and a `ValueHead`. `value_class` makes a transformers model of it."""

    language_class: Any  # the language model, which has a `backbone_class` as its attribute `base_model_prefix`
    backbone_class: Any
    base_model_prefix: str
    config: Any

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        model: Any = self
        setattr(self, self.base_model_prefix, self.backbone_class(config))
        self.value_head_prefix: str = config.value_head_prefix
        if hasattr(self, self.value_head_prefix):
            raise ValueError(
                f"value_head_prefix={self.value_head_prefix!r} is the name of another part of {type(self).__name__}; "
                'pass another, such as "score".'
            )
        text = config.get_text_config()
        width = getattr(text, "word_embed_proj_dim", text.hidden_size)  # OPT projects its last hidden state
        setattr(self, self.value_head_prefix, ValueHead(width, 1, bias=False))
        model.post_init()

    @classmethod
    def from_config(cls: Any, config: Any, dtype: torch.dtype | None, trust_remote_code: bool) -> Any:
        """Builds the model as transformers' auto classes do. Any remote code was imported with the backbone."""
        return cls._from_config(config, dtype=dtype)

    def forward(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **keywords: Any
    ) -> ValueOutput:
        if keywords.pop("labels", None) is not None:  # peft passes None
            raise ValueError("labels were given, but a value model has no loss of its own; compute it from the values.")
        backbone = getattr(self, self.base_model_prefix)
        output = backbone(input_ids=input_ids, attention_mask=attention_mask, **keywords | {"return_dict": True})
        values = getattr(self, self.value_head_prefix)(output["last_hidden_state"])
        routed, aux_loss = output.get("router_logits"), None
        top_k = getattr(self.config.get_text_config(), "num_experts_per_tok", None)
        balancing = getattr(sys.modules[self.backbone_class.__module__], "load_balancing_loss_func", None)
        if routed and top_k and balancing:  # as the family's language model computes it
            aux_loss = balancing(routed, routed[0].shape[-1], top_k, attention_mask)
        return ValueOutput(logits=values, aux_loss=aux_loss, router_logits=routed)

    def get_input_embeddings(self) -> nn.Module:
        return getattr(self, self.base_model_prefix).get_input_embeddings()

    def get_output_embeddings(self) -> None:
        """None, as for transformers' classifiers: the head must not be resized with the vocabulary."""

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **keywords: Any) -> None:
        """Saves as transformers does, with the language model's code if that came with its checkpoint."""
        PreTrainedModel.save_pretrained(self, save_directory, *args, **keywords)
        if self.language_class.is_remote_code():
            custom_object_save(self.language_class, save_directory)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The class cannot be imported, so it is made again.
        return _blank, (self.language_class, self.backbone_class, self.base_model_prefix), self.__getstate__()


@cache
def value_class(language: Any, backbone: Any, prefix: str) -> Any:
    """Returns the class of the value model that holds the `backbone` of a `language` model as its `prefix`."""
    family = next(kind for kind in backbone.__mro__ if kind.__name__.endswith("PreTrainedModel"))
    members = {
        "language_class": language,
        "backbone_class": backbone,
        "base_model_prefix": prefix,
        "config_class": language.config_class,
        "supports_gradient_checkpointing": backbone.supports_gradient_checkpointing,
        # transformers reads the source of this module to tell whether attention and experts can be switched.
        "__module__": backbone.__module__,
    }
    name = f"{backbone.__name__.removesuffix('Model')}ForSequenceRegression"
    # transformers finds some checkpoints' renamings, such as Qwen2-VL's, by the name of the language model's class.
    if not language.is_custom_code() and (steps := get_checkpoint_conversion_mapping(language.__name__)):
        register_checkpoint_conversion_mapping(name, steps, overwrite=True)
    return type(name, (WithValueHead, family), members)


def head_settings(base: Any) -> dict[str, Any]:
    """Returns the entries of a value model's config that describe its head, and none for a language model."""
    names = HEAD_SETTINGS if isinstance(base, WithValueHead) else ()
    return {name: getattr(base.config, name) for name in names if hasattr(base.config, name)}


def _blank(language: Any, backbone: Any, prefix: str) -> Any:
    return object.__new__(value_class(language, backbone, prefix))
