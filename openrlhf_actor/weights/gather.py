"""Reads whole tensors out of a model that may be sharded or offloaded. Collective when it is sharded."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from ..distributed.sharding import is_tensor_parallel
from ..hf.origin import whole_value
from ..hf.unwrap import peeled
from ..layers import four_bit


class Whole(NamedTuple):
    name: str  # as if nothing were wrapped
    tensor: Tensor  # a copy
    source: Tensor  # the parameter or buffer; one object for all the names of a tied weight


_Held = dict[tuple[nn.Module, str], tuple[Tensor, Tensor]]


def whole_tensors(model: nn.Module, root: nn.Module, wanted: Callable[[str], bool] = bool) -> Iterator[Whole]:
    """The state of `root`, a module within `model`, in the order of `state_dict`. Nothing is left open at a yield."""
    if is_tensor_parallel(model):
        raise ValueError("Tensor parallelism leaves each rank a slice of the weights; save through DeepSpeed's engine.")

    def walk(module: nn.Module, prefix: str | None, held: _Held, units: list[FSDPModule]) -> Iterator[Whole]:
        if isinstance(module, FSDPModule):
            units = [*units, module]
        if isinstance(module, FullyShardedDataParallel):
            held = _summon(module)
        if module is root:
            prefix = ""
        is_wrapper = peeled(module) is not module
        if prefix is not None and not is_wrapper:
            for name in [key for owner, key in held if owner is module] or _state(module):
                if wanted(prefix + name):
                    for unit in units:  # a forward, even since the last yield, leaves weights in the compute dtype
                        unit.reshard()
                    yield Whole(prefix + name, *(held.get((module, name)) or _read(module, name)))
        for name, child in module._modules.items():
            if child is not None:
                yield from walk(child, prefix if prefix is None or is_wrapper else f"{prefix}{name}.", held, units)

    return walk(model, None, {}, [])


def on_host(tensors: Iterator[Whole]) -> dict[str, Whole]:
    """Collects `tensors` on the CPU. The names of a tied weight all get the item of its first name."""
    first: dict[int, Whole] = {}
    state = {}
    for item in tensors:
        if id(item.source) not in first:
            first[id(item.source)] = item._replace(tensor=item.tensor.cpu().contiguous())
        state[item.name] = first[id(item.source)]
    return state


def compute_device(model: nn.Module) -> torch.device | None:
    """Returns this rank's accelerator, also if the weights rest on the CPU. None if the model uses none."""
    devices: list[Any] = []
    for module in model.modules():
        if isinstance(module, FullyShardedDataParallel):
            devices.append(module.compute_device)
        elif isinstance(module, FSDPModule):
            devices.append(module._get_fsdp_state()._device)
    devices += [parameter.device for parameter in model.parameters()]
    return next((device for device in devices if device.type not in ("cpu", "meta")), None)


def _state(module: nn.Module) -> dict[str, Tensor]:
    tensors = [*module._parameters.items(), *module._buffers.items()]
    skipped = {*module._non_persistent_buffers_set, "_flat_param"}
    return {name: tensor for name, tensor in tensors if tensor is not None and name not in skipped}


def _read(module: nn.Module, name: str) -> tuple[Tensor, Tensor]:
    value, source = _read_stored(module, name)
    if name == "weight" and four_bit.has_lost_state(module, source):
        # A source may be kept until the last tensor is read, so it does not stay on the device.
        return whole_value(four_bit.with_state(module, value)), four_bit.with_state(module, value.cpu())
    return value, source


def _read_stored(module: nn.Module, name: str) -> tuple[Tensor, Tensor]:
    source: Any = _state(module)[name]
    if isinstance(source, DTensor):
        shard: Any = source.detach().to(source.device_mesh.device_type)  # it may be offloaded
        return shard.full_tensor().clone(), source
    if source.is_meta:
        with align_module_device(module, "cpu"):
            return _state(module)[name].detach().clone(), source
    value = whole_value(source)
    return value.clone() if value.data_ptr() == source.data_ptr() else value, source


def _summon(unit: FullyShardedDataParallel) -> _Held:
    """FSDP 1 keeps the parameters of a unit in one flat tensor, so they are read together."""

    def members(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if not isinstance(child, FullyShardedDataParallel):
                yield child
                yield from members(child)

    with FullyShardedDataParallel.summon_full_params(unit, recurse=False, writeback=False):
        return {(module, name): _read(module, name) for module in members(unit) for name in _state(module)}
