"""TRL's tree-packed forward, as its asynchronous GRPO trainer makes it."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from flash_attn.cute import interface
from torch import Tensor, nn
from trl.trainer import async_grpo_trainer as trl
from trl.trainer.utils import add_fused_lm_head

from .actors import with_liger
from .workloads import Batch


def _flash_attn_4(*args: Any, window_size: Any, **kwargs: Any) -> Any:
    return interface.flash_attn_varlen_func(*args, **kwargs)


class TreePacked(nn.Module):
    """Takes a padded batch as an Actor does. Each batch is packed once, outside the timing, as a collator would.

    Its attention is flash-attn 4, in the place of the version 3 that it would download. It also gets Liger's layers,
    which that trainer does not offer.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        trl._flash_attn = lambda: SimpleNamespace(flash_attn_varlen_func=_flash_attn_4)
        trl.register_tree_attention()
        self.model = with_liger(model).train()
        self.model.set_attn_implementation(trl.TREE_ATTENTION)
        self.model.gradient_checkpointing_enable({"use_reentrant": False})
        add_fused_lm_head(self.model, outputs=("log_probs", "entropy"))

    def collate(self, batch: Batch) -> None:
        row, prompt = trl.TreeRow(), batch.sequences.shape[1] - batch.action_mask.shape[1]
        for ids, length in zip(batch.sequences.cpu().numpy(), batch.attention_mask.sum(1).tolist(), strict=True):
            nothing = np.zeros((length, 0), dtype=np.int64)
            row.add(
                {"input_ids": ids[:length], "completion_mask": np.arange(length) >= prompt, "group_id": 0}
                | {"sampler_ids": nothing, "sampler_log_probs": nothing, "sampling_mask": nothing.ravel()}
                | {"sampling_mask_counts": nothing.sum(1), "old_log_probs": np.zeros(length), "advantage": 0.0}
            )
        self.row = {name: value[None].to(batch.sequences.device) for name, value in row.pack().items()}

    def forward(self, sequences: Tensor, action_mask: Tensor, attention_mask: Tensor, **options: Any) -> Any:
        inputs = {name: self.row[name] for name in ("input_ids", "position_ids", "shift_labels")}
        output = self.model(**inputs, fused_lm_head=True, **trl.unpad_tree(self.row))
        scored = output.log_probs.flatten()[self.row["token_index"][0]]
        log_probs = torch.zeros_like(action_mask, dtype=scored.dtype).masked_scatter(action_mask, scored)
        return (log_probs, output) if options.get("return_output") else log_probs
