"""Calls the model once for each new token, in step with the other ranks where weights are sharded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..distributed.errors import share
from ..hf.unwrap import callable_alone, evaluating
from ..probe import Capabilities

Step = Callable[..., Any]


@contextmanager
def stepping(model: nn.Module, capabilities: Capabilities, group: Any, device: torch.device) -> Iterator[Step]:
    """Yields the model as a function: no gradient, and in evaluation mode, which also turns checkpointing off.

    A rank that leaves the block keeps lending its shards, on a dummy token, until all of `group` have.
    transformers' `synced_gpus` would instead run its real batch on, past its last position.
    """
    runner = callable_alone(model)
    fixed = {"return_dict": True, **({"output_router_logits": False} if capabilities.has_aux_loss else {})}
    in_step = False

    def anyone_busy(busy: bool) -> bool:
        return any(number for [number] in share(group, "generate", device, [busy]))

    def step(**inputs: Any) -> Any:
        nonlocal in_step
        in_step = True
        anyone_busy(True)
        output = runner(**{**inputs, **fixed})
        in_step = False
        return output

    with evaluating(model), torch.no_grad():
        try:
            yield step
        except Exception as error:
            if not in_step:  # else the other ranks know, or are in a collective of the model
                share(group, "generate", device, error=error)
            raise
        while anyone_busy(False):
            runner(input_ids=torch.zeros(1, 1, dtype=torch.int64, device=device), use_cache=False, **fixed)
