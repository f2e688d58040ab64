"""Reads whole tensors out of a model that may be sharded or offloaded. Collective when it is sharded."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

from accelerate.utils import align_module_device
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from ..distributed.sharding import gathered, is_tensor_parallel
from ..hf.unwrap import peeled


class Whole(NamedTuple):
    name: str  # as if nothing were wrapped
    tensor: Tensor  # a copy
    source: Tensor  # the parameter or buffer; one object for all the names of a tied weight


_Held = dict[tuple[nn.Module, str], tuple[Tensor, Tensor]]


def whole_tensors(model: nn.Module, root: nn.Module, wanted: Callable[[str], bool] = bool) -> Iterator[Whole]:
    """The state of `root`, a module within `model`, in the order of `state_dict`. Nothing is left open at a yield."""
    if is_tensor_parallel(model):
        raise ValueError("Tensor parallelism leaves each rank a slice of the weights; save through DeepSpeed's engine.")
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # a forward leaves the root's weights whole, but in the compute dtype

    def walk(module: nn.Module, prefix: str | None, held: _Held) -> Iterator[Whole]:
        if isinstance(module, FullyShardedDataParallel):
            held = _summon(module)
        if module is root:
            prefix = ""
        is_wrapper = peeled(module) is not module
        if prefix is not None and not is_wrapper:
            for name in [key for owner, key in held if owner is module] or _state(module):
                if wanted(prefix + name):
                    yield Whole(prefix + name, *(held.get((module, name)) or _read(module, name)))
        for name, child in module._modules.items():
            if child is not None:
                yield from walk(child, prefix if prefix is None or is_wrapper else f"{prefix}{name}.", held)

    return walk(model, None, {})


def _state(module: nn.Module) -> dict[str, Tensor]:
    tensors = [*module._parameters.items(), *module._buffers.items()]
    skipped = {*module._non_persistent_buffers_set, "_flat_param"}
    return {name: tensor for name, tensor in tensors if tensor is not None and name not in skipped}


def _read(module: nn.Module, name: str) -> tuple[Tensor, Tensor]:
    source: Any = _state(module)[name]
    if isinstance(source, DTensor):
        shard: Any = source.detach().to(source.device_mesh.device_type)  # it may be offloaded
        return shard.full_tensor().clone(), source
    if getattr(source, "quant_state", None) is not None:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(source.data, source.quant_state), source
    with gathered([source]), align_module_device(module, "cpu") if source.is_meta else nullcontext():
        return _state(module)[name].detach().clone(), source


def _summon(unit: FullyShardedDataParallel) -> _Held:
    """FSDP 1 keeps the parameters of a unit in one flat tensor, so they are read together."""

    def members(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if not isinstance(child, FullyShardedDataParallel):
                yield child
                yield from members(child)

    with FullyShardedDataParallel.summon_full_params(unit, recurse=False, writeback=False):
        return {(module, name): _read(module, name) for module in members(unit) for name in _state(module)}
