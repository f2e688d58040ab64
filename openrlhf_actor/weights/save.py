"""Saves a model as a standard transformers or peft folder. Every rank gathers; rank 0 checks and then writes."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

import torch.distributed as dist
from torch import nn

from ..checks import check_flag
from ..distributed.errors import Exchange, together, world
from ..hf.structure import adapter_layers
from ..hf.unwrap import base_model, unwrapped
from .adapter_folder import AdapterFolder, active_adapter, adapter_needs
from .atomic import check_kind, replacing
from .gather import Whole, compute_device, on_host, whole_tensors
from .merge import check_mergeable, check_switches, merged, unadapted
from .model_folder import ModelFolder, QuantizedFolder

_Together = Callable[[], AbstractContextManager[Exchange]]


def save(model: nn.Module, folder: str | os.PathLike[str], merge: bool) -> None:
    """Writes the adapter or the whole model to `folder`. Collective: a failure on one rank raises on all."""
    writes = world() is None or dist.get_rank() == 0
    step = partial(together, world(), "save_pretrained", compute_device(model))
    base = base_model(model)
    with step() as exchange:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise TypeError(f"folder={folder!r} is not a path; pass a string or a Path.")
        merge, folder = check_flag("merge", merge), Path(folder)
        as_adapter = bool(adapter_layers(model)) and not merge
        as_quantized = getattr(base, "is_quantized", False) and not as_adapter and not merge
        if as_adapter or as_quantized:
            check_switches(model, as_adapter)
        else:
            check_mergeable(model)
        if as_adapter:
            active_adapter(model)
        if writes:
            check_kind(folder, as_adapter)
            if adapter_layers(model) and base.name_or_path and folder.resolve() == Path(base.name_or_path).resolve():
                raise ValueError(f"folder={str(folder)!r} holds the base model that the adapter needs; pass another.")
        exchange.mine = as_adapter, as_quantized
    if any(kind != exchange.everyone[0] for kind in exchange.everyone):
        raise ValueError("The ranks passed different values of merge; pass the same on every rank.")

    if as_adapter:
        _save_adapter(model, folder, step, writes)
        return
    with step():
        with _exhausting(whole_tensors(model, base, lambda name: not as_quantized)) as tensors:
            state = on_host(merged(base, tensors)) if writes else {}
        if writes:
            contents = QuantizedFolder(base) if as_quantized else ModelFolder(base, state)
            with replacing(folder) as staging:
                contents.write(staging)


def _save_adapter(model: nn.Module, folder: Path, step: _Together, writes: bool) -> None:
    root, base = unwrapped(model), base_model(model)
    with step(), _exhausting(whole_tensors(model, root, adapter_needs(root))) as tensors:
        if writes:
            contents = AdapterFolder(root, on_host(tensors), folder)
    with step() as exchange, _exhausting(whole_tensors(model, base)) as tensors:
        exchange.mine = [writes and contents.compare(unadapted(base, tensors))]
    if not exchange.everyone[0][0]:
        with step(), _exhausting(whole_tensors(model, base)) as tensors:
            if writes:
                contents.take_base(on_host(unadapted(base, tensors)))
    with step():
        if writes:
            with replacing(folder, contents.obsolete()) as staging:
                contents.write(staging)


@contextmanager
def _exhausting(tensors: Iterator[Whole]) -> Iterator[Iterator[Whole]]:
    """Reads what the block leaves of `tensors`: all of them on the other ranks, the rest on rank 0 after a failure."""
    try:
        yield tensors
    finally:
        deque(tensors, maxlen=0)
