"""Chooses between flash-linear-attention and the reference, and compares the two before it trusts a kernel."""

import importlib
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import logs
from . import reference
from .tree import CHUNK, Sequences, sequences

_INSTALL = "pip install 'fla-core>=0.6.2'"
_ARGUMENTS = {
    "convolution": ("x", "weight", "bias", "history"),
    "recurrence": ("q", "k", "v", "g", "beta", "initial_state"),
}
_TOLERANCE = 0.05  # of a tensor's norm; bf16 rounds by about a tenth of that
# Shorter than a window, and just over a chunk. The library tunes its kernels on their first call, hence the long one.
_LENGTHS = (2, CHUNK + 3, 4000, 1)

_Example = tuple[tuple[int, ...], torch.dtype] | None  # an argument's shape, but for its first axis, and its dtype


class MissingKernels(ImportError):
    """flash-linear-attention is needed, and does not import."""

    reason = f"on a GPU its recurrent layers need flash-linear-attention's kernels; run {_INSTALL}"


def run(name: str, *tensors: Any, sequences: Sequences, option: bool) -> tuple[Tensor, ...]:
    """Calls the function of reference.py with this name, or its kernel."""
    first = tensors[0]
    if not uses_kernels(first):
        logs.report(
            f"Recurrent layers: plain PyTorch. Not flash-linear-attention: it needs a GPU and 16 bits, "
            f"not {first.dtype} on {first.device}."
        )
        return getattr(reference, name)(*tensors, sequences, option)
    examples = tuple(None if t is None else (tuple(t.shape[1:]), t.dtype) for t in tensors)
    kernel = _checked(name, examples, option, first.device, torch.is_grad_enabled())
    logs.report("Recurrent layers: flash-linear-attention's kernels.")
    return kernel(*tensors, sequences, option)


def uses_kernels(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.element_size() == 2  # they would round fp32 to TF32


def _load() -> Any:
    try:
        return importlib.import_module(".fla", __package__)
    except ImportError as error:
        raise MissingKernels(
            f"On a GPU, packing this model needs flash-linear-attention's kernels, which do not import ({error}). "
            f"Run {_INSTALL}, or pass packing_samples=False."
        ) from error


@cache
def _checked(name: str, examples: tuple[_Example, ...], option: bool, device: torch.device, backward: bool) -> Any:
    """Returns the kernel, after it has matched the reference on random inputs of this kind."""
    kernel, generator = getattr(_load(), name), torch.Generator(device).manual_seed(0)
    described = sequences(np.array(_LENGTHS), device)

    def random(argument: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if argument in ("weight", "bias"):
            rows = examples[0][0][0]  # type: ignore[index]
        else:
            rows = len(_LENGTHS) if argument in ("history", "initial_state") else sum(_LENGTHS)
        values = torch.randn(rows, *shape, generator=generator, device=device)
        # The state decays slowly, so that it matters all through a chunk.
        values = -0.02 * values.abs() if argument == "g" else values.sigmoid() if argument == "beta" else values
        return values.to(dtype).requires_grad_(backward)

    given = {key: random(key, *example) for key, example in zip(_ARGUMENTS[name], examples, strict=True) if example}
    results = []
    for function in kernel, getattr(reference, name):
        outputs = function(*(given.get(key) for key in _ARGUMENTS[name]), described, option)
        found = dict(zip(("output", "final state"), outputs, strict=False))
        if backward:
            generator.manual_seed(1)
            upstream = [torch.randn(t.shape, generator=generator, device=device).to(t.dtype) for t in outputs]
            gradients = torch.autograd.grad(outputs, list(given.values()), upstream)
            found |= {f"gradient of {key}": gradient for key, gradient in zip(given, gradients, strict=True)}
        results.append({key: t.detach().float() for key, t in found.items()})

    for key, want in results[1].items():
        got = results[0][key]
        # Sequence by sequence, or the long one would hide a wrong start.
        parts = list(_LENGTHS) if len(want) == sum(_LENGTHS) else [len(want)]
        floor = want.square().mean().sqrt()
        for a, b in zip(got.split(parts), want.split(parts), strict=True):
            if not (error := float((a - b).square().mean().sqrt() / b.square().mean().sqrt().max(floor))) < _TOLERANCE:
                raise RuntimeError(
                    f"flash-linear-attention's {name} is wrong on {device}: its {key} is off by {error:.0%} from plain "
                    "PyTorch. Install other versions of fla-core and Triton, or pass packing_samples=False."
                )
    return kernel
