"""Calls the model once for each new token, in step with the other ranks where weights are sharded."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from ..distributed.errors import share
from ..hf.unwrap import base_model, callable_alone, evaluating
from ..probe import Capabilities
from ..vision.families import FAMILIES

Step = Callable[..., Any]
_DONE, _TEXT, _IMAGES = range(3)  # what a rank wants to run next


@contextmanager
def stepping(model: nn.Module, capabilities: Capabilities, group: Any, device: torch.device) -> Iterator[Step]:
    """Yields the model as a function: no gradient, and in evaluation mode, which also turns checkpointing off.

    A rank that leaves the block keeps lending its shards, on a dummy token, until all of `group` have.
    transformers' `synced_gpus` would instead run its real batch on, past its last position.
    While another rank encodes images, one with only text likewise waits, and lends its shards of the encoder too.
    """
    runner = callable_alone(model)
    fixed = {"return_dict": True, **({"output_router_logits": False} if capabilities.has_aux_loss else {})}
    in_step = False

    def most_work(mine: int) -> int:
        return max(work for [work] in share(group, "generate", device, [mine]))

    def lend(work: int) -> None:
        ids = torch.zeros(1, 1, dtype=torch.int64, device=device)
        runner(**(_blank_prompt(model, device) if work == _IMAGES else {"input_ids": ids}), use_cache=False, **fixed)

    def step(*, within: AbstractContextManager[Any] | None = None, **inputs: Any) -> Any:
        """`within` surrounds the call on `inputs`, and no call that is made for another rank's sake."""
        nonlocal in_step
        in_step = True
        mine = _TEXT if inputs.get("pixel_values") is None else _IMAGES
        while (work := most_work(mine)) > mine:
            lend(work)
        with within or nullcontext():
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
        while work := most_work(_DONE):
            lend(work)


def _blank_prompt(model: nn.Module, device: torch.device) -> dict[str, Any]:
    """The model's arguments for a prompt of one blank image."""
    config = base_model(model).config
    family = FAMILIES[config.model_type]
    image = family.blank_image(config)
    ids = torch.full((1, image.tokens), config.image_token_id, device=device)
    # Given positions, Qwen's models need no marks, and remember nothing of the call.
    return {
        "input_ids": ids,
        "position_ids": torch.arange(image.tokens, device=device)[None],
        **family.join([image], device),
    }
