"""Tells how a model's weights are sharded, and gathers those of ZeRO-3."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, ShardingStrategy

from .errors import world


@dataclass(frozen=True)
class Sharding:
    """Who else a call of a model involves. The defaults describe a model whose weights are whole."""

    group: Any = None  # the ranks that hold the other shards
    device: torch.device | None = None  # where this rank computes; its shards may rest elsewhere
    fsdp_units: list[Any] = field(default_factory=list)

    @staticmethod
    def of(model: nn.Module) -> "Sharding":
        if world() is None:
            return Sharding()
        first: Any = next(model.parameters(), None)
        if hasattr(first, "ds_id"):
            return Sharding(first.ds_process_group, first.device)
        units: list[Any] = [m for m in model.modules() if isinstance(m, FSDPModule | FullyShardedDataParallel)]
        for unit in units:
            if isinstance(unit, FullyShardedDataParallel):
                whole = unit.sharding_strategy is ShardingStrategy.NO_SHARD
                return Sharding(None if whole else unit.process_group, unit.compute_device, units)
            state = unit._get_fsdp_state()  # newer PyTorch holds a list of parameter groups
            for group in filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]):
                return Sharding(getattr(group.mesh_info, "shard_process_group", None), group.device, units)
        return Sharding()

    def release(self) -> None:
        """Drops the whole weights that FSDP keeps from a forward for its backward.

        With no backward, FSDP would use them in the next forward, even after an optimizer step.
        """
        for unit in self.fsdp_units:
            if isinstance(unit, FSDPModule):
                unit.reshard()
            elif hasattr(unit._flat_param, "_full_param_padded") and not unit._handle.needs_unshard():
                if unit._handle._skipped_use_sharded_views:  # under SHARD_GRAD_OP the parameters still view them
                    unit._handle._use_sharded_views()
                unit._handle._free_unsharded_flat_param()


def without_fsdp(module: nn.Module) -> nn.Module:
    """The module inside an FSDP 1 wrapper, or the module itself."""
    return getattr(module, "_fsdp_wrapped_module", module)


def is_partitioned(model: nn.Module) -> bool:
    """Whether ZeRO-3 has partitioned any of the model's parameters."""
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


def check_engine(model: nn.Module) -> None:
    """Raises for an engine that would leave some gradients unreduced, or that splits a call over threads."""
    if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
        raise ValueError(
            f"nn.DataParallel over the devices {model.device_ids} cannot split a laid-out batch. transformers' Trainer "
            "adds it when one process sees several GPUs; start with torchrun, or set CUDA_VISIBLE_DEVICES to one."
        )
    if callable(is_active := getattr(type(model), "is_deepcompile_active", None)) and is_active(model):
        raise ValueError(
            "DeepCompile reduces gradients only inside compiled graphs, and the Actor's head runs outside them; "
            'set "deepcompile": false under "compile" in the DeepSpeed config.'
        )
