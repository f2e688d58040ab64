"""One forward: its inputs, what it asks for, whether that is sound, and the layout that serves it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..checks import check_flag
from ..distributed.group import Ring
from ..hf.structure import model_name
from ..layers import checkpointing, lora
from ..layout import Batch, Layout, pack, pad
from ..prepare import Preparation
from ..probe import Capabilities
from .readouts import Readout


class Inputs(NamedTuple):
    """A padded batch as the caller gave it, not yet checked."""

    sequences: Tensor
    attention_mask: Tensor | None = None
    action_mask: Tensor | None = None
    packed_seq_lens: Sequence[int] | Tensor | None = None
    position_ids: Tensor | None = None
    mm_inputs: dict[str, Any] | None = None
    score_ids: Tensor | None = None
    support_ids: Tensor | None = None
    routed_experts: Tensor | None = None


@dataclass(frozen=True)
class Teacher:
    """A second model that reads the same batch, with its own settings."""

    model: nn.Module = field(repr=False)
    preparation: Preparation = field(repr=False)
    temperature: float
    packing: bool
    share: bool | None
    attn_implementation: str | None = field(repr=False)


@dataclass(frozen=True)
class ForwardRequest:
    """Everything about a forward beside its batch. The ranks of a ring must agree on all that `repr` shows."""

    readout: Readout | None  # None: no per-token results
    logits: bool = False
    padded_logits: bool = True  # as (B, S, V), not in packed order
    aux_loss: bool = False  # if the model has one
    packing: bool = False
    share: bool | None = None
    attn_implementation: str | None = field(default=None, repr=False)
    ring_attn_group: Any = field(default=None, repr=False)
    last_tokens: bool = False  # read each sample's last token, and no other, into results (B, S, ...)
    hidden_states: bool = False  # add `last_hidden_state` to the readout's results
    routed_experts: bool = False
    teacher: Teacher | None = None  # for a `LogProbReadout`
    student_vocabulary: int | None = None  # in a teacher's own request. Its results are (scored tokens, ...).
    refusal: str | None = None  # what is wrong with the caller's own flags; raised on every rank, as other errors are

    def check(self, capabilities: Capabilities) -> None:
        if self.readout is not None:
            self.readout.check()
        check_flag("share_prefixes", self.share)
        if self.refusal is not None:
            raise ValueError(self.refusal)
        vocab_size = capabilities.limits.labels
        if vocab_size is not None and (top_k := getattr(self.readout, "top_k", None) or 0) > vocab_size:
            raise ValueError(f"return_top_k={top_k}, but the model has {vocab_size} tokens; pass at most that.")
        if self.student_vocabulary not in (None, vocab_size):
            raise ValueError(
                f"teacher has a vocabulary of {vocab_size} and this Actor one of {self.student_vocabulary}; use models "
                "with one tokenizer. If they differ only in padding, call resize_token_embeddings on the teacher."
            )
        if self.ring_attn_group is not None and not self.packing:
            raise ValueError("ring_attn_group splits a packed batch; build the Actor with packing_samples=True.")
        if self.needs_own_aux_loss(capabilities) and (self.share or self.ring is not None):
            raise ValueError(
                f"{model_name(capabilities.model)} has an aux_loss that cannot be put together from shared or sharded "
                "tokens; drop share_prefixes=True and ring_attn_group, or return_output=True."
            )

    @property
    def ring(self) -> Ring | None:
        """The ring, if it has more than one rank."""
        ring = None if self.ring_attn_group is None else Ring.of(self.ring_attn_group)
        return ring if ring is not None and ring.size > 1 else None

    def lay_out(self, batch: Batch, capabilities: Capabilities) -> Layout:
        if not self.packing:
            return pad(batch)
        share = None if self.share is None else bool(self.share)
        if share is None and (capabilities.has_active_dropout or self.needs_own_aux_loss(capabilities)):
            share = False  # copies of a prefix would draw one dropout mask, or count once in the loss
        if (ring := self.ring) is None:
            return pack(batch, share=share)
        if self.logits and not self.padded_logits:  # the caller gets this rank's slice of plain order
            return pack(batch, rank=ring.rank, ranks=ring.size, zigzag=False)
        return pack(batch, share=share, rank=ring.rank, ranks=ring.size)

    def digest(self, batch: Batch, capabilities: Capabilities) -> int:
        """A hash of all that decides a ring's layout and collectives."""
        model = capabilities.model
        modes = capabilities.has_active_dropout, checkpointing.is_active(model), torch.is_grad_enabled()
        described = repr((self, modes, lora.adapter_state(model))).encode()
        return int.from_bytes(hashlib.sha256(batch.digest() + described).digest()[:7], "little")

    def needs_own_aux_loss(self, capabilities: Capabilities) -> bool:
        """Whether the loss is asked for, and only the model knows its formula."""
        return self.aux_loss and capabilities.has_aux_loss and capabilities.aux_top_k is None
