"""Turns a stream of a model's tensors into those of its checkpoint, without holding them all."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from ..hf.structure import is_adapter_layer
from ..hf.unwrap import peeled
from .gather import Whole
from .model_folder import writer_for


class CheckpointLayout:
    """What transformers' `save_pretrained` does to the state of `base`, planned from its names alone.

    That method drops the second name of a tied weight, and undoes the renamings and conversions of loading. It needs
    the whole state at once only because some conversions join several tensors; here each waits for its own inputs.
    """

    def __init__(self, base: Any) -> None:
        self.writer = writer_for(base, partial(_identity, base))
        names = list(self.writer.state_dict())
        self._dropped = {*(self.writer._keys_to_ignore_on_save or ()), *_tied_copies(base, self.writer, names)}
        steps = [step.reverse_transform() for step in reversed(self.writer._weight_conversions)]
        renamings = [step for step in steps if isinstance(step, WeightRenaming)]
        converters = [step for step in steps if isinstance(step, WeightConverter)]
        self._renamed: dict[str, str] = {}
        self._group: dict[str, str] = {}  # the inputs of one conversion share the name of its first result
        # In transformers' order: some renamings apply only after another name has been seen.
        for name in sorted(set(names) - self._dropped, key=dot_natural_key):
            target, pattern = rename_source_key(name, renamings, converters, reverse=True)
            (self._renamed if pattern is None else self._group)[name] = target

    def converts(self, name: str) -> bool:
        """Whether the model's tensor of this name is split, joined or transposed, and not only renamed."""
        return name in self._group

    def convert(self, tensors: Iterator[Whole]) -> Iterator[Whole]:
        """Yields the checkpoint's tensors, each contiguous and with storage of its own."""
        sizes = Counter(self._group.values())
        waiting: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor, source in tensors:
            if name in self._dropped:
                continue
            if name in self._renamed:
                results = {self._renamed[name]: tensor}
            else:
                group = self._group.get(name, name)  # a tensor that the config does not build is converted alone
                waiting[group][name] = tensor
                if len(waiting[group]) < sizes[group]:
                    continue
                results = revert_weight_conversion(self.writer, waiting.pop(group))
            del tensor
            for key in list(results):
                yield Whole(key, _compact(results.pop(key)), source)
        if waiting:
            raise ValueError(
                f"The model lacks tensors that its checkpoint joins into {sorted(waiting)[:3]}; "
                'make the config describe the model, or pass names="model".'
            )


def _identity(base: Any, name: str) -> object | None:
    """An object that two names share if they are still one weight after merging. None if `base` has no such name."""
    found = base
    for part in name.split("."):
        found = peeled(found)
        if is_adapter_layer(found):
            return object()
        if (found := getattr(found, part, None)) is None:
            break
    return found


def _tied_copies(base: Any, writer: Any, names: list[str]) -> set[str]:
    """The names that transformers leaves out because loading ties them. It picks them among stand-in tensors."""
    tied = {name for pair in writer.all_tied_weights_keys.items() for name in pair}
    weights = {name: _identity(base, name) for name in names if name in tied}
    stand_ins = {id(weight): torch.empty(1, device="cpu") for weight in weights.values()}
    state = {name: stand_ins[id(weight)] for name, weight in weights.items() if weight is not None}
    return state.keys() - remove_tied_weights_from_state_dict(dict(state), writer).keys()


def _compact(tensor: Tensor) -> Tensor:
    """A view of one expert would keep all the experts alive, and CUDA IPC would share them all."""
    if tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
