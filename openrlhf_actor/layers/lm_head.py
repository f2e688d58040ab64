"""The forward of a model's output layer: installed once, and driven by a request.

Under ZeRO-3 and FSDP that layer's weight is whole only during the layer's call, and engines hook the gradients of what
the layer and the model return. So per-token results are computed inside that call, and leave as the model's "logits".
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed.sharding import without_fsdp
from ..hf.structure import output_layer
from ..hf.unwrap import unwrapped
from .gradient_order import in_order, is_watched
from .on_module import OnModule

HeadOutputs = dict[str, Tensor]  # by name, each (M, ...): one entry for each scored row


@dataclass(frozen=True)
class HeadRequest:
    """What the output layer does during one call of the model. The functions get the layer and its input."""

    rows: Tensor | None = None  # flat positions; the layer works on these alone, as (1, M, H)
    logits: Callable[[Any, Tensor], Tensor] | None = None  # runs in the place of the layer's own forward
    per_token: Callable[[Any, Tensor], HeadOutputs] | None = None  # likewise, for results that are not logits
    inputs: list[Tensor] | None = None  # receives the layer's input


class LMHead(OnModule):
    """An output layer's `forward`. Without a request it is the layer's own."""

    __slots__ = ("_delivered", "_outputs", "_request", "_served")

    def __setstate__(self, state: tuple[Any, Any]) -> None:
        super().__setstate__(state)
        self._request: HeadRequest | None = None
        self._outputs: HeadOutputs = {}
        self._served = self._delivered = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._plain(*args, **kwargs) if self._request is None else self._serve(*args, **kwargs)

    def why_cannot_fuse(self) -> str | None:
        """Why the layer is not just `hidden @ weight.T + bias`. Adapters and quantized layers expose `.weight` too."""
        layer = self.module()
        if type(layer).forward is not nn.Linear.forward:
            return f"the output layer is a {type(layer).__module__}.{type(layer).__name__}, not a plain nn.Linear"
        if self.inner is not None:
            return "the output layer's forward has been replaced, as offloading and device_map do"
        if type(layer.weight) not in (nn.Parameter, Tensor) and not hasattr(layer.weight, "device_mesh"):
            return f"the output layer's weight is a {type(layer.weight).__name__}"
        return None

    @torch.compiler.disable
    def parameters_to_order(self) -> list[Tensor]:
        """The layer's weight and bias, if an engine needs their gradients in one order whether it is fused or not."""
        trained = [p for p in self.module()._parameters.values() if p is not None and p.requires_grad]
        return trained if torch.is_grad_enabled() and len(trained) > 1 and is_watched(trained) else []

    @contextmanager
    def serving(self, request: HeadRequest) -> Iterator[None]:
        """Calls of the model within this block follow `request`."""
        self._request = request
        try:
            yield
        finally:
            self._request, self._outputs, self._served, self._delivered = None, {}, False, False

    def collect(self, logits: Tensor) -> HeadOutputs:
        """Names the results of a `per_token` request, given the `logits` that the model returned in that block."""
        if not self._delivered:
            raise RuntimeError("The model did not call its output layer; build a new Actor for the changed model.")
        if logits.dtype != torch.float32:
            raise TypeError(f"actor.model casts its outputs to {logits.dtype}, which rounds them; unset output_dtype.")
        floats = self._floats()
        parts = zip(floats.items(), logits.split([t.numel() for t in floats.values()]), strict=True)
        return self._outputs | {name: part.view(sent.shape).to(sent.dtype) for (name, sent), part in parts}

    def deliver(self, model: nn.Module, args: Any, output: Any) -> None:
        """The model's first forward hook: puts per-token results in the place of the logits."""
        if self._request is not None:
            self._deliver(output)

    def _plain(self, *args: Any, **kwargs: Any) -> Any:
        if self.inner is not None:
            return self.inner(*args, **kwargs)
        layer = self.module()
        return type(layer).forward(layer, *args, **kwargs)

    @torch.compiler.disable
    def _serve(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        request: Any = self._request
        if request.rows is not None:
            if self._served:
                raise RuntimeError(
                    "The output layer was called twice in one forward, as by a hook that reads logits off a hidden "
                    "layer; register that hook before the Actor's first forward, or pass return_logits=True."
                )
            self._served = True
            hidden = hidden.flatten(0, 1)[request.rows.to(hidden.device)][None]
        hidden = in_order(hidden, self.parameters_to_order())
        if request.inputs is not None:
            request.inputs.append(hidden)
        if request.logits is not None:
            return request.logits(self.module(), hidden)
        if request.per_token is None:
            return self._plain(hidden, *args, **kwargs)
        self._outputs = request.per_token(self.module(), hidden[0])
        # The model scales and caps this empty tensor. Its gradient tells an engine to gather the weight for backward.
        return torch.cat([t.flatten()[:0] for t in self._floats().values()]).view(1, 1, 0)

    @torch.compiler.disable
    def _deliver(self, output: Any) -> None:
        if self._outputs and not self._delivered:
            # One tensor, since DeepSpeed waits for a gradient on every member of a tuple. Adding the empty one's
            # sum makes autograd run the engine's hooks on it before the head's backward.
            joined = torch.cat([t.flatten().float() for t in self._floats().values()])
            output["logits"], self._delivered = joined + output["logits"].sum().to(joined.device), True

    def _floats(self) -> HeadOutputs:
        return {name: t for name, t in self._outputs.items() if t.is_floating_point()}


@torch.compiler.disable
def install(model: nn.Module) -> LMHead | None:
    """Returns the head of the model's output layer, if it has one. Installs it unless it is in place."""
    if (layer := output_layer(model)) is None:
        return None
    layer, root = without_fsdp(layer), unwrapped(model)
    head = vars(layer).get("forward")
    if not isinstance(head, LMHead):
        head = vars(layer)["forward"] = LMHead(layer, head)
    elif head.module() is not layer:  # a shallow copy of another layer
        head = vars(layer)["forward"] = LMHead(layer, head.inner)

    hooks = root._forward_hooks
    if next(iter(hooks.values()), None) != head.deliver:  # it goes before any hook that reads the logits
        for key in [key for key, hook in hooks.items() if isinstance(getattr(hook, "__self__", None), LMHead)]:
            del hooks[key]
        root.register_forward_hook(head.deliver, prepend=True)
    return head
