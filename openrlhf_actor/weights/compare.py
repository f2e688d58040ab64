"""Tells which weights of an adapter's base model differ from a checkpoint's, one tensor at a time."""

import copy
import warnings
from typing import Any

import torch
from peft import inject_adapter_in_model
from torch import Tensor, nn

from ..hf.clone import rebuilt
from ..hf.origin import checksum, origin
from ..hf.stored import StoredWeights, stamp
from ..hf.structure import is_value_model, output_layer
from ..layers.lora import LEAVE_THE_BASE_ALONE
from .config import for_saving, is_within
from .gather import Whole
from .merge import holds_merged, outermost_adapters
from .source import Source

_REPEATABLE = ("pissa", "olora")  # values of init_lora_weights that change the base alike whenever they are applied
_CHUNK = 2**24  # elements that are compared at once


class Comparison:
    """Is shown every tensor of the base model, and then tells whether `source` can serve as the adapter's base.

    A tensor is equal if loading can make it from the stored one: by a cast, by 4-bit quantization, or by the
    adapter's own initialization. The files are read only for tensors whose checksum was not found equal before.

    Attributes:
        difference: why `source` cannot serve, once that is known.
        ends: the tensors of the embedding and the head that differ, which an adapter's file can carry.
    """

    def __init__(self, base: Any, source: Source, adapter: Any, carried: set[str]) -> None:
        """`adapter` is the active adapter's config, and `carried` names the base's tensors that it saves anyway."""
        self.source, self._adapter, self._carried = source, adapter, carried
        self.difference: str | None = None
        self.ends: dict[str, Tensor] = {}
        self._built = rebuilt(base, for_saving(source.config))
        self._unseen = set(self._built.state_dict())
        self._stored = StoredWeights(source.files, self._built)
        self._ties = self._stored.ties()
        self._ties |= {other: one for one, other in self._ties.items()}
        self._known = origin(base).checksums.setdefault(stamp(source.files), {})
        self._layers = dict(outermost_adapters(base))
        self._quantized = source.is_quantized or getattr(base, "is_quantized", False)
        self._sources: dict[str, Tensor] = {}
        ends = self._built.get_input_embeddings(), output_layer(self._built)
        self._end_names = {name for name, module in self._built.named_modules() if any(module is end for end in ends)}
        self._init = getattr(adapter, "init_lora_weights", True)
        if self._init not in (*LEAVE_THE_BASE_ALONE, *_REPEATABLE) and not self._quantized:
            self.difference = f"init_lora_weights={self._init!r} has changed its weights"

    def see(self, item: Whole) -> None:
        """Compares one tensor of the base model without its adapters."""
        owner = item.name.rpartition(".")[0]
        if item.name not in self._unseen:
            is_head_bias = owner in self._end_names and item.name.endswith(".bias")
            if is_head_bias or (not self._quantized and is_within(self._built, item.name)):
                self.difference = self.difference or f"it has no {item.name}"
            return
        self._unseen.remove(item.name)
        if owner in self._end_names or item.name in self._ties:
            self._sources[item.name] = item.source
        if is_value_model(self._built) and owner == self._built.value_head_prefix:  # the checkpoint may have none
            if item.name not in self._carried:
                self.ends[item.name] = item.tensor.cpu()
            return
        if not self.source.files:  # only a new size shows
            if owner in self._end_names and item.tensor.shape != self._built.get_parameter_or_buffer(item.name).shape:
                self.ends[item.name] = item.tensor.cpu()
            return
        if self.difference or item.name in self._carried:
            return
        layer = self._layers.get(f"{owner}.")
        initialized = layer is not None and self._init in _REPEATABLE and item.name.endswith(".weight")
        key = f"{item.name} {self._init} {layer.r} {layer.scaling}" if layer and initialized else item.name
        if self._known.get(key) == (value := checksum(item.tensor)):
            return
        if self._equals(item, layer, initialized):
            if layer is None or not holds_merged(layer):  # or it is equal only to within the merge's rounding
                self._known[key] = value
        elif owner in self._end_names and not initialized:
            self.ends[item.name] = item.tensor.cpu()
        else:
            self.difference = f"{item.name} differs"

    def finish(self) -> None:
        """Notes what shows only after the last tensor."""
        if self._unseen and not self._quantized:
            self.difference = self.difference or f"the model has no {min(self._unseen)}"
        for name, source in self._sources.items():
            shared = any(other is source for key, other in self._sources.items() if key != name)
            if shared != (name in self._ties) and self.source.files:
                self.difference = self.difference or f"{name} is {'' if shared else 'not '}tied"

    def _equals(self, item: Whole, layer: Any, initialized: bool) -> bool:
        live, state = item.tensor, getattr(item.source, "quant_state", None)
        if self._quantized and (initialized or live.element_size() == 1):
            return True  # formats other than bitsandbytes' 4 bits cannot be made again here, nor trained in place
        if self.source.is_quantized and (state is not None or "experts" in item.name):
            return state is None or self._same_codes(item)
        stored = self._stored.get(item.name)
        if stored is None and item.name in self._ties:
            stored = self._stored.get(self._ties[item.name])
        if stored is None or (self.source.is_quantized and stored.element_size() == 1):
            return self._quantized
        stored = stored.to(live.device)
        if not live.is_floating_point():
            return torch.equal(stored.to(live.dtype), live)
        # Merging an adapter and taking it out again rounds; in 16 bits, by enough to count once it is out.
        rounded = live.dtype if layer is not None and holds_merged(layer) else torch.float32
        slack = 0.0 if layer is None else 4 * torch.finfo(rounded).eps * float(live.abs().max())
        for dtype in dict.fromkeys([live.dtype, torch.bfloat16, torch.float16]):  # as which it may have been loaded
            value = stored.to(dtype)
            if initialized and value.shape == live.shape:
                value = self._after_initialization(item.name, value)
            for form in [value] if state is None else _in_4_bits(value, state):
                if _close(form, live, slack):
                    return True
        return False

    def _same_codes(self, item: Whole) -> bool:
        """Compares a 4-bit weight with one that is stored in 4 bits."""
        stored = self._stored.get(item.name)
        return stored is not None and torch.equal(*(t.cpu().view(torch.uint8) for t in (stored, item.source.data)))

    def _after_initialization(self, name: str, weight: Tensor) -> Tensor:
        """Returns what PiSSA or OLoRA leaves of a layer's weight."""
        path = name.removesuffix(".weight")
        layer = copy.deepcopy(self._built.get_submodule(path))
        layer.weight, layer.bias = nn.Parameter(weight.clone()), None
        holder = node = nn.Module()
        *parents, last = path.split(".")  # the rank may depend on the layer's name
        for parent in parents:
            node.add_module(parent, nn.Module())
            node = node.get_submodule(parent)
        node.add_module(last, layer)
        config = copy.deepcopy(self._adapter)
        config.target_modules, config.modules_to_save, config.trainable_token_indices = [path], None, None
        with warnings.catch_warnings(), torch.random.fork_rng([]):
            warnings.simplefilter("ignore")
            inject_adapter_in_model(config, holder)
        return layer.weight.detach()


def _in_4_bits(weight: Tensor, state: Any) -> list[Tensor]:
    """Returns `weight` quantized as `state` says and unpacked again; transposed too, as GPT-2's layers are."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    settings = {"blocksize": state.blocksize, "compress_statistics": state.nested, "quant_type": state.quant_type}
    forms = (form.contiguous() for form in (weight, weight.t()) if form.shape == state.shape)
    return [dequantize_4bit(*quantize_4bit(form, **settings)) for form in forms]


def _close(stored: Tensor, live: Tensor, slack: float) -> bool:
    if stored.shape != live.shape:
        return False
    pairs = zip(stored.reshape(-1).split(_CHUNK), live.reshape(-1).split(_CHUNK), strict=True)
    return all(
        torch.equal(one.to(other.dtype), other)
        or torch.allclose(one.to(other.dtype), other, rtol=0, atol=slack, equal_nan=True)
        for one, other in pairs
    )
