"""One forward from end to end: check, lay out, run the model, and restore the caller's shape."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import logs
from ..checks import check_tensor
from ..distributed.errors import together
from ..hf.unwrap import base_model
from ..layers import attention, moe
from ..layers.metadata import AttentionMetadata
from ..layout import Batch, Layout, read_batch
from ..layout.upload import upload
from ..prepare import Preparation
from ..probe import Capabilities
from . import head_paths, images
from .outputs import restore, restore_logits
from .request import ForwardRequest, Inputs


def forward(model: nn.Module, inputs: Inputs, request: ForwardRequest, preparation: Preparation) -> dict[str, Tensor]:
    """Runs `model` on a padded batch (B, S), and returns the results by name.

    Each result of `request.readout` is (B, S - 1, ...): column t is read at the real token before token t + 1, and is
    0 (-1 for integers) where that token is not scored. `logits` and `aux_loss` are there if asked for.
    """
    device = inputs.sequences.device if isinstance(inputs.sequences, Tensor) else torch.device("cpu")
    with preparation.reporting():
        capabilities, batch, mm_inputs = _check(model, inputs, request, preparation, device)
        layout, ring = request.lay_out(batch, capabilities), request.split_over
        arguments, metadata = _model_inputs(model, capabilities, request, layout, mm_inputs, device)
        with attention.packed_masks(capabilities.configs, metadata):
            output, per_token = head_paths.run(model, capabilities, request, layout, arguments)

    results = {name: restore(values.to(device), layout, ring) for name, values in per_token.items()}
    if request.logits:
        logits = output["logits"].to(device).flatten(0, 1).float()
        results["logits"] = restore_logits(logits, layout, ring, request.padded_logits)
    if request.aux_loss and capabilities.has_aux_loss:
        results["aux_loss"] = _aux_loss(output, capabilities, request, layout, device)
    return results


@torch.compiler.disable
def _check(
    model: nn.Module, inputs: Inputs, request: ForwardRequest, preparation: Preparation, device: torch.device
) -> tuple[Capabilities, Batch, dict[str, Any]]:
    """Reads the inputs. On a ring, every rank raises unless all have the same sound call."""
    ring = request.split_over
    with together(None if ring is None else ring.group, "forward", device) as exchange:
        check_tensor("sequences", inputs.sequences)
        mm_inputs = images.check_inputs(model, inputs.mm_inputs or {}, request.packing)
        capabilities = preparation.capabilities(model, device, request.packing)
        request.check(capabilities)
        batch = read_batch(*inputs[:4], capabilities.limits)
        if ring is not None:
            exchange.mine = [request.digest(batch, capabilities)]
    if differing := [rank for rank, digest in enumerate(exchange.everyone) if digest != exchange.everyone[0]]:
        raise ValueError(
            f"Ranks {differing} of ring_attn_group were called with another batch or other options than rank 0; "
            "give every rank of a ring the same sequences, masks, flags and temperature."
        )
    return capabilities, batch, mm_inputs


@torch.compiler.disable
def _model_inputs(
    model: nn.Module,
    capabilities: Capabilities,
    request: ForwardRequest,
    layout: Layout,
    mm_inputs: dict[str, Any],
    device: torch.device,
) -> tuple[dict[str, Any], AttentionMetadata | None]:
    """The model's keyword arguments, and the segments for its attention if that is this package's."""
    extra, base = images.lay_out(model, mm_inputs, layout, device), base_model(model)
    routed = request.aux_loss and capabilities.has_aux_loss
    arguments = {"input_ids": upload(layout.input_ids, device), "use_cache": False, "return_dict": True, **extra}
    if layout.position_ids is not None:
        arguments["position_ids"] = upload(layout.position_ids, device)
        arguments["attention_mask"] = torch.ones_like(arguments["input_ids"])  # or transformers builds a packed mask
    elif routed or extra:  # else no mask: padding is on the right, and a mask rules out the flash kernel
        arguments["attention_mask"] = upload(layout.multiplicity, device)
    if capabilities.has_aux_loss:
        arguments["output_router_logits"] = routed

    lengths = layout.batch.lengths
    capabilities.rope.start_call(int(lengths.min()) if len(lengths) else 0, int(lengths.max(initial=0)))
    if attention.is_installed(base) and not extra:
        return arguments, AttentionMetadata(layout.segments, device, request.attn_implementation, request.split_over)
    logs.report(
        f"Attention kernel: transformers' {base.config._attn_implementation!r}, on padded rows. "
        "Not a variable-length kernel, which skips the padding: that needs packing_samples=True."
    )
    return arguments, None


def _aux_loss(
    output: Any, capabilities: Capabilities, request: ForwardRequest, layout: Layout, device: torch.device
) -> Tensor:
    """The load-balancing loss of the whole batch."""
    loss, router_logits = output["aux_loss"], output.get("router_logits")
    if capabilities.aux_top_k and layout.segments.kv_indices is not None:  # tokens are shared, or on other ranks
        multiplicity = upload(layout.multiplicity, device)
        loss = moe.load_balancing_loss(router_logits, capabilities.aux_top_k, multiplicity, request.split_over)
    if router_logits:
        moe.warn_if_untrainable(capabilities.model, router_logits)
    return loss if len(layout.batch.tokens) else loss * 0  # a batch of padding has only a filler to route
