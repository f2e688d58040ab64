"""Runs a model on a layout, and puts the results back in the caller's shape."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..distributed.group import Ring
from ..hf.unwrap import base_model
from ..layers import lm_head
from ..layers.attention import is_installed, planned
from ..layers.moe import load_balancing_loss, warn_if_untrainable
from ..layout import Layout
from ..layout.upload import upload
from ..ops import logprobs_from_logits
from ..ops.attention.backends import choose_kernel
from ..ops.attention.segments import Plan
from ..probe import Capabilities
from . import images
from .outputs import ActorOutput
from .request import ForwardRequest


class HeadOutputs(NamedTuple):
    """This rank's results; None where not asked for."""

    scores: Tensor | None  # fp32 (2, M): log-probabilities and entropy of layout.rows
    logits: Tensor | None  # fp32 (N, V)
    aux_loss: Tensor | None  # of the whole batch


def run(
    model: nn.Module,
    capabilities: Capabilities,
    call: ForwardRequest,
    layout: Layout,
    ring: Ring | None,
    kernel: str | None,
    device: torch.device,
    mm_inputs: dict[str, Any],
) -> HeadOutputs:
    extra = images.lay_out(model, mm_inputs, layout, device)
    segmented = is_installed(base_model(model)) and not extra
    plan = Plan(layout.segments, choose_kernel(kernel), ring) if segmented else None
    balanced = call.output and capabilities.has_aux_loss
    inputs = {"input_ids": upload(layout.input_ids, device), "use_cache": False, "return_dict": True, **extra}
    if layout.position_ids is not None:
        inputs["position_ids"] = upload(layout.position_ids, device)
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])  # or transformers builds a packed mask itself
    elif balanced or extra:  # else no mask: padding is on the right, and a mask rules out the flash kernel
        inputs["attention_mask"] = upload(layout.multiplicity, device)
    if capabilities.has_aux_loss:
        inputs["output_router_logits"] = balanced

    lengths = layout.batch.lengths
    capabilities.rope.start_call(int(lengths.min()) if len(lengths) else 0, int(lengths.max(initial=0)))
    with planned(capabilities.configs, plan):
        output, scores = _score(model, inputs, layout, None if call.logits else capabilities.logit_transform, call)

    aux_loss = output["aux_loss"] if balanced else None
    if balanced and plan is not None and capabilities.top_k and layout.segments.kv_indices is not None:
        aux_loss = load_balancing_loss(
            output["router_logits"], capabilities.top_k, upload(layout.multiplicity, device), plan.ring
        )
    if aux_loss is not None and not len(lengths):  # it would be a filler's
        aux_loss = aux_loss * 0
    if balanced and output.get("router_logits"):
        warn_if_untrainable(capabilities.model, output["router_logits"])
    return HeadOutputs(scores, output["logits"].to(device).flatten(0, 1).float() if call.logits else None, aux_loss)


def _score(
    model: nn.Module, inputs: dict[str, Any], layout: Layout, post: lm_head.LogitTransform | None, call: ForwardRequest
) -> tuple[Any, Tensor | None]:
    """The model's output and the rows' scores, by the cheapest way that the model allows."""
    device, layer = inputs["input_ids"].device, lm_head.output_layer(model)
    rows, labels = upload(layout.rows, device), torch.from_numpy(layout.labels)
    if layer is None or post is None:
        output = model(**inputs)
        if not (call.log_probs or call.entropy):
            return output, None
        logits = output["logits"].to(device).flatten(0, 1)[rows]
    elif lm_head.is_fusable(layer):
        with lm_head.on_rows(layer, rows):
            output = lm_head.fused(model, inputs, layer, labels, post, call.temperature, call.max_saved_bytes)
        return output, output["logits"].to(device)
    else:
        with lm_head.on_rows(layer, rows):
            output = model(**inputs)
        logits = output["logits"][0].to(device)
    pair: Any = logprobs_from_logits(logits, labels, temperature=call.temperature, return_entropy=True)
    return output, torch.stack(pair)


def restore(
    computed: HeadOutputs, call: ForwardRequest, layout: Layout, ring: Ring | None
) -> tuple[Tensor | None, ActorOutput]:
    """Log-probabilities (B, S - 1), and the output."""
    log_probs, output = None, ActorOutput()
    if computed.scores is not None:
        log_probs, entropy = _batch_scores(computed.scores, layout, ring)
        if call.entropy:
            output["entropy"] = entropy
    if computed.logits is not None:
        output["logits"] = (_batch_logits if call.padded_logits else _packed_logits)(computed.logits, layout, ring)
    if computed.aux_loss is not None:
        output["aux_loss"] = computed.aux_loss
    return log_probs, output


def _batch_scores(scores: Tensor, layout: Layout, ring: Ring | None) -> list[Tensor]:
    """This rank's (2, M) to two of the batch's (B, S - 1), with zeros where nothing was scored."""
    rows, width = layout.batch.shape
    by_row = scores.T
    if ring is not None:
        by_row = ring.gather(pad(by_row, (0, 0, 0, layout.row_capacity - len(by_row))))
    found = by_row[upload(layout.results, scores.device)].T
    columns = upload(layout.batch.columns, scores.device)
    # Two tensors, not two views of one, so that the caller may edit either in place.
    return [scores.new_zeros(rows * (width - 1)).index_copy(0, columns, row).view(rows, width - 1) for row in found]


def _batch_logits(logits: Tensor, layout: Layout, ring: Ring | None) -> Tensor:
    """This rank's (N, V) to the batch's (B, S, V), with zeros at padding."""
    (rows, width), device = layout.batch.shape, logits.device
    if ring is not None:
        logits = ring.gather(logits)
    placed = logits.new_zeros(rows * width, logits.shape[1])
    placed[upload(layout.batch.batch_index, device)] = logits[upload(layout.packed_index, device)]
    return placed.view(rows, width, -1)


def _packed_logits(logits: Tensor, layout: Layout, ring: Ring | None) -> Tensor:
    """(1, T, V) in plain order; on a ring, this rank's equal slice of that, with zeros past the end."""
    if ring is not None:
        real = int(layout.multiplicity.sum())
        return pad(logits[:real], (0, 0, 0, -(-len(layout.packed_index) // ring.size) - real))[None]
    if layout.segments.kv_indices is not None:
        return logits[upload(layout.packed_index, logits.device)][None]
    return logits[None, : len(layout.packed_index)]
