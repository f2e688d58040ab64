"""4-bit weights under FSDP, which gathers each as a plain tensor of codes, without the state that decodes them."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn


def restore(modules: Iterable[Any]) -> None:
    """Gives gathered weights their state, as bitsandbytes' own `forward` would. A compiled graph cannot."""
    for module in modules:
        if "quant_state" in module.__dict__ and has_lost_state(module, module.weight):
            from bitsandbytes.nn.modules import fix_4bit_weight_quant_state_from_module

            fix_4bit_weight_quant_state_from_module(module)


def has_lost_state(module: nn.Module, weight: Tensor) -> bool:
    is_quantized = type(module).__module__.startswith("bitsandbytes.") and vars(module).get("quant_state") is not None
    return is_quantized and getattr(weight, "quant_state", None) is None


def with_state(module: Any, codes: Tensor) -> Tensor:
    """Returns `module`'s whole weight as the parameter that it was before it was sharded."""
    from bitsandbytes.nn import Params4bit

    return Params4bit(codes, quant_state=module.quant_state, quant_storage=codes.dtype, bnb_quantized=True)
