"""Runs a long batch through an MLP, or through fused experts, one tile of tokens at a time."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .. import logs
from ..distributed.sharding import without_fsdp
from ..hf.hooks import has_global_hooks, has_hooks
from ..hf.structure import expert_blocks
from .memory import is_long, tile_tokens
from .on_module import OnModule, add_forward, remove_forward
from .recompute import ReplayingCheckpoint
from .switches import all_modules


class TiledForward(OnModule):
    """A `forward` that holds the activations of one tile at a time, and computes each tile again in backward."""

    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        forward = partial(type(module).forward, module) if self.inner is None else self.inner
        if torch.compiler.is_compiling() or kwargs or not _is_tokenwise(args) or not is_long(args[0]):
            return forward(*args, **kwargs)
        # A hook would see single tiles, and ranks with unequal batches would gather sharded weights unequally often.
        if has_global_hooks() or any(has_hooks(m) or without_fsdp(m) is not m for m in all_modules(module)[1:]):
            logs.report(f"Layers: a {type(module).__name__} is not tiled: something inside it is hooked or sharded.")
            return forward(*args)
        length = max(1, tile_tokens(args[0]) // args[0].shape[:-2].numel())
        *first, last = zip(*(map(Tensor.contiguous, tensor.split(length, -2)) for tensor in args), strict=True)
        run = forward
        if torch.is_grad_enabled():
            run = partial(ReplayingCheckpoint(module, partial(checkpoint, use_reentrant=False)), forward)
        logs.report("Layers: MLPs run in tiles.")
        return torch.cat([*(run(*tile) for tile in first), forward(*last)], -2)  # backward starts with the last tile


def install(layer: nn.Module) -> None:
    for module in _mlps(layer):
        add_forward(module, TiledForward)


def uninstall(layer: nn.Module) -> None:
    for module in layer.modules():
        remove_forward(module, TiledForward)


def _mlps(module: nn.Module) -> Iterator[nn.Module]:
    for name, child in module.named_children():
        is_fused = name == "experts" and not isinstance(child, nn.ModuleList | nn.ModuleDict)
        is_dense = type(child).__name__.endswith("MLP") and not expert_blocks(child)
        if is_fused or (is_dense and not any(isinstance(inner, nn.Conv1d) for inner in child.modules())):
            yield child
        elif name != "experts":
            yield from _mlps(child)


def _is_tokenwise(args: tuple[Any, ...]) -> bool:
    """Whether these are (B, T, H) hidden states, or (N, H) with each token's experts and their weights."""
    if not args or not all(isinstance(value, Tensor) for value in args):
        return False
    if len(args) == 1:
        return args[0].dim() == 3
    return len(args) == 3 and all(t.shape[:-1] == args[0].shape[:1] for t in args) and not args[1].is_floating_point()
