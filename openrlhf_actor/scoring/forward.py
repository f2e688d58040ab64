"""One forward from end to end: check, lay out, run the model, and restore the caller's shape."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..distributed.errors import share, together
from ..distributed.sharding import Sharding
from ..hf.placeholders import embedding_true_ids
from ..hf.unwrap import base_model
from ..layers import attention, checkpointing, moe
from ..layers.lm_head import HeadOutputs
from ..layout.upload import upload
from ..ops.logprobs import Head
from ..prepare import Preparation, compute_device
from ..vision import placeholders
from ..vision.packed import selecting
from . import head_paths
from .call import Call, agree_on_call
from .outputs import by_scored_token, restore, restore_logits, restore_tokens
from .readouts import LogProbReadout, TeacherReadout
from .request import ForwardRequest, Inputs, Teacher
from .token_inputs import for_rows, for_tokens


def forward(model: nn.Module, inputs: Inputs, request: ForwardRequest, preparation: Preparation) -> dict[str, Tensor]:
    """Runs `model` on a padded batch (B, S), and returns the results by name, on the device of the batch.

    Each result of `request.readout` is (B, S - 1, ...): column t is read at the real token before token t + 1, and is
    0 (-1 for integers) where that token is not scored. `logits`, `aux_loss` and `routed_experts` are there if
    asked for.
    """
    with preparation.calling(model) as sharding:
        device = compute_device(model, sharding, inputs.sequences)
        call = agree_on_call(model, inputs, request, preparation, sharding, device)
        request = _with_row_inputs(request, inputs, call, sharding, device)
        with (
            attention.packed_masks(call.capabilities.configs, call.metadata),
            embedding_true_ids(model, call.disguised),
            selecting(model, call.selection),
            placeholders.explaining_a_mismatch(),
        ):
            output, per_token, experts = _run(model, call, request, device)

    if isinstance(request.readout, TeacherReadout) and request.ring is not None:
        _check_same_path(request.readout.head, request.ring.group, device)
    place = restore if request.student_vocabulary is None else by_scored_token
    results = {name: place(values.to(device), call.layout, request.ring) for name, values in per_token.items()}
    if request.routed_experts:
        routes = torch.stack([layer.to(device, torch.int32) for layer in experts], 1)
        results["routed_experts"] = restore_tokens(routes, call.layout, request.ring)
    if request.logits:
        logits = output["logits"].to(device).flatten(0, 1).float()
        results["logits"] = restore_logits(logits, call.layout, request.ring, request.padded_logits)
    if request.aux_loss and call.capabilities.has_aux_loss:
        results["aux_loss"] = _aux_loss(output, call, request, device)
    preparation.note_backward_of(results.values())
    return {name: values.to(inputs.sequences.device) for name, values in results.items()}


@torch.compiler.disable
def _with_row_inputs(
    request: ForwardRequest, inputs: Inputs, call: Call, sharding: Sharding, device: torch.device
) -> ForwardRequest:
    """Gives the request's readout the ids and the teacher's head for this rank's rows."""
    readout, head_ids, teacher = request.readout, call.token_inputs.head_ids, None
    if not isinstance(readout, LogProbReadout) or (not head_ids and not readout.top_k and request.teacher is None):
        return request
    if request.teacher is not None:
        with together(sharding.group, "forward", device), torch.no_grad():
            teacher = _run_teacher(request.teacher, inputs, request.ring_attn_group, call.capabilities.limits.labels)
        teacher = teacher._replace(hidden=for_rows(teacher.hidden.to(device), call.layout, request.ring))
    head_ids = {name: for_rows(ids, call.layout, request.ring) for name, ids in head_ids.items()}
    vocab_size = call.capabilities.limits.labels or 0
    return replace(request, readout=replace(readout, head_ids=head_ids, teacher=teacher, vocab_size=vocab_size))


def _run_teacher(teacher: Teacher, inputs: Inputs, ring_attn_group: Any, vocab_size: int | None) -> Head:
    """Returns the teacher's head, with its input for each scored token of the batch."""
    readout = TeacherReadout(teacher.temperature, sharded=Sharding.of(teacher.model) != Sharding())
    request = ForwardRequest(
        readout,
        packing=teacher.packing,
        share=teacher.share,
        attn_implementation=teacher.attn_implementation,
        ring_attn_group=ring_attn_group if teacher.packing else None,
        student_vocabulary=vocab_size,
    )
    inputs = inputs._replace(score_ids=None, support_ids=None, routed_experts=None)
    hidden = forward(teacher.model, inputs, request, teacher.preparation)["hidden"]
    return readout.head._replace(hidden=hidden)


def _check_same_path(teacher: Head, group: Any, device: torch.device) -> None:
    """Raises if a ring is about to join some ranks' logits with the others' hidden states."""
    if len({fused for [fused] in share(group, "a ring's teacher", device, [teacher.weight is not None])}) > 1:
        raise ValueError(
            "The teacher's head is fused on only some ranks of ring_attn_group, as when a hook reads its logits on "
            "the others; register the same hooks on every rank."
        )


@contextmanager
def _routing(call: Call, request: ForwardRequest, device: torch.device) -> Iterator[list[Tensor]]:
    """Replays the call's routes, if it has any. Yields a list that receives each router's experts, if they matter."""
    _, routers, routes = call.token_inputs
    if routers is None:
        yield []
        return
    with ExitStack() as stack:
        if routes is not None:
            checkpointing.adopt(base_model(call.capabilities.model))  # in case it was turned on through transformers
            tokens = len(call.arguments["input_ids"]) * call.layout.input_ids.shape[1]  # with any borrowed rows
            routes = for_tokens(routes, call.layout, request.ring, tokens)
            stack.enter_context(routers.replaying(routes.to(device)))
        yield stack.enter_context(routers.recording())


def _run(
    model: nn.Module, call: Call, request: ForwardRequest, device: torch.device
) -> tuple[Any, HeadOutputs, list[Tensor]]:
    """Calls the model; again, on all ranks that must keep in step, if a hook on one turns out to need the logits."""
    with _routing(call, request, device) as experts:
        output, per_token = head_paths.run(model, call.capabilities, request, call.layout, call.arguments)
    again = per_token is None
    for group in call.hooked_groups:
        again = any(wanted for [wanted] in share(group, "forward", device, [again]))
    if per_token is not None and not again:
        return output, per_token, experts
    del output, per_token
    return _run(model, call, request, device)


def _aux_loss(output: Any, call: Call, request: ForwardRequest, device: torch.device) -> Tensor:
    """The load-balancing loss of the whole batch."""
    loss, router_logits, layout = output["aux_loss"], output.get("router_logits"), call.layout
    borrowed_rows = len(call.arguments["input_ids"]) - len(layout.input_ids)
    # The model's own loss counts a shared token once, and knows nothing of other ranks or of borrowed rows.
    if call.capabilities.aux_top_k and (layout.segments.kv_indices is not None or borrowed_rows):
        multiplicity = pad(upload(layout.multiplicity, device), (0, 0, 0, borrowed_rows))
        loss = moe.load_balancing_loss(router_logits, call.capabilities.aux_top_k, multiplicity, request.ring)
    if router_logits:
        moe.warn_if_untrainable(call.capabilities.model, router_logits)
    return loss if len(layout.batch.tokens) else loss * 0  # a batch of padding has only a filler to route
