"""Checks a forward's inputs and lays them out as a call of the model, on all ranks alike."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import layout as layouts
from .. import logs
from ..checks import check_tensor
from ..distributed.errors import together
from ..distributed.sharding import Sharding, check_engine
from ..hf.hooks import user_hooks
from ..hf.placeholders import Disguised
from ..hf.unwrap import base_model, wrappers
from ..layers import attention
from ..layers.metadata import AttentionMetadata
from ..layout import Layout, read_batch
from ..layout.upload import upload
from ..prepare import Preparation
from ..probe import Capabilities
from ..vision import inputs as images
from ..vision.packed import PackedImages, Selection
from . import mixed_media
from .request import ForwardRequest, Inputs
from .token_inputs import TokenInputs

# FlashAttention-2's backward addresses the queries' gradient with 32 bits. Past this it writes to other memory.
_MOST_QUERY_ELEMENTS = 2**31 - 1
_ROW_BLOCK = 128  # it rounds the rows of a padded batch up to this


class Call(NamedTuple):
    """A call of the model, ready to be made."""

    capabilities: Capabilities
    layout: Layout
    arguments: dict[str, Any]
    metadata: AttentionMetadata | None  # None: the attention is transformers' own
    disguised: Disguised | None
    selection: Selection | None  # with packed images
    token_inputs: TokenInputs = TokenInputs({}, None, None)
    hooked_groups: Sequence[Any] = ()  # in which some rank has a hook on the model, which may ask for a second call


@torch.compiler.disable
def agree_on_call(
    model: nn.Module,
    inputs: Inputs,
    request: ForwardRequest,
    preparation: Preparation,
    sharding: Sharding,
    device: torch.device,
) -> Call:
    """Checks the inputs and lays them out. The ranks that share the weights or the ring all return, or all raise."""
    hooked = bool(user_hooks(wrappers(model)))
    # With sharded weights the probe is collective, so it comes before anything that may fail.
    probed = None if sharding.group is None else preparation.capabilities(model, sharding, device, request.packing)
    with together(sharding.group, "forward", device) as shards:
        ring = request.ring
        ring_group = None if ring is None else ring.group
        with together(ring_group, "a ring's forward", device) as peers:
            check_engine(model)
            check_tensor("sequences", inputs.sequences)
            media = images.check_inputs(model, inputs.mm_inputs or {}, request.packing)
            capabilities = probed or preparation.capabilities(model, sharding, device, request.packing)
            request.check(capabilities)
            batch = read_batch(*inputs[:5], limits=capabilities.limits)
            batch = batch.at_last_tokens() if request.last_tokens else batch
            token_inputs = TokenInputs.read(inputs, request, batch, capabilities)
            batch = token_inputs.distinguish(batch) if request.packing else batch
            has_actions, packed = inputs.action_mask is not None, None
            if media and request.packing:
                packed = PackedImages.read(capabilities, media, batch, has_actions, request.share, ring)
                batch = packed.distinguish(batch)
            layout = request.lay_out(batch, capabilities)
            _check_size(layout, request.packing, capabilities.query_width)
            call = _make_call(model, capabilities, request, layout, packed or media or None, has_actions, device)
            if ring is not None:
                peers.mine = request.digest(batch, capabilities) ^ (packed.digest() if packed else 0), hooked
        if differing := [rank for rank, told in enumerate(peers.everyone) if told[:1] != peers.everyone[0][:1]]:
            raise ValueError(
                f"Ranks {differing} of ring_attn_group were called with another batch or other options than rank 0; "
                "give every rank of a ring the same sequences, masks, images, flags, temperature and adapter."
            )
        shards.mine = images.encoder_runs(media), layout.input_ids.size, request.teacher is not None, hooked

    if len({has_teacher for _, _, has_teacher, _ in shards.everyone}) > 1:
        raise ValueError("Only some ranks of a sharded Actor passed a teacher; pass one on every rank, or on none.")
    if request.packing:
        if any(runs for runs, *_ in shards.everyone) and not all(runs for runs, *_ in shards.everyone):
            with together(sharding.group, "forward", device):
                if packed is None:
                    call = _make_call(
                        model, capabilities, request, layout, PackedImages.none(model), has_actions, device
                    )
    elif (
        source := mixed_media.find_source(model, shards.everyone, request.needs_own_aux_loss(capabilities))
    ) is not None:
        borrowed = mixed_media.broadcast(model, call.arguments, source, sharding.group, device)
        with together(sharding.group, "forward", device):
            if not images.encoder_runs(media):
                layout = layouts.pad(batch, min_width=borrowed["input_ids"].shape[1])
                call = _make_call(model, capabilities, request, layout, media, has_actions, device)
                call = call._replace(arguments=mixed_media.with_rows(call.arguments, borrowed, device))
    groups = (ring_group, peers), (sharding.group, shards)
    hooked_groups = [g for g, told in groups if g is not None and any(n[-1] for n in told.everyone)]
    return call._replace(token_inputs=token_inputs, hooked_groups=hooked_groups)


def _check_size(layout: Layout, packing: bool, query_width: int) -> None:
    rows, length = layout.input_ids.shape
    tokens = length if packing else rows * -(-length // _ROW_BLOCK) * _ROW_BLOCK
    if tokens * query_width > _MOST_QUERY_ELEMENTS and torch.is_grad_enabled():
        padding = "" if packing else f", with each row padded to a multiple of {_ROW_BLOCK}"
        fix = "use more ranks in ring_attn_group" if packing else "build the Actor with packing_samples=True"
        raise ValueError(
            f"sequences gives this rank {tokens:,} tokens to compute{padding}, and attention's backward can address at "
            f"most {_MOST_QUERY_ELEMENTS // query_width:,} of this model's. Pass fewer rows, {fix}, or score under "
            "torch.no_grad()."
        )


def _make_call(
    model: nn.Module,
    capabilities: Capabilities,
    request: ForwardRequest,
    layout: Layout,
    media: PackedImages | dict[str, Any] | None,
    has_actions: bool,
    device: torch.device,
) -> Call:
    base, routed = base_model(model), request.aux_loss and capabilities.has_aux_loss
    disguised = selection = spans = None
    if media is None:
        arguments = {"input_ids": upload(layout.input_ids, device)}
    elif isinstance(media, PackedImages):
        arguments, disguised, selection = media.lay_out(capabilities, layout, request.ring, device)
        spans = media.bidirectional_spans(layout)
    else:
        arguments, disguised = images.lay_out(capabilities, media, layout, has_actions, device)
    if layout.position_ids is None:
        if routed or media is not None:  # else no mask: padding is on the right, and a mask rules out the flash kernel
            arguments["attention_mask"] = upload(layout.multiplicity, device)
    elif media is None:
        arguments["position_ids"] = upload(layout.position_ids, device)
        arguments["attention_mask"] = torch.ones_like(arguments["input_ids"])  # or transformers builds a packed mask
    flags = {"use_cache": False, "return_dict": True}
    if capabilities.has_aux_loss:
        flags["output_router_logits"] = routed

    lengths, metadata = layout.batch.lengths, None
    capabilities.rope.start_call(int(lengths.min()) if len(lengths) else 0, int(lengths.max(initial=0)))
    if attention.is_installed(base) and not isinstance(media, dict):
        metadata = AttentionMetadata(layout.segments, device, request.attn_implementation, request.ring, spans)
    else:
        logs.report(
            f"Attention kernel: transformers' {base.config._attn_implementation!r}, on padded rows. "
            "Not a variable-length kernel, which skips the padding: that needs packing_samples=True."
        )
    return Call(capabilities, layout, {**arguments, **flags}, metadata, disguised, selection)
