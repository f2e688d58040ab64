"""Calls the model once for each new token, in step with the other ranks where weights are sharded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..distributed.sharding import needs_wrapper, under_fsdp
from ..hf.unwrap import callable_alone, evaluating
from ..probe import Capabilities

Step = Callable[..., Any]
_DONE, _BUSY, _FAILED = range(3)


@contextmanager
def stepping(model: nn.Module, capabilities: Capabilities, device: torch.device) -> Iterator[Step]:
    """Yields the model as a function: no gradient, and in evaluation mode, which also turns checkpointing off.

    A rank that leaves the block keeps lending its shards, on a dummy token, until every rank has. transformers'
    `synced_gpus` would instead run its real batch on, past its last position, and ties all ranks to one call.
    """
    runner = callable_alone(model)
    sharded = (needs_wrapper(model) or under_fsdp(model)) and dist.is_initialized() and dist.get_world_size() > 1
    fixed = {"return_dict": True, **({"output_router_logits": False} if capabilities.has_aux_loss else {})}

    def anyone_busy(state: int) -> bool:
        if not sharded:
            return False
        states = torch.tensor([state], device=device)
        dist.all_reduce(states, dist.ReduceOp.MAX)
        if (worst := int(states)) == _FAILED and state != _FAILED:
            raise RuntimeError("generate failed on another rank; see that rank's error.")
        return worst == _BUSY

    def step(**inputs: Any) -> Any:
        anyone_busy(_BUSY)
        return runner(**{**inputs, **fixed})

    with evaluating(model), torch.no_grad():
        try:
            yield step
        except (TypeError, ValueError, FloatingPointError):  # ours, raised between steps
            anyone_busy(_FAILED)
            raise
        while anyone_busy(_DONE):
            runner(input_ids=torch.zeros(1, 1, dtype=torch.int64, device=device), use_cache=False, **fixed)
