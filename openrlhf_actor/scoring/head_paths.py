"""Calls the model so that its head does the least work that gives the right results."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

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
    inputs: list[Tensor] | None = [] if request.hidden_states else None

    if (reason := _why_full_logits(model, capabilities, request)) or head is None:
        logs.report(f"Head: full logits. Not the fused head: {reason}.")
        serves = inputs is not None or (head is not None and head.parameters_to_order())
        with head.serving(HeadRequest(inputs=inputs)) if head is not None and serves else nullcontext():
            output = model(**arguments)
        results = readout.from_logits(output["logits"].to(device).flatten(0, 1)[rows], labels)
        return output, _with_hidden_states(results, inputs, rows)

    if reason := head.why_cannot_fuse():
        logs.report(f"Head: logits of the scored rows. Not the fused head: {reason}.")
        with head.serving(HeadRequest(rows, inputs=inputs)):
            output = model(**arguments)
        return output, _with_hidden_states(readout.from_logits(output["logits"][0].to(device), labels), inputs)

    logs.report("Head: fused, with no logits.")
    transform: Any = capabilities.logit_transform

    def per_token(layer: Any, hidden: Tensor) -> HeadOutputs:
        results = readout.from_hidden(layer, hidden, labels, transform)
        return results | {"last_hidden_state": hidden} if request.hidden_states else results

    with watching_logits(wrappers(model)) as wanting, head.serving(HeadRequest(rows, per_token=per_token)):
        output = model(**arguments)
        capabilities.hooks_on_logits.update(wanting)
        return output, None if wanting else head.collect(output["logits"])


def _with_hidden_states(results: HeadOutputs, inputs: list[Tensor] | None, rows: Tensor | None = None) -> HeadOutputs:
    """Adds the output layer's input, at `rows` or all, to the results from its logits, if `inputs` were collected."""
    if inputs is None:
        return results
    if len(inputs) != 1:
        raise RuntimeError(
            f"The output layer was called {len(inputs)} times in one forward, so its input is unknown; "
            "remove any hook that calls it, or return_hidden_states=True."
        )
    hidden = inputs[0].flatten(0, 1)
    hidden = hidden if rows is None else hidden[rows.to(hidden.device)]
    # Engines start their backward at the model's output, so a loss on the hidden states alone must pass through it.
    nothing = next(values for values in results.values() if values.is_floating_point())[:0].sum()
    return results | {"last_hidden_state": hidden + nothing.to(hidden)}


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
