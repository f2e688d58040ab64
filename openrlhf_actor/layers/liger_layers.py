"""Forwards of transformers' layers, on Liger's kernels. Importing this imports Liger."""

from typing import Any

from liger_kernel import ops
from liger_kernel.ops import LigerGELUMulFunction, LigerRMSNormFunction, LigerSiLUMulFunction
from liger_kernel.ops.utils import device_context
from torch import Tensor


def _spend(ctx: Any) -> None:
    """Raises on a second backward through one gate."""
    # Liger's gates write their gradients over their saved inputs, so it would be wrong.
    if hasattr(ctx, "spent"):
        raise RuntimeError(
            "With use_liger_kernel=True a forward supports one backward; add the losses up, or run the forward again."
        )
    ctx.spent = True


class _SiLUMul(LigerSiLUMulFunction):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _spend(ctx)
        return LigerSiLUMulFunction.backward(ctx, grad)


class _GELUMul(LigerGELUMulFunction):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _spend(ctx)
        return LigerGELUMulFunction.backward(ctx, grad)


class LigerRopeFunction(ops.LigerRopeFunction):
    """Liger's RoPE on the card that holds its inputs. Triton launches on the current one, which the others set."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        with device_context(q.device):
            return ops.LigerRopeFunction.forward(ctx, q, k, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor) -> tuple[Tensor | None, ...]:
        with device_context(grad_q.device):
            return ops.LigerRopeFunction.backward(ctx, grad_q, grad_k)[:4]


GATES = {"silu": _SiLUMul, "swish": _SiLUMul, "gelu_pytorch_tanh": _GELUMul}


def rms_norm(layer: Any, eps: float, offset: float, casting: str, hidden_states: Tensor) -> Tensor:
    in_place = False  # a residual branch may share the incoming gradient
    return LigerRMSNormFunction.apply(hidden_states, layer.weight, eps, offset, casting, in_place)


def gated_mlp(layer: Any, gate: Any, hidden_states: Tensor) -> Tensor:
    """Calls the projections as modules, so that biases, adapters, quantization and sharding all apply."""
    if "gate_up_proj" in layer._modules:
        pair = layer.gate_up_proj(hidden_states).chunk(2, dim=-1)
    else:
        pair = layer.gate_proj(hidden_states), layer.up_proj(hidden_states)
    return layer.down_proj(gate.apply(*pair))


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return LigerRopeFunction.apply(q, k, cos, sin)
