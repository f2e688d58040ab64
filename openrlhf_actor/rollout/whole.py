"""Lets one rank run a model by itself for a call: without the trainer's wrappers, and with its weights gathered.

The modules get other tables of parameters and hooks for the block. The trainer's own are not touched.
"""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from ..distributed import zero3
from ..distributed.sharding import Sharding, gathered
from ..hf.unwrap import peeled
from ..layers import four_bit
from ..layers.switches import Switches, all_modules, switched

_ENGINES = ("deepspeed.", "torch.distributed.")  # whose hooks gather and release weights
_Tables = dict[nn.Module, dict[str, Any]]  # the parameters of each module


def is_sharded(sharding: Sharding) -> bool:
    return sharding.device is not None


def why_cannot_gather(sharding: Sharding) -> str | None:
    if len(_compute_dtypes(sharding)) > 1:
        return "its FSDP units compute in different types"
    return None


def gathered_bytes(model: nn.Module, sharding: Sharding) -> int:
    """The most memory that gathering takes."""
    ranks = 1 if sharding.group is None else torch.distributed.get_world_size(sharding.group)
    dtype = next(iter(_compute_dtypes(sharding)), None)
    units: list[Any] = [unit._flat_param for unit in sharding.fsdp_units if isinstance(unit, FullyShardedDataParallel)]
    if flat := [parameter for parameter in units if parameter is not None]:
        counts = [(parameter.numel() * ranks, parameter) for parameter in flat]
    else:
        counts = [(getattr(parameter, "ds_numel", parameter.numel()), parameter) for parameter in model.parameters()]
    in_transit = max(count * parameter.element_size() for count, parameter in counts)
    return in_transit + sum(count * (dtype or parameter.dtype).itemsize for count, parameter in counts)


@contextmanager
def standing_alone(model: nn.Module, sharding: Sharding) -> Iterator[None]:
    """A block in which the transformers model inside `model` is a plain one. Entering it is collective if sharded."""
    modules = all_modules(model)
    switches = _with_whole_weights(model, sharding) if is_sharded(sharding) else []
    for module in modules:
        if any(child is not None and peeled(child) is not child for child in module._modules.values()):
            children = {name: child if child is None else peeled(child) for name, child in module._modules.items()}
            switches.append((module, "_modules", children))
        if vars(module).get("_compiled_call_impl") is not None:
            switches.append((module, "_compiled_call_impl", None))
    with switched(switches):
        four_bit.restore(modules)
        yield


def _with_whole_weights(model: nn.Module, sharding: Sharding) -> Switches:
    sharding.release()
    switches: Switches = []
    for module, parameters in _gather(model, sharding).items():
        switches.append((module, "_parameters", parameters))
        switches += [(module, name, ...) for name in parameters if name in vars(module)]  # FSDP 1's stale views
        for name in "_forward_pre_hooks", "_forward_hooks":
            hooks = vars(module)[name].items()
            kept = [(key, hook) for key, hook in hooks if not str(getattr(hook, "__module__", "")).startswith(_ENGINES)]
            switches.append((module, name, OrderedDict(kept)))
        switches.append((module, "_backward_hooks", OrderedDict()))
        if vars(module).get("_fsdp_use_orig_params") is False:  # torch.compile would refuse it for its flat weights
            switches.append((module, "_fsdp_use_orig_params", True))
    return switches


def _gather(model: nn.Module, sharding: Sharding) -> _Tables:
    dtype = next(iter(_compute_dtypes(sharding)), None)
    values = _gather_zero3([parameter for parameter in model.parameters() if hasattr(parameter, "ds_id")])
    made: dict[int, Any] = {}  # tied weights stay tied
    tables: _Tables = {}

    def whole(source: Any, copy: bool) -> Any:
        if not copy and id(source) not in values and not isinstance(source, DTensor):
            return source  # the engine leaves it alone
        if id(source) not in made:
            value: Any = values.get(id(source), source.data)
            value = value.to(sharding.device, dtype if value.is_floating_point() else None, copy=copy)
            value = value.full_tensor() if isinstance(value, DTensor) else value
            made[id(source)] = source, nn.Parameter(value, source.requires_grad)
        return made[id(source)][1]

    def read(members: list[nn.Module], copy: bool) -> None:
        for module in members:
            held = [(name, source) for name, source in module._parameters.items() if name != "_flat_param"]
            tables[module] = {name: source if source is None else whole(source, copy) for name, source in held}

    for unit in sharding.fsdp_units:  # the root first
        if isinstance(unit, FullyShardedDataParallel):
            with FullyShardedDataParallel.summon_full_params(unit, recurse=False, writeback=False):
                read(list(_members(unit)), copy=True)
            made = {}  # the keys were views, which would keep the unit's memory
    read([m for m in model.modules() if m not in tables and not isinstance(m, FullyShardedDataParallel)], copy=False)
    return tables


def _gather_zero3(parameters: list[Any]) -> dict[int, Tensor]:
    """The whole values by `id`. Those at rest are gathered together, and the engine finds all as it left them."""
    resting = [parameter for parameter in parameters if parameter.ds_status.name == "NOT_AVAILABLE"]
    with gathered(resting):
        values = {id(parameter): parameter.data for parameter in resting}
    return values | {id(parameter): zero3.whole(parameter) for parameter in parameters if id(parameter) not in values}


def _members(unit: nn.Module) -> Iterator[nn.Module]:
    """The modules whose parameters an FSDP 1 unit holds."""
    for child in unit.children():
        if not isinstance(child, FullyShardedDataParallel):
            yield child
            yield from _members(child)


def _compute_dtypes(sharding: Sharding) -> set[torch.dtype | None]:
    """What the FSDP units cast their weights to. None is a unit that does not."""
    return {
        unit._get_fsdp_state()._mp_policy.param_dtype
        if isinstance(unit, FSDPModule)
        else unit.mixed_precision.param_dtype
        for unit in sharding.fsdp_units
    }
