"""One call of `Actor.forward`: what it asks for, whether that is sound, and the layout that serves it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from ..checks import check_count, check_flag, check_positive
from ..distributed.group import Ring
from ..hf.structure import model_name
from ..layers import checkpointing
from ..layout import Batch, Layout, pack, pad
from ..probe import Capabilities


@dataclass(frozen=True)
class ForwardRequest:
    """Everything beside the batch that the ranks of a ring must have in common."""

    log_probs: bool
    entropy: bool
    output: bool
    logits: bool
    padded_logits: bool  # as (B, S, V), not in packed order
    packing: bool
    share: bool | None
    temperature: float
    max_saved_bytes: int

    def check(self, capabilities: Capabilities, ring: Ring | None) -> None:
        check_positive("temperature", self.temperature)
        check_count("max_saved_bytes", self.max_saved_bytes)
        check_flag("share_prefixes", self.share)
        if not self.output and not self.log_probs:
            raise ValueError("Nothing was asked for; pass action_mask, return_logprobs=True or return_output=True.")
        if not self.output and (self.entropy or self.logits):
            flag = "return_entropy" if self.entropy else "return_logits"
            raise ValueError(f"{flag}=True puts its result in the output; pass return_output=True as well.")
        if ring is not None and not self.packing:
            raise ValueError("ring_attn_group splits a packed batch; build the Actor with packing_samples=True.")
        if self._needs_own_aux_loss(capabilities) and (self.share or (ring is not None and ring.size > 1)):
            raise ValueError(
                f"{model_name(capabilities.model)} has an aux_loss that cannot be put together from shared or sharded "
                "tokens; drop share_prefixes=True and ring_attn_group, or return_output=True."
            )

    def lay_out(self, batch: Batch, capabilities: Capabilities, ring: Ring | None) -> Layout:
        if not self.packing:
            return pad(batch)
        share = None if self.share is None else bool(self.share)
        if share is None and (capabilities.has_active_dropout or self._needs_own_aux_loss(capabilities)):
            share = False  # copies of a prefix would draw one dropout mask, or count once in the loss
        if ring is None:
            return pack(batch, share=share)
        if self.logits and not self.padded_logits:  # the caller gets this rank's slice of plain order
            return pack(batch, rank=ring.rank, ranks=ring.size, zigzag=False)
        return pack(batch, share=share, rank=ring.rank, ranks=ring.size)

    def digest(self, batch: Batch, capabilities: Capabilities) -> bytes:
        recomputes = checkpointing.is_active(capabilities.model)
        return (
            batch.digest() + repr((self, capabilities.has_active_dropout, recomputes, torch.is_grad_enabled())).encode()
        )

    def _needs_own_aux_loss(self, capabilities: Capabilities) -> bool:
        return self.output and capabilities.has_aux_loss and capabilities.top_k is None


@contextmanager
def failing_together(ring: Ring | None, device: torch.device) -> Iterator[None]:
    """Tells the ring's other ranks about bad input on this one, so that they raise too instead of waiting."""
    try:
        yield
    except (TypeError, ValueError):
        if ring is not None:
            ring.agree(None, device)
        raise
