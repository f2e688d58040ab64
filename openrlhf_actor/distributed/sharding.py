"""Tells how a model's weights are sharded, and gathers those of ZeRO-3."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule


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
