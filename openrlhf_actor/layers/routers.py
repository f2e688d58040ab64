"""Records which experts a model's routers choose, and makes them use given ones."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from ..hf.structure import decoder_layers, expert_blocks, model_name
from .switches import REPLAYING, ROUTES, switched


def _softmax_weights(router: Any, logits: Tensor, experts: Tensor) -> Tensor:
    if getattr(router, "norm_topk_prob", True):  # not a quotient of probabilities, which may be 0 / 0
        return logits.gather(1, experts).softmax(1, dtype=torch.float32)
    return logits.softmax(1, dtype=torch.float32).gather(1, experts)


def _sigmoid_weights(router: Any, logits: Tensor, experts: Tensor) -> Tensor:
    weights = logits.gather(1, experts).sigmoid()
    if router.norm_topk_prob:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)  # the model's own guard
    return weights * router.routed_scaling_factor


# How each router weighs its experts. All return logits (N, experts), weights (N, K) and indices (N, K).
_WEIGHTS: dict[str, Callable[[Any, Tensor, Tensor], Tensor]] = {
    "Qwen3MoeTopKRouter": _softmax_weights,
    "Qwen3_5MoeTopKRouter": _softmax_weights,
    "MixtralTopKRouter": _softmax_weights,
    "GptOssTopKRouter": _softmax_weights,
    "DeepseekV3TopkRouter": _sigmoid_weights,
    "Glm4MoeTopkRouter": _sigmoid_weights,
}


class Routers(NamedTuple):
    """A model's L routers, in order."""

    modules: list[Any]
    layers: list[int]  # the decoder layer of each
    num_layers: int  # with the dense ones

    @staticmethod
    def of(model: nn.Module, argument: str) -> "Routers":
        """Finds them. Raises, naming the caller's `argument`, if there are none or one is of an unknown kind."""
        if not expert_blocks(model):
            raise ValueError(f"{argument} was given, but {model_name(model)} has no experts; leave it out.")
        layers = decoder_layers(model)
        found = [(module, i) for i, layer in enumerate(layers) for module in layer.modules() if _is_known(module)]
        if not found or [i for _, i in found] != [i for i, layer in enumerate(layers) if expert_blocks(layer)]:
            raise ValueError(
                f"{argument} was given, but {model_name(model)} has a router that this package does not know; leave "
                f"it out. It knows transformers' own {', '.join(_WEIGHTS)}."
            )
        return Routers([module for module, _ in found], [i for _, i in found], len(layers))

    @property
    def top_k(self) -> int:
        return self.modules[0].top_k

    @property
    def num_experts(self) -> int:
        return self.modules[0].num_experts

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        """Yields a list that receives each router's experts, (N, K), during one call of the model."""
        chosen: list[Tensor] = []
        record = torch.compiler.disable(lambda router, args, output: chosen.append(output[2]))
        handles = [router.register_forward_hook(record) for router in self.modules]
        try:
            yield chosen
        finally:
            for handle in handles:
                handle.remove()
        if len(chosen) != len(self.modules):
            raise RuntimeError(
                f"The hooks of {len(self.modules)} routers ran {len(chosen)} times in one forward, so routes cannot be "
                "recorded or replayed; turn off torch.compile, and any kernel that replaces a whole block of experts."
            )

    @contextmanager
    def replaying(self, routes: Tensor) -> Iterator[None]:
        """In this block, and when checkpointing recomputes it, tokens go to `routes` (N, L, K). -1 routes freely."""
        for router in self.modules:
            # The hook stays, for backward. It is the first, so that others see the experts that are used.
            if _replay not in router._forward_hooks.values():
                router.register_forward_hook(_replay, prepend=True)
            if torch.is_grad_enabled():
                vars(router).setdefault(ROUTES, None)
        with switched([(router, ROUTES, routes[:, i]) for i, router in enumerate(self.modules)]):
            yield


def _is_known(module: nn.Module) -> bool:
    kind, state = type_before_parametrizations(module), vars(module)
    own_forward = "forward" not in state or "_hf_hook" in state  # accelerate's only moves tensors
    return kind.__name__ in _WEIGHTS and kind.__module__.startswith("transformers.models.") and own_forward


@torch.compiler.disable
def _replay(router: nn.Module, args: Any, output: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, ...] | None:
    """A forward hook that swaps the router's choice for its `ROUTES`, with weights from its own logits."""
    state = vars(router)
    if ROUTES in state and REPLAYING not in state and torch._C._current_graph_task_id() != -1:
        raise RuntimeError(
            "Checkpointing that is not the Actor's would recompute these layers without their routed_experts; "
            "turn it on with actor.gradient_checkpointing_enable() instead."
        )
    if state.get(ROUTES) is None:
        return None
    logits, own_weights, own_experts = output
    routes = state[ROUTES].to(own_experts)
    experts = routes.where(routes >= 0, own_experts)
    weigh = _WEIGHTS[type_before_parametrizations(router).__name__]  # an adapter parametrizes it during the call
    weights = weigh(router, logits, experts).to(own_weights.dtype)
    # Where the router agrees it keeps its own bits, so replaying what a forward recorded repeats that forward.
    return logits, own_weights.where((experts == own_experts).all(1, keepdim=True), weights), experts
