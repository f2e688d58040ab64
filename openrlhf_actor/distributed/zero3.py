"""DeepSpeed ZeRO-3: partitions weights as they load, and reads them back."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import deepspeed as integration

from .sharding import gathered

_PRECISIONS = {"bf16": torch.bfloat16, "bfloat16": torch.bfloat16, "fp16": torch.float16}
_BATCH_SIZES = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


def precision(ds_config: Mapping[str, Any] | None) -> torch.dtype | None:
    """The 16-bit type that the configuration turns on, if any."""
    sections = _without_auto(ds_config or {})
    return next((dtype for key, dtype in _PRECISIONS.items() if sections.get(key, {}).get("enabled")), None)


@contextmanager
def partitioning(ds_config: Mapping[str, Any], dtype: torch.dtype) -> Iterator[None]:
    """While this is open, and no longer, transformers partitions the models that it builds."""
    config = _without_auto(ds_config)
    # DeepSpeed checks batch sizes even here, where they mean nothing, and takes the dtype from these sections.
    config = {key: value for key, value in config.items() if key not in (*_BATCH_SIZES, *_PRECISIONS)}
    config["train_micro_batch_size_per_gpu"] = 1
    config["bf16"], config["fp16"] = {"enabled": dtype == torch.bfloat16}, {"enabled": dtype == torch.float16}
    with suspended():
        held = integration.HfDeepSpeedConfig(config)  # transformers keeps only a weak reference
        yield
        del held


def is_registered() -> bool:
    """Whether transformers partitions what it loads now, as `TrainingArguments` and accelerate have it do."""
    return integration.is_deepspeed_zero3_enabled()


@contextmanager
def suspended() -> Iterator[None]:
    """Sets aside a configuration that the caller registered with transformers."""
    earlier = integration._hf_deepspeed_config_weak_ref
    integration.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        integration._hf_deepspeed_config_weak_ref = earlier


def whole(parameter: Any) -> Tensor:
    """Returns a parameter's whole value, and leaves it as DeepSpeed's prefetcher expects to find it. Collective.

    The result may share memory with the parameter.
    """
    if not hasattr(parameter, "ds_id") or parameter.ds_status.name == "AVAILABLE":
        return parameter.detach()
    if parameter.ds_status.name == "INFLIGHT":
        # A forward without a backward leaves prefetches open, which only the engine can finish. A stand-in is
        # gathered from the same partitions instead.
        stand_in: Any = nn.Parameter(parameter.new_empty(0), requires_grad=False)
        vars(stand_in).update(vars(parameter), ds_status=type(parameter.ds_status).NOT_AVAILABLE)
        parameter.all_gather(param_list=[stand_in])
        return stand_in.detach()
    with gathered([parameter]):
        return parameter.detach().clone()


def _without_auto(section: Mapping[str, Any]) -> dict[str, Any]:
    """A trainer fills "auto" in later; until then DeepSpeed's defaults serve."""
    return {
        key: _without_auto(value) if isinstance(value, Mapping) else value
        for key, value in section.items()
        if value != "auto"
    }
