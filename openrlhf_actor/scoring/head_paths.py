"""Calls the model so that its head does the least work that gives the right results."""

from functools import partial
from typing import Any

import torch
from torch import nn

from .. import logs
from ..hf.hooks import user_hooks, watching_logits
from ..hf.unwrap import wrappers
from ..layers import lm_head
from ..layers.lm_head import HeadOutputs, HeadRequest
from ..layout import Layout
from ..layout.upload import upload
from ..probe import Capabilities
from .request import ForwardRequest


def run(
    model: nn.Module, capabilities: Capabilities, request: ForwardRequest, layout: Layout, arguments: dict[str, Any]
) -> tuple[Any, HeadOutputs | None]:
    """Returns the model's output, and the readout's results for `layout.rows`.

    The paths are, cheapest first: fused, with no logits; the logits of the scored rows; the model's full logits.
    There are no results if a hook on the model turns out to need the logits; the next call builds them.
    """
    if (readout := request.readout) is None:
        logs.report("Head: full logits. Not the fused head: the logits were asked for.")
        return model(**arguments), {}
    device = arguments["input_ids"].device
    rows, labels = upload(layout.rows, device), torch.from_numpy(layout.labels)
    head = lm_head.install(model)

    if (reason := _why_full_logits(model, capabilities, request)) or head is None:
        logs.report(f"Head: full logits. Not the fused head: {reason}.")
        output = model(**arguments)
        return output, readout.from_logits(output["logits"].to(device).flatten(0, 1)[rows], labels)

    if reason := head.why_cannot_fuse():
        logs.report(f"Head: logits of the scored rows. Not the fused head: {reason}.")
        with head.serving(HeadRequest(rows)):
            output = model(**arguments)
        return output, readout.from_logits(output["logits"][0].to(device), labels)

    logs.report("Head: fused, with no logits.")
    transform: Any = capabilities.logit_transform
    fused = HeadRequest(rows, per_token=partial(readout.from_hidden, labels=labels, transform=transform))
    with watching_logits(wrappers(model)) as wanting, head.serving(fused):
        output = model(**arguments)
        capabilities.hooks_on_logits.update(wanting)
        return output, None if wanting else head.collect(output["logits"])


@torch.compiler.disable
def _why_full_logits(model: nn.Module, capabilities: Capabilities, request: ForwardRequest) -> str | None:
    if request.logits:
        return "the logits were asked for"
    if capabilities.logit_transform is None:
        return "the model, or a wrapper around it, does more to its output layer's result than scale and cap it"
    if user_hooks(capabilities.head_modules):
        return "a hook on the output layer expects logits"
    if capabilities.hooks_on_logits & user_hooks(wrappers(model)):
        return "a hook on the model uses the logits"
    return None
