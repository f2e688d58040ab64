"""Plain copies of LoRA and 4-bit linear layers, for the length of one call. The model's own weights are only read.

At a few hundred rows a step's time goes into launching kernels and reading weights. An adapter triples the launches,
and 4-bit weights are unpacked in every step.
"""

from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from ..hf.origin import whole_value
from ..layers.lora_linear import LeanForward
from ..layers.on_module import forwards
from ..layers.switches import Switches, all_modules

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of an fp32 number


class _Recipe(NamedTuple):
    base: Any  # a plain or a 4-bit linear layer
    updates: list[tuple[Tensor, Tensor, float]]  # B, A and the scale of each active adapter

    @property
    def size(self) -> int:
        return self.base.in_features * self.base.out_features

    @property
    def dtype(self) -> torch.dtype:
        return self.base.compute_dtype if _is_4bit(self.base) else self.base.weight.dtype

    @property
    def is_copied(self) -> bool:
        return bool(self.updates) or _is_4bit(self.base)


class _Unpacked(nn.Linear):
    """Computes in its weight's type whatever the input's, as a 4-bit layer does."""

    def forward(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden.to(self.weight.dtype), self.weight, self.bias).to(hidden.dtype)


class Merge:
    """The linear layers within `layers` that a plain one can stand in for."""

    def __init__(self, layers: list[nn.Module]) -> None:
        self._recipes: dict[nn.Module, dict[str, _Recipe]] = {}
        parents = list(layers)
        for parent in parents:
            for name, child in parent._modules.items():
                if isinstance(child, LoraLayer) or _is_4bit(child):
                    if recipe := _recipe(child):
                        self._recipes.setdefault(parent, {})[name] = recipe
                elif child is not None:
                    parents.append(child)
        self._copied = [recipe for found in self._recipes.values() for recipe in found.values() if recipe.is_copied]

    @property
    def bytes(self) -> int:
        """The most memory that `switches` takes."""
        scratch = 12 * max((recipe.size for recipe in self._copied), default=0)
        return scratch + sum(recipe.size * recipe.dtype.itemsize for recipe in self._copied)

    def switches(self, device: torch.device) -> Switches:
        largest = max((r.size for r in self._copied if r.updates and r.dtype in _DROPPED_BITS), default=0)
        generator = torch.Generator(device).manual_seed(0)
        noise = torch.randint(1 << 16, (largest,), dtype=torch.int32, device=device, generator=generator)
        with torch.autocast(device.type, enabled=False):
            return [
                (parent, "_modules", {**parent._modules, **{name: _plain(r, noise) for name, r in found.items()}})
                for parent, found in self._recipes.items()
            ]


def _is_4bit(module: Any) -> bool:
    return type(module).__name__ == "Linear4bit" and type(module).__module__.startswith("bitsandbytes.")


def _recipe(layer: Any) -> _Recipe | None:
    """None for a layer that is more than `base + scale * B @ A`."""
    if not all(isinstance(forward, LeanForward) for module in all_modules(layer) for forward in forwards(module)):
        return None
    base = layer if _is_4bit(layer) else layer.base_layer
    if _is_4bit(base):
        if getattr(base.weight, "quant_state", None) is None or base.compute_dtype is None:
            return None
    elif type(base) is not nn.Linear or type(base.weight) is not nn.Parameter:
        return None
    if base is layer:
        return _Recipe(base, [])
    is_pefts = type(layer).__module__.startswith("peft.tuners.lora.")
    if not is_pefts or type(layer).__name__ not in ("Linear", "Linear4bit") or layer.merged:
        return None
    # `lora_A` and `scaling` as attributes, which is where `reference()` puts its own.
    names = [] if layer.disable_adapters else [name for name in layer.active_adapters if name in layer.lora_A]
    if any(name in layer.lora_variant or layer.lora_B[name].bias is not None for name in names):
        return None
    return _Recipe(
        base, [(layer.lora_B[name].weight, layer.lora_A[name].weight, layer.scaling[name]) for name in names]
    )


def _plain(recipe: _Recipe, noise: Tensor) -> nn.Module:
    base, dtype = recipe.base, recipe.dtype
    if not recipe.is_copied:
        return base
    weight = (whole_value(base.weight) if _is_4bit(base) else base.weight).to(dtype)
    if recipe.updates:
        weight = weight.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        for b, a, scale in recipe.updates:
            weight.addmm_(b.float(), a.float(), alpha=scale)
        weight = _rounded_at_random(weight, dtype, noise)
    layer: Any = object.__new__(_Unpacked if _is_4bit(base) else nn.Linear)
    nn.Module.__init__(layer)
    vars(layer).update(in_features=base.in_features, out_features=base.out_features, training=False)
    bias = None if base.bias is None else nn.Parameter(base.bias.data.to(dtype), False)
    layer._parameters.update(weight=nn.Parameter(weight, False), bias=bias)
    return layer


def _rounded_at_random(exact: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """Rounds the fp32 `exact`, which it overwrites, up or down so that the expected result is exact.

    A young adapter moves a weight by less than half a step of bf16. Rounding to nearest would give the base model back.
    """
    if dropped := _DROPPED_BITS.get(dtype):
        exact.nan_to_num_(torch.nan, torch.inf, -torch.inf)  # a GPU's own NaN has all bits set, and would carry into 0
        noise = noise[: exact.numel()].view_as(exact)
        exact.view(torch.int32).add_(noise if dropped == 16 else noise >> 16 - dropped).bitwise_and_(-1 << dropped)
    return exact.to(dtype)
