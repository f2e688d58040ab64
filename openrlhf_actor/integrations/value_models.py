"""Makes OpenRLHF build this package's critic and reward model, and keep its DeepSpeed engine in their `model`."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch

from .. import value_models
from ..hf.unwrap import base_model
from .drop_in import completed, rebind

KINDS = (value_models.Critic, value_models.RewardModel)


class RewardModel(value_models.RewardModel):
    """`openrlhf_actor.RewardModel`, with the attribute that OpenRLHF's `serve_rm` reads."""

    @property
    def device(self) -> torch.device:
        """Where the inputs go."""
        return base_model(self.model).device


def get_llm_for_sequence_regression(
    model_name_or_path: str | os.PathLike[str], model_type: str, **options: Any
) -> value_models.Critic | RewardModel:
    """Builds a `Critic` or a `RewardModel` from the arguments of OpenRLHF's function of this name."""
    if model_type not in ("critic", "reward"):
        raise ValueError(f'model_type={model_type!r} is unknown; pass "critic" or "reward".')
    size = (options.get("ds_config") or {}).get("tensor_parallel", {}).get("autotp_size", 1)
    if size > 1:
        raise ValueError(
            f"With --ds.tensor_parallel_size {size}, this package's value models are not supported; "
            "pass --ds.tensor_parallel_size 1, or leave out --value-models (value_models=True)."
        )
    kind = value_models.Critic if model_type == "critic" else RewardModel
    return kind(model_name_or_path, **completed(options, kind.__name__))


def patch_builder(module: Any) -> None:
    """Replaces `get_llm_for_sequence_regression` under every name that it was imported by."""
    rebind(module.get_llm_for_sequence_regression, get_llm_for_sequence_regression)


def patch_offload(module: Any) -> None:
    """Lets the two functions that move an engine's states take a value model, which the critic's worker gives them."""
    for theirs in module.offload_deepspeed_states, module.reload_deepspeed_states:
        rebind(theirs, _on_the_engine(theirs, position=0))


def patch_strategy(module: Any) -> None:
    """Lets the strategy save and resume a value model. Its other methods find the engine as they do an Actor's."""
    strategy = module.DeepspeedStrategy
    strategy.save_ckpt = _on_the_engine(strategy.save_ckpt, position=1)
    strategy.load_ckpt = _on_the_engine(strategy.load_ckpt, position=1)
    theirs = strategy.save_model

    @functools.wraps(theirs)
    def save_model(self: Any, model: Any, *args: Any, **options: Any) -> None:
        if isinstance(model, KINDS):
            _settle_config(model)
        theirs(self, model, *args, **options)

    strategy.save_model = save_model


def _on_the_engine(function: Callable[..., Any], position: int) -> Callable[..., Any]:
    """Returns `function`, with a value model as its argument `model`, at `position`, replaced by its engine."""

    def engine(model: Any) -> Any:
        return model.model if isinstance(model, KINDS) else model

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        if "model" in options:
            options["model"] = engine(options["model"])
        return function(*(engine(arg) if index == position else arg for index, arg in enumerate(args)), **options)

    return call


def _settle_config(model: value_models.Critic | value_models.RewardModel) -> None:
    """Puts the current `mean`, `std` and name of the head into the config, which the strategy saves as it stands."""
    config, name = model.config, model.value_head_prefix
    config.mean, config.std = float(config.mean), float(config.std)
    if config.value_head_prefix != name:  # train_rm writes its option there, also where the checkpoint's name won
        warnings.warn(
            f"value_head_prefix={config.value_head_prefix!r} would not load back, so the head's own name, "
            f"{name!r}, is saved.",
            stacklevel=3,
        )
        config.value_head_prefix = name
