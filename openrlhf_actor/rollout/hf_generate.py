"""Serves the models that the engine cannot: transformers' `generate` knows each family's cache, and runs the loop."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from ..hf.unwrap import base_model
from ..layers.switches import Switches, all_modules, switched
from ..layout.batch import Indices
from ..layout.upload import upload
from ..probe import Capabilities
from .lockstep import Step
from .logits import last_logits
from .sampling import Draws
from .stopping import Stops


def respond(
    capabilities: Capabilities, step: Step, ids: Tensor, mask: Tensor, rows: Indices, draws: Draws, stops: Stops
) -> None:
    """Samples the responses of `rows` of the request, whose left-padded prompts are `ids` and `mask`."""
    limit, width = draws.tokens.shape[1], int(mask.sum(1).max())
    cells = upload(rows * limit, ids.device)

    def choose(logits: Tensor) -> Tensor:
        tokens = draws.sample(logits, cells)
        cells.add_(1)
        return torch.zeros_like(logits).scatter_(1, tokens[:, None], 1.0)

    def is_finished(sequences: Tensor, *_: Any, **__: Any) -> Tensor:
        stops.read(rows, sequences.shape[1] - width - 1, sequences[:, -1:].cpu().numpy())
        return upload(stops.finished[rows], ids.device, torch.bool)

    with last_logits(capabilities):
        decode(capabilities, step, ids, mask, choose, limit, is_finished)


def decode(
    capabilities: Capabilities,
    step: Step,
    ids: Tensor,
    mask: Tensor,
    adjust: Callable[[Tensor], Tensor],
    max_new_tokens: int,
    *criteria: Callable[..., Tensor],
) -> None:
    """Decodes greedily from what `adjust` makes of each step's fp32 logits (B, V), until `criteria` end every row."""
    base = base_model(capabilities.model)
    start = ids.shape[1] - int(mask.sum(1).max())  # columns of nothing but padding
    # Padding repeats a real token: an id that no prompt uses may have a NaN embedding, which a mask does not stop.
    ids, mask = ids.where(mask, ids[:, -1:])[:, start:], mask[:, start:]
    # RecurrentGemma keeps its state on its modules, and would take a prompt of one token for the last call's next.
    afresh: Switches = [
        (module, "conv1d_state", None) for module in all_modules(base) if "conv1d_state" in vars(module)
    ]
    with _without_cudnn_attention(), switched(afresh):
        type(base).generate(
            _front(base, step, ids.device),
            ids,
            attention_mask=mask.long(),
            generation_config=GenerationConfig(
                use_cache=True, do_sample=False, pad_token_id=int(ids[0, -1]), max_new_tokens=max_new_tokens
            ),
            logits_processor=LogitsProcessorList([lambda _, logits: adjust(logits)]),
            stopping_criteria=StoppingCriteriaList(criteria),
            synced_gpus=False,
        )


@contextmanager
def _without_cudnn_attention() -> Iterator[None]:
    """cuDNN plans its attention anew for each length, which takes longer than the step."""
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)


def _front(base: Any, step: Step, device: torch.device) -> Any:
    """A shallow copy of the model for `generate` to drive.

    On the model itself, `generate` would fill every unset option from the checkpoint's generation config, and
    would call the model from inside the wrappers that gather its weights.
    """
    front: Any = object.__new__(type(base))
    vars(front).update({**vars(base), **vars(nn.Module())})  # without the hooks, which `step` runs
    vars(front).update(
        _modules=base._modules,
        _parameters={"device": nn.Parameter(torch.empty(0, device=device))},  # sharded weights may rest elsewhere
        training=False,
        generation_config=GenerationConfig(),
        forward=functools.wraps(type(base).forward.__get__(base))(lambda **inputs: step(**inputs)),
    )
    return front
