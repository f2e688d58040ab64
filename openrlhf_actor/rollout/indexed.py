"""Qwen4's indexed attention on a wave's cache, in plain PyTorch.

An indexer pools the keys of each group of a few tokens, and a query attends to the groups that score highest. The
layer's own code does that, and is given a stand-in for transformers' cache. It fills two `LayerCache`s. The second
holds the indexer's input at each token, and the pooled key of a group at that group's last token.
"""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.attention.mixers import is_indexed
from ..layers.metadata import AttentionMetadata
from ..layers.rebind import rebound
from ..layers.switches import all_modules
from ..ops.attention import Options, dense_attention
from ..ops.attention.decode import POSITION, slots_of


def indexed_modules(root: nn.Module) -> list[Any]:
    return [module for module in all_modules(root) if is_indexed(module)]


def scratch_bytes(root: nn.Module, prompt: int, new_tokens: int) -> tuple[int, int]:
    """What one such layer needs beyond any other: for each token of a prefill, and for each row of a decode step."""
    if not (modules := indexed_modules(root)):
        return 0, 0
    config = modules[0].config
    group, heads, length = config.indexer_compress_ratio, config.indexer_n_heads, prompt + new_tokens
    for_each_key = 12 * heads // group + 16  # scores in fp32, masks and indices
    selected = config.indexer_budget + group
    pooled = length * (for_each_key + 8 * config.indexer_head_dim // group)
    gathered = 16 * config.num_key_value_heads * modules[0].head_dim + 16 * config.num_attention_heads
    return prompt * for_each_key + 32 * selected, pooled + selected * gathered


class PromptWriter:
    """The stand-in while whole prompts run, one in a row. It gives `store` two tensors by packed token at a time."""

    def __init__(self, metadata: AttentionMetadata, store: Callable[[Tensor, Tensor], None]) -> None:
        self._metadata, self._store = metadata, store

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self._write(keys.transpose(1, 2), values.transpose(1, 2))
        return keys, values

    def get_compression_tail(self, layer_idx: int) -> None:
        return None

    def update_compressed_states(self, pooled: Tensor, *_: Any, groups: Tensor, **__: Any) -> Tensor:
        self._write(groups.flatten(1, 2), pooled.repeat_interleave(groups.shape[2], 1))
        return pooled

    def _write(self, *by_row: Tensor) -> None:
        longest, tokens = self._metadata.rows.shape[1], len(self._metadata.row_places)
        self._store(*(self._metadata.from_rows(tensor[:, :longest], tokens) for tensor in by_row))


class IndexedStep:
    """The stand-in for one new token in each row. Its sizes follow `longest`, so a CUDA graph can replay it."""

    def __init__(self, module: Any, attended: Any, indexed: Any, spans: Tensor, longest: int) -> None:
        """`attended` and `indexed` are the layer's two `LayerCache`s. No row ever has more than `longest` tokens."""
        self._module, self._attended, self._indexed = module, attended, indexed
        self._spans, self._longest, self._group = spans, longest, module.config.indexer_compress_ratio
        self._position = spans[:, POSITION, None]
        self._slot = slots_of(spans, self._position)[:, 0]

    def run(self, hidden: Tensor, position_embeddings: tuple[Tensor, ...], **kwargs: Any) -> tuple[Tensor, None]:
        """The layer's `forward` of the packed row (1, B, H)."""
        # The mask counts the tokens so far, in rows that are padded on the left.
        counts = (self._position + 1 + self._range(self._longest + 1) - self._longest).clamp(min=0)
        embeddings = tuple(tensor.transpose(0, 1) for tensor in position_embeddings)
        kwargs |= {"attention_mask": counts, "cache": self, "step": self}
        out, _ = _copy_of(type(self._module).forward)(self._module, hidden.transpose(0, 1), embeddings, **kwargs)
        return out.transpose(0, 1), None

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self._write(self._attended, keys[:, :, 0], values[:, :, 0])
        return keys, values

    def get_compression_tail(self, layer_idx: int) -> Tensor:
        """(B, group, ...) the indexer's inputs in the group that the new token joins, and zeros after them."""
        positions = self._position - self._position % self._group + self._range(self._group)
        return self._read(self._indexed.keys, positions).masked_fill((positions >= self._position)[..., None], 0)

    def update_compressed_states(self, pooled: Tensor, *_: Any, groups: Tensor, **__: Any) -> Tensor:
        """(B, groups, D) every pooled key. The indexer ignores those of groups that are not complete."""
        newest = groups[self._range(len(groups)), 0, self._position[:, 0] % self._group]
        self._write(self._indexed, newest, pooled[:, 0])
        ends = (self._range(-(-self._longest // self._group)) + 1) * self._group - 1
        return self._read(self._indexed.values, ends)

    def attend(self, query: Tensor, indices: Tensor, scale: float) -> Tensor:
        """(B, 1, Hq, Dv), over the mask's columns `indices` (B, 1, K), where -1 is none."""
        positions = indices[:, 0] + self._position + 1 - self._longest
        keys, values = (self._read(t, positions).transpose(1, 2) for t in (self._attended.keys, self._attended.values))
        out = dense_attention(query, keys, values, indices[:, None] >= 0, Options(scale, None, None), None)
        return out.to(values.dtype).transpose(1, 2)

    def _range(self, stop: int) -> Tensor:
        return torch.arange(stop, device=self._spans.device)

    def _read(self, by_slot: Tensor, positions: Tensor) -> Tensor:
        """A position outside the row gives the nearest inside: an unwritten slot may hold a NaN."""
        return by_slot[slots_of(self._spans, positions.minimum(self._position).clamp(min=0))]

    def _write(self, layer: Any, keys: Tensor, values: Tensor) -> None:
        layer.keys.index_copy_(0, self._slot, keys)
        layer.values.index_copy_(0, self._slot, values)


def _attention(
    module: Any, query: Tensor, *_: Any, step: IndexedStep, indices: Tensor, scaling: float, **__: Any
) -> Any:
    return step.attend(query, indices, scaling), None


@cache
def _copy_of(forward: Any) -> Any:
    """The layer's code, with an attention that reads only the chosen keys and so needs no mask."""
    interfaces = SimpleNamespace(get_interface=lambda *_: _attention)
    replacements = {"ALL_ATTENTION_FUNCTIONS": interfaces, "build_attention_mask_from_topk": lambda *_, **__: None}
    return rebound(forward, replacements)
