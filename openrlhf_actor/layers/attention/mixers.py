"""Tells a hybrid model's convolution and recurrent layers, its mixers, about the packed batch.

transformers has no interface for these as it has for attention: they call functions of their module, which every model
of the type shares. So each gets a `forward` that runs a copy of its own code in which those names mean other functions.
The stack of layers gets one likewise, whose mask for the mixers is a `PackedMask`. Without one, all run as they did.
"""

from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from ...hf.structure import decoder_modules, text_config
from ..metadata import CannotPack, PackedMask
from ..on_module import OnModule, forward_switch, forwards, has_forward, remove_forward, set_forward
from ..rebind import global_names, rebound
from ..switches import Switches
from .interface import compression_mask, is_packing, recurrent_mask
from .mixer_functions import CONVOLUTIONS, FUNCTIONS, RECURRENCES
from .rows import in_rows

LAYER_TYPES = {"linear_attention", "conv", "mamba", "hybrid"}
_MASKS = {"create_recurrent_attention_mask": recurrent_mask, "create_compression_mask": compression_mask}


class PackingForward(OnModule):
    """The base of a `forward` that a module needs under a `PackedMask`. It holds the copy of its code as `packed`."""

    __slots__ = ("config", "packed")

    def __init__(self, module: nn.Module, config: Any) -> None:
        self.__setstate__((module, config))

    def __getstate__(self) -> tuple[Any, Any]:
        return self.module(), self.config

    def __setstate__(self, state: tuple[Any, Any]) -> None:
        module, self.config = state
        super().__setstate__((module, None))
        self.packed: Any = None if module is None else _copy_of(type(module).forward)

    def unpacked(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        return type(module).forward(module, *args, **kwargs)


class _StackForward(PackingForward):
    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.packed(self.module(), *args, **kwargs)


class _MixerForward(PackingForward):
    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mask = kwargs.get("attention_mask")
        if isinstance(mask, PackedMask):
            return self.packed(self.module(), *args, **{**kwargs, "attention_mask": None, "seq_idx": mask.metadata})
        if is_packing(self.config):
            raise CannotPack(f"its {type(self.module()).__name__} is not given the packed mask")
        return self.unpacked(*args, **kwargs)


class _IndexedForward(PackingForward):
    """For Qwen4's attention."""

    __slots__ = ()

    def __call__(self, *args: Any, attention_mask: Any = None, **kwargs: Any) -> Any:
        if isinstance(attention_mask, PackedMask):
            metadata = attention_mask.metadata
            by_sample = partial(in_rows, self.unpacked, self.config, metadata)
            return metadata.attend_indexed(self.module(), by_sample, *args, **kwargs)
        return self.unpacked(*args, attention_mask=attention_mask, **kwargs)


class _TemperatureForward(PackingForward):
    """For Llama 4's attention, which scales each query by its position. It counts that from the length of its cache."""

    __slots__ = ()

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        mask = kwargs.get("attention_mask")
        if isinstance(mask, PackedMask) and len(hidden_states) == 1:  # more rows each start a sample
            shifts = mask.metadata.shifts_of(hidden_states.shape[1]).to(hidden_states.device)
            kwargs["cache" if "cache" in kwargs else "past_key_values"] = _Shifts(shifts)
        return self.unpacked(hidden_states, *args, **kwargs)


class _Shifts:
    """Stands in for a cache that stores nothing, and has another length for each token."""

    def __init__(self, shifts: Tensor) -> None:
        self.shifts = shifts

    def get_seq_length(self, layer_idx: int) -> Tensor:
        return self.shifts

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values


@cache
def _copy_of(forward: Any) -> Any:
    return rebound(forward, FUNCTIONS | _MASKS)


def is_indexed(module: nn.Module) -> bool:
    """Whether it is Qwen4's attention."""
    return type(module._modules.get("indexer")).__name__.endswith("QSAIndexer")


def _needed_by(module: nn.Module) -> type[PackingForward] | None:
    if vars(module).get("attn_temperature_tuning") and not vars(module).get("use_rope"):
        return _TemperatureForward
    if is_indexed(module):
        return _IndexedForward
    names = global_names(type(module).forward) if module._modules else set()
    if "create_recurrent_attention_mask" in names:
        return _StackForward
    if not names & CONVOLUTIONS.keys():
        return None
    # A layer that learns a decay has a recurrence, which must be a known one.
    decays = any("A_log" in part._parameters for part in module.modules())
    return _MixerForward if names & RECURRENCES.keys() or not decays else None


def why_cannot_pack(model: Any, layer_types: set[str]) -> str | None:
    """What rules packing out for a model that has these types of layer beside plain attention and MLPs."""
    needs = {module: _needed_by(module) for module in decoder_modules(model)}
    served = {"chunked_attention", *LAYER_TYPES, *(["indexed_attention"] if _IndexedForward in needs.values() else [])}
    if others := sorted(layer_types - served):
        return f"it has layers of type {others}"
    for module, kind in needs.items():
        if kind is None or _is_from_the_hub(module, model):
            continue
        given = [forward for forward in forwards(module) if not isinstance(forward, OnModule)]
        if any(getattr(forward, "__func__", None) is not type(module).forward for forward in given):
            return f"its {type(module).__name__} has been given another forward"
    if not layer_types & LAYER_TYPES:
        return None
    known = {part for module, kind in needs.items() if kind is _MixerForward for part in module.modules()}
    for module in needs:
        if module not in known and any(isinstance(part, nn.Conv1d) for part in module.children()):
            return f"its {type(module).__name__} is not a gated delta rule, Mamba-2 or short convolution layer"
    if not {_StackForward, _MixerForward} <= set(needs.values()):
        return "its recurrent layers are not transformers' gated delta rule, Mamba-2 or short convolution"
    return None


def install(model: Any) -> None:
    needs = {module: kind for module in decoder_modules(model) if (kind := _needed_by(module))}
    if any(_is_from_the_hub(module, model) for module in needs) and not all(p.is_meta for p in model.parameters()):
        model.use_kernels = False  # this fails in a dry run, whose model has no device
    for module, kind in needs.items():
        if present := next((forward for forward in forwards(module) if isinstance(forward, kind)), None):
            present.config = text_config(model)  # and what has been put around it stays
        else:
            set_forward(module, kind(module, text_config(model)))


def switches(model: Any) -> Switches:
    """What `install` would change, for a block in which neither `train()` nor `eval()` is called."""
    needs = {module: _needed_by(module) for module in decoder_modules(model)}
    missing = {module: kind for module, kind in needs.items() if kind and not has_forward(module, kind)}
    return [forward_switch(module, kind(module, text_config(model))) for module, kind in missing.items()]


def _is_from_the_hub(module: nn.Module, model: Any) -> bool:
    """Whether transformers chooses the module's `forward` anew at every `train()` and `eval()`."""
    return model.use_kernels and hasattr(type(module), "kernel_layer_name")


def uninstall(model: Any) -> None:
    for module in model.modules():
        remove_forward(module, PackingForward)


def first_mixer(model: nn.Module) -> nn.Module | None:
    """The model's first convolution or recurrent layer that runs packed."""
    return next((module for module in model.modules() if has_forward(module, _MixerForward)), None)
