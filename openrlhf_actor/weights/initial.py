"""A frozen copy of an adapter's first weights, which can stand in for the trained ones during a forward.

The copy is whole, rests in host memory and is no part of the model, so engines, optimizers and `state_dict` never see
it. The trained weights are not written, so a pending backward stays valid.
"""

import copy
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from ..distributed.sharding import is_tensor_parallel
from ..hf.clone import structural_copy
from ..hf.hooks import user_keys
from ..hf.structure import adapter_layers, is_adapter_layer
from ..hf.unwrap import base_model, peeled
from ..layers import liger
from ..layers.on_module import set_forward
from ..layers.switches import Switches
from .gather import whole_tensors

_Place = tuple[torch.device | None, torch.dtype | None]  # None: that of the parameter


class InitialAdapter:
    """For each adapter layer, its settings and copies of its containers of weights, such as `lora_A`."""

    def __init__(self, model: nn.Module, is_new: bool) -> None:
        self._layers = adapter_layers(model)
        self._settings: Switches = []
        self._copies: list[tuple[Any, str, Any]] = []
        self._problem = None
        self._parts = set(self._adapter_parts())
        if is_new or not self._layers:  # a new adapter changes nothing: it is the same as none
            return
        containers = dict(_containers(base_model(model)))
        if is_tensor_parallel(model):
            self._problem = "tensor parallelism had sliced them when the Actor was built"
        elif any(p.is_meta for layer, name in containers.values() for p in layer._modules[name].parameters()):
            self._problem = "they were on the meta device when the Actor was built"
        else:
            self._copy(model, containers)

    def why_unavailable(self, model: nn.Module) -> str | None:
        if not self._layers or not set(self._layers) <= set(adapter_layers(model)):
            return "actor.model did not have this adapter when the Actor was built"
        if any(key not in layer._modules[name] for layer, name, frozen in self._copies for key in frozen) or (
            self._copies and not self._parts <= set(self._adapter_parts())  # and another added under its name
        ):
            return "the adapter that the Actor was built with has been deleted"
        return self._problem

    def switches(self, model: nn.Module) -> Switches:
        """Puts the copies in front of the trained weights, on the device and in the type that those compute in."""
        places = dict(_places(model, (None, None)))
        return self._settings + [
            (layer, name, _placed(frozen, layer._modules[name], places)) for layer, name, frozen in self._copies
        ]

    def _adapter_parts(self) -> Iterator[nn.Module]:
        """The modules in the layers' containers, such as each adapter's entry of `lora_A`."""
        for layer in self._layers:
            for name in layer.adapter_layer_names:
                if isinstance(container := layer._modules.get(name), nn.Module):
                    yield from map(peeled, peeled(container).children())

    def _copy(self, model: nn.Module, containers: dict[str, tuple[Any, str]]) -> None:
        for layer in self._layers:
            names = [name for name in ("_active_adapter", "scaling") if name in vars(layer)]
            self._settings += [(layer, name, copy.copy(vars(layer)[name])) for name in names]
            # 0 and not False: torch.compile guards on this flag, but does not notice that a submodule is hidden.
            self._settings.append((layer, "_disable_adapters", int(layer.disable_adapters)))

        copies = {path: _skeleton(layer._modules[name]) for path, (layer, name) in containers.items()}
        self._copies = [(*containers[path], frozen) for path, frozen in copies.items()]
        owners = {name: module for path, frozen in copies.items() for name, module in frozen.named_modules(prefix=path)}
        for item in whole_tensors(model, base_model(model), lambda name: name.rpartition(".")[0] in owners):
            path, _, name = item.name.rpartition(".")
            if getattr(item.source, "quant_state", None) is not None:  # never trained
                owners[path]._parameters[name] = item.source
            elif name in owners[path]._buffers:
                owners[path]._buffers[name] = item.tensor.cpu()
            else:
                vars(owners[path]).pop(name, None)  # FSDP 1 leaves plain attributes in the place of parameters
                owners[path]._parameters[name] = nn.Parameter(item.tensor.cpu(), requires_grad=False)


def _containers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, tuple[Any, str]]]:
    """The containers of adapter weights by their paths, each as its layer and its name there."""
    layer: Any = peeled(module)
    own = layer.adapter_layer_names if is_adapter_layer(layer) else ()
    for name, child in layer._modules.items():
        if name in own:
            if len(child):
                yield prefix + name, (layer, name)
        elif child is not None:
            yield from _containers(child, f"{prefix}{name}.")


def _skeleton(container: nn.Module) -> nn.Module:
    """A structural copy in evaluation mode, without the hooks that engines have put on the original."""
    new = structural_copy(container)
    for module in new.modules():
        state = vars(module)
        state.update({name: value for name, value in vars(nn.Module()).items() if "hook" in name}, training=False)
        for name in "_flat_param", "_original_parameters", "_compiled_call_impl", "_hf_hook":
            state.pop(name, None)
            module._parameters.pop(name, None)
        forward = liger.of(module)
        for name in "forward", "_old_forward":
            state.pop(name, None)
        if forward is not None:  # `_placed` binds it to its copy
            set_forward(module, liger.LigerForward(module, forward.inner))
    return new


def _places(module: Any, place: _Place) -> Iterator[tuple[nn.Module, _Place]]:
    """Where each module computes. Under FSDP that is not where, or in which type, its shards rest."""
    if isinstance(module, FullyShardedDataParallel):
        place = module.compute_device, module.mixed_precision.param_dtype
    elif isinstance(module, FSDPModule):
        state = module._get_fsdp_state()
        place = state._device, state._mp_policy.param_dtype
    yield module, place
    for child in module.children():
        yield from _places(child, place)


def _placed(frozen: nn.Module, live: nn.Module, places: dict[nn.Module, _Place]) -> nn.Module:
    """A copy of `frozen` whose tensors are placed as those of `live` are during a forward."""
    live = peeled(live)
    new = copy.copy(frozen)
    device, dtype = places[live]

    def like_live(name: str, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
        current = getattr(live, name)
        return tensor.to(device or current.device, dtype or current.dtype)

    state = vars(new)
    for name in "_forward_pre_hooks", "_forward_hooks":  # a user's hooks are part of the policy; an engine's are not
        hooks = getattr(live, name)
        state[name] = OrderedDict((key, hooks[key]) for key in user_keys(hooks))
        state[f"{name}_with_kwargs"] = getattr(live, f"{name}_with_kwargs")
    state["_buffers"] = {name: b if b is None else like_live(name, b, None) for name, b in frozen._buffers.items()}
    state["_parameters"] = {
        name: nn.Parameter(like_live(name, p, dtype), False) if type(p) is nn.Parameter else p
        for name, p in frozen._parameters.items()
    }
    state["_modules"] = {
        name: child if child is None else _placed(child, live.get_submodule(name), places)
        for name, child in frozen._modules.items()
    }
    if (forward := liger.of(frozen)) is not None:
        set_forward(new, liger.LigerForward(new, forward.inner))
    return new
