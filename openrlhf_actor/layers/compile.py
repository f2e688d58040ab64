"""Decides, call by call, whether a decoder layer runs compiled, and says why not."""

import inspect
import os
import warnings
from collections.abc import Callable
from functools import cache, partial
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import modeling_layers

from .. import logs
from ..hf.hooks import has_global_hooks, has_hooks
from . import four_bit, graphs
from .attention import PackingForward
from .compile_settings import code_key
from .memory import Keep, affordable, is_long
from .metadata import AttentionMetadata, PackedMask
from .on_module import OnModule, forwards
from .switches import REFERENCE, all_modules, refuse_foreign_recomputation

COMPILER = "_openrlhf_actor_compiler"  # on each module that may run compiled
_MOST_IN_A_ROW = 4  # layers that each need a graph of their own
_ARGUMENTS = (Tensor, NoneType, PackedMask, int, float, str)
_PACKAGES = ("torch.nn.", "transformers.", "peft.", "bitsandbytes.", "torch.distributed.fsdp._fully_shard")


class LayerCompiler:
    """One model's `compile_layers`, and the failure that ended its compilation, if any."""

    def __init__(self, required: bool) -> None:
        self.required = required
        self.failure: str | None = None
        self._in_a_row: set[int] = set()

    def run(
        self, module: nn.Module, inner: Any, checkpointed: bool, offloaded: bool, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """The module's output from the shared graph, or None if this call has to run uncompiled.

        `inner` is the `forward` that the module has in the place of its class's, or None.
        """
        values = *args, *kwargs.values()
        hidden = args[0] if args else kwargs.get("hidden_states")
        mask = next((value for value in values if isinstance(value, PackedMask)), None)
        if not isinstance(hidden, Tensor) or not self._is_a_whole_batch(hidden, mask, kwargs):
            return None
        if is_long(hidden) and (offloaded or not self.required):
            logs.report("Layers: not compiled for the longest batches, which take less memory so.")
            return None
        modules = all_modules(module)
        if reason := self.failure or self._why_not(hidden, values) or self._why_not_these(modules):
            self.say_why_not(reason)
            return None
        four_bit.restore(modules)
        keep = Keep.PRODUCTS
        if checkpointed:
            # A ring's ranks must all recompute attention or all keep it, even if one of them runs uncompiled.
            alone = mask is not None and mask.metadata.ring is None
            keep = affordable(module, hidden) if alone and not offloaded else Keep.INPUT
        is_packing = isinstance(getattr(inner, "__self__", None), PackingForward)
        forward = partial(_call_bound, inner) if is_packing else own_forward(type(module).forward)
        before = graphs.compiled_graphs
        try:
            output = graphs.run(forward, module, code_key(modules), keep, args, kwargs)
        except _failures() as error:
            self._fail(f"{type(module).__name__} does not compile ({str(error).strip().splitlines()[0]})", error)
            return None
        if graphs.compiled_graphs == before or id(module) in self._in_a_row:
            self._in_a_row.clear()
        if graphs.compiled_graphs != before:
            self._in_a_row.add(id(module))
            if len(self._in_a_row) > _MOST_IN_A_ROW:
                self._fail(f"each {type(module).__name__} needs a graph of its own", None)
        logs.report("Layers: compiled, with one graph for each kind of layer.")
        return output

    def say_why_not(self, reason: str) -> None:
        if self.required:
            warnings.warn(f"compile_layers=True, but a layer runs uncompiled: {reason}.", stacklevel=2)
        logs.report(f"Layers: not compiled: {reason}.")

    def _fail(self, reason: str, cause: BaseException | None) -> None:
        if self.required:
            raise RuntimeError(f"compile_layers=True, but {reason}; pass compile_layers=False.") from cause
        self.failure = reason
        logs.logger.warning(f"Layers: not compiled from here on: {reason}.")

    def _is_a_whole_batch(self, hidden: Tensor, mask: PackedMask | None, kwargs: dict[str, Any]) -> bool:
        """Whether this is a scoring forward: not the probe, a step of sampling, or a call under another tracer."""
        if hidden.dim() != 3 or hidden.shape[1] < 2 or kwargs.get("use_cache"):
            return False
        if not (self.required if mask is None else type(mask.metadata) is AttentionMetadata):
            return False
        return torch._dynamo.eval_frame._stance.stance != "force_eager" and not torch._C._len_torch_dispatch_stack()

    def _why_not(self, hidden: Tensor, values: Any) -> str | None:
        if not self.required and not _pays(hidden):
            return "that pays only on a GPU"
        if torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1":
            return "torch.compile is disabled"
        if torch.is_inference_mode_enabled():
            return "the model was called in inference mode, and not through the Actor"
        if other := _first_other(values):
            return f"it is passed a {other}"
        if has_global_hooks():
            return "a hook is registered for all modules"
        return None

    def _why_not_these(self, modules: list[nn.Module]) -> str | None:
        """What in a layer, the first of `modules`, rules a graph out. It runs for every layer of every forward."""
        for inner in modules:
            state = inner.__dict__
            if (has_hooks(inner) and inner is not modules[0]) or ("forward" in state and not _has_our_forward(inner)):
                return f"a {type(inner).__name__} has a hook, or a forward that is not its class's"
            if REFERENCE in state:
                refuse_foreign_recomputation(inner)
            if not self.required and not type(inner).__module__.startswith(_PACKAGES):
                return f"it holds a {type(inner).__name__}"
            for parameter in inner._parameters.values():
                # A graph takes the alignment of the first layer's weights for granted.
                if parameter is not None and (parameter.data_ptr() % 16 or parameter.is_inference()):
                    return "an engine's buffer leaves a weight unaligned, or it was loaded in inference mode"
        return None


def _call_bound(forward: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _pays(hidden: Tensor) -> bool:
    return hidden.is_cuda


@cache
def own_forward(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A layer class's `forward`, without the checkpointing that newer transformers wraps around it."""
    return inspect.unwrap(forward, stop=lambda f: f.__code__.co_filename != modeling_layers.__file__)


def _failures() -> tuple[type[Exception], ...]:
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
    from torch.fx.experimental.symbolic_shapes import ConstraintViolationError

    return TorchDynamoException, FailOnRecompileLimitHit, ConstraintViolationError


def _first_other(values: tuple[Any, ...]) -> str | None:
    """The type of the first argument that is neither a tensor nor a constant, nor a tuple of those."""
    for value in values:
        if not isinstance(value, _ARGUMENTS) and (type(value) is not tuple or _first_other(value)):
            return type(value).__name__
    return None


def _has_our_forward(module: nn.Module) -> bool:
    for forward in forwards(module):
        if not isinstance(forward, OnModule):
            return False
    return "_hf_hook" not in vars(module)
