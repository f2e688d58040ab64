"""Scores tokens inside the model's own output layer.

Under ZeRO-3 and FSDP that layer's weight is whole only during the layer's call, and its gradient is reduced by
hooks on what the call returns. So the operator runs as that call, and its result leaves through the model's output.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed.sharding import without_fsdp
from ..hf.unwrap import base_model, unwrapped
from ..ops import linear_logprobs


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its output layer's result: `softcap * tanh(scale * z / softcap)`."""

    scale: float
    softcap: float | None


def output_layer(model: nn.Module) -> nn.Module | None:
    return base_model(model).get_output_embeddings()


def is_fusable(layer: nn.Module) -> bool:
    """Adapters, quantized layers and offloading hooks all expose `.weight`, but compute something else."""
    inner = without_fsdp(layer)
    if type(inner).forward is not nn.Linear.forward or "forward" in vars(inner):
        return False
    return type(inner.weight) in (nn.Parameter, Tensor) or hasattr(inner.weight, "device_mesh")


@contextmanager
def replaced(
    layer: nn.Module, forward: Callable[[Tensor], Tensor], after: Callable[[Tensor], Tensor]
) -> Iterator[None]:
    """Runs `forward` as the layer, within all of its hooks, and then `after` on what comes out of them."""
    inner = without_fsdp(layer)
    own = vars(inner).get("forward")
    inner.forward = torch.compiler.disable(forward)
    try:
        with layer.register_forward_hook(torch.compiler.disable(lambda module, args, out: after(out))):
            yield
    finally:
        del inner.forward
        if own is not None:
            inner.forward = own


@contextmanager
def on_rows(layer: nn.Module, rows: Tensor) -> Iterator[None]:
    """The layer sees only `rows` of its flattened input, as (1, M, H)."""

    def select(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return args[0].flatten(0, 1)[rows.to(args[0].device)][None], *args[1:]

    with layer.register_forward_pre_hook(torch.compiler.disable(select), prepend=True):
        yield


def fused(
    model: nn.Module,
    inputs: dict[str, Any],
    layer: nn.Module,
    labels: Tensor,
    post: LogitTransform,
    temperature: float,
    max_saved_bytes: int,
) -> Any:
    """The model's output, with log-probabilities and entropy, fp32 (2, M), in the place of its logits."""
    linear: Any = without_fsdp(layer)
    computed: list[Tensor] = []
    returned: list[Tensor] = []

    def score(hidden: Tensor) -> Tensor:
        pair: Any = linear_logprobs(
            hidden[0],
            linear.weight,
            labels,
            bias=linear.bias,
            temperature=temperature,
            logit_scale=post.scale,
            softcap=post.softcap,
            return_entropy=True,
            max_saved_bytes=max_saved_bytes,
        )
        scores = torch.stack(pair)  # one tensor: DeepSpeed waits for a gradient on every member of a tuple
        computed.append(scores.detach().clone())
        return scores

    def take(scores: Tensor) -> Tensor:
        returned.append(scores)
        return scores.new_empty(1, len(labels), 0)  # for the model's own scaling and capping

    def deliver(module: nn.Module, args: Any, output: Any) -> None:
        output["logits"] = returned.pop()

    with (
        replaced(layer, score, take),
        unwrapped(model).register_forward_hook(torch.compiler.disable(deliver), prepend=True),
    ):
        output = model(**inputs)
    if (dtype := output["logits"].dtype) != torch.float32:
        raise TypeError(f"actor.model casts its outputs to {dtype}, which rounds log-probs; unset output_dtype.")
    if not same_values(output["logits"], computed.pop().to(output["logits"].device)):
        raise RuntimeError(
            "A hook on actor.model or on its output layer edits the logits, which the fused head does not build; "
            "register it on the output layer, before the Actor's first forward."
        )
    return output


def same_values(a: Tensor, b: Tensor) -> bool:
    """Whether `a` has the bits of the fp32 tensor `b`, NaN included."""
    return a.dtype == b.dtype and torch.equal(a.view(torch.int32), b.view(torch.int32))
