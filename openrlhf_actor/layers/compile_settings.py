"""What the graphs for training and for decoding have in common."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import nn

NARROWEST = 512  # hidden size; below it are toy models, whose runs would not repay the compilation
DYNAMO = {
    "skip_fsdp_guards": False,  # or a graph would not notice that an adapter was turned off
    "use_recursive_dict_tags_for_guards": False,  # with these two, nor that a weight was unfrozen or cast
    "skip_tensor_guards_with_matching_dict_tags": False,
    "optimize_ddp": False,  # which would cut the graph between DDP's buckets
}
INDUCTOR = {
    "emulate_precision_casts": True,  # round where the model's code rounds, however it is fused
    "deterministic": True,  # no timing decides the order of a sum
    "pattern_matcher": False,  # it takes seconds, and would turn sums into products with a copied operand
    "triton.autotune_pointwise": False,
    # The process may have turned these on for other graphs.
    "freezing": False,  # it would keep the weights of the first call
    "triton.cudagraphs": False,  # they would copy a cache, and a decode step's writes would go to the copy
}


def with_dynamo_settings(compiled: Callable[..., Any], settings: dict[str, Any]) -> Callable[..., Any]:
    """As `torch._dynamo.config.patch`, which takes the host as long as several launches in every call."""
    config: Any = torch._dynamo.config
    change = config._make_closure_patcher(**settings)

    def call(*args: Any) -> Any:
        revert = change()
        try:
            return compiled(*args)
        finally:
            revert()

    return call


def code_key(modules: list[nn.Module]) -> int:
    """Stands for the methods of each class among a layer's modules, inherited ones included. It is never -1.

    Dynamo does not notice when one of those is replaced. It does notice a number that the graph's function looks at.
    """
    return hash(tuple([namespace.get(name) for namespace, name in _places_of_methods(*map(type, modules))]))


@lru_cache(1024)
def _places_of_methods(*kinds: type) -> list[tuple[Mapping[str, Any], str]]:
    """Where each method is defined, and where a class would override it. The mappings follow later changes."""
    places = dict.fromkeys(
        (owner, name)
        for kind in kinds
        for base in kind.__mro__
        if base not in nn.Module.__mro__
        for name, value in vars(base).items()
        if (callable(value) or hasattr(value, "__get__")) and not name.startswith("__")
        for owner in (kind, base)
    )
    return [(vars(owner), name) for owner, name in places]
