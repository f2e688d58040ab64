"""The engine: prefill, decode and sample, as plain steps on this package's attention."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import logs
from ..hf.structure import model_name, text_config
from ..hf.unwrap import base_model
from ..layers import attention
from ..layers.attention import mixers
from ..layers.attention.interface import NAME
from ..layers.compile import own_forward
from ..layers.metadata import AttentionMetadata
from ..layers.switches import Switches, switched
from ..layout import Batch, pack
from ..layout.batch import Indices, offsets
from ..layout.upload import upload
from ..ops.attention.decode import POSITION
from ..probe import Capabilities
from . import compiled
from .graphs import CannotCapture, Graphs
from .indexed import indexed_modules
from .kv_cache import Decoding, KVCache, Prefilling
from .logits import last_logits
from .routes import Routes
from .sampling import Draws
from .stopping import Stops

_LEAST_STEPS = 6  # that repay a capture
_SHRINK_TO = 0.75  # finished rows are dropped once at most this share is live,
_LEAST_SPARED = 4096  # and that may spare this many tokens, which take about as long as a new size's capture


@dataclass
class Findings:
    """What has been learnt about a model, and is kept from call to call."""

    cannot_serve: str | None = None
    cannot_compile: str | None = None
    slot_bytes: int = 0  # 0 until the engine has been checked
    state_bytes: int = 0  # that each row takes in a hybrid model's mixers
    captures: dict[Any, bool] = field(default_factory=dict)  # whether each form of the step can be captured


@dataclass
class _Rows:
    """The rows that are being decoded. A step updates the tensors in place, so that a graph can replay it."""

    numbers: Indices  # (B,) in the request
    tokens: Tensor  # (B,) the latest
    spans: Tensor  # (B, 4) as `decode_attention` takes them
    cells: Tensor  # (B,) where the latest token was recorded

    def select(self, kept: Indices) -> "_Rows":
        index = upload(kept, self.tokens.device)
        return _Rows(self.numbers[kept], self.tokens[index], self.spans[index], self.cells[index])


@dataclass
class Engine:
    """Runs a model that stands alone, in evaluation mode, inside `attending`."""

    capabilities: Capabilities
    device: torch.device
    findings: Findings
    implementation: str | None = None  # of the prefill's attention
    compiled_layers: Switches = field(default_factory=list)
    must_compile: bool = False
    is_merged: bool = False
    routes: Routes | None = None

    def attending(self) -> AbstractContextManager[None]:
        """A block in which the model has this package's attention and mixers, whichever it is trained with."""
        attention.register()
        base = base_model(self.capabilities.model)
        configs = [base.config] if text_config(base) is base.config else [base.config, text_config(base)]
        switches: Switches = [(config, "_attn_implementation_internal", NAME) for config in configs]
        return switched(switches + (mixers.switches(base) if attention.special_layers(base) else []))

    def prefill(self, prompts: list[Indices], cache: KVCache, most_tokens: int) -> Tensor:
        """Stores the prompts in the cache, and returns the logits (prompts, V) after each."""
        logits, padded = [], bool(indexed_modules(self.capabilities.model))
        for first, last in chunks([len(prompt) for prompt in prompts], most_tokens, padded):
            tokens, bounds = np.concatenate(prompts[first:last]), cache.prompt_starts[first : last + 1]
            batch = Batch((1, len(tokens)), tokens, np.arange(len(tokens)), bounds - bounds[0], tokens[:0])
            layout: Any = pack(batch, share=None)
            metadata = Prefilling(layout, self.device, self.implementation, cache, first)
            arrays = layout.input_ids, layout.position_ids, layout.packed_index[batch.bounds[1:] - 1]
            with nullcontext() if self.routes is None else self.routes.prefilling(layout.packed_index):
                logits.append(self._forward(metadata, *(upload(array, self.device) for array in arrays)))
        return logits[0] if len(logits) == 1 else torch.cat(logits)

    def decode(self, tokens: Tensor, cache: KVCache, spans: Tensor) -> Tensor:
        """Stores one more token (B,) of each row, moves `spans` on, and returns the logits (B, V) after it."""
        switches = [
            (module, name, partial(self._compiled_or_plain, module, value) if name == "forward" else value)
            for module, name, value in self.compiled_layers
        ]
        with switched(switches):
            positions = spans[None, :, POSITION].clone(memory_format=torch.contiguous_format)
            logits = self._forward(Decoding(cache, spans), tokens[None], positions)
        spans[:, POSITION].add_(1)
        return logits

    def run(self, prompts: list[Indices], n: int, wave: Indices, most_tokens: int, draws: Draws, stops: Stops) -> None:
        """Samples the responses of the consecutive rows `wave`, where row r continues `prompts[r // n]`."""
        limit, prompt_of_row = draws.tokens.shape[1], wave // n - wave[0] // n
        prompts = prompts[wave[0] // n : wave[-1] // n + 1]
        cache = KVCache(np.array([len(prompt) for prompt in prompts]), prompt_of_row, limit - 1)
        cells, spans, index = (upload(array, self.device) for array in (wave * limit, cache.spans, prompt_of_row))
        with closing(cache), closing(Graphs(self.device)) as graphs:
            tokens = draws.sample(self.prefill(prompts, cache, most_tokens)[index], cells)
            if self.routes is not None:
                self.routes.place_prompts(wave, cache.prompt_starts, prompt_of_row)
            self._respond(_Rows(wave, tokens, spans, cells), cache, graphs, draws, stops)

    def _respond(self, rows: _Rows, cache: KVCache, graphs: Graphs, draws: Draws, stops: Stops) -> None:
        """Decodes from each row's first token until all have ended."""

        def step(rows: _Rows) -> None:
            with nullcontext() if self.routes is None else self.routes.decoding(rows.cells):
                logits = self.decode(rows.tokens, cache, rows.spans)
            rows.tokens.copy_(draws.sample(logits, rows.cells.add_(1)))

        reader, column, limit, replay = _Reader(draws.tokens, rows.numbers, stops), 1, draws.tokens.shape[1], None
        while True:
            reader.look(column, lags=column < limit and self._steps_between_looks > 1)
            finished = stops.finished[rows.numbers]
            if finished.all():
                return
            if (size := self._size(finished, limit - column)) < len(finished):
                rows, replay = rows.select(np.sort(finished.argsort(kind="stable")[:size])), None
            stop = min(limit, column + self._steps_between_looks)
            for left in range(limit - column, limit - stop, -1):
                if replay is not None:
                    replay()
                else:  # it compiles whatever this size needs, which a capture cannot
                    step(rows)
                    replay = self._capture(graphs, partial(step, rows), left - 1)
            column = stop

    def _compiled_or_plain(self, layer: Any, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A step goes on from a layer that does not compile. Run anew, it would advance the states before it twice."""
        try:
            if self.compiled_layers:
                return run(*args, **kwargs)
        except compiled.CompileErrors as error:
            reason = f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
            if self.must_compile:
                raise RuntimeError(
                    f"compile_layers=True, but {model_name(self.capabilities.model)}'s layers do not compile for "
                    f"decoding ({reason}); pass None or False."
                ) from error
            self.findings.cannot_compile, self.compiled_layers = f"compiling failed ({reason})", []
            logs.report(f"Decoding: plain layers. Not compiled: {self.findings.cannot_compile}.")
        return own_forward(type(layer).forward)(layer, *args, **kwargs)

    def _forward(self, metadata: AttentionMetadata, ids: Tensor, positions: Tensor, rows: Tensor | None = None) -> Any:
        """The logits (M, V) of a packed row (1, N), at the positions `rows` or at all."""
        inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids, dtype=torch.bool)}
        return self._call(metadata, inputs, rows)

    def _call(self, metadata: AttentionMetadata, inputs: dict[str, Tensor], rows: Tensor | None) -> Any:
        capabilities = self.capabilities
        flags = {"output_router_logits": False} if capabilities.has_aux_loss else {}
        with attention.packed_masks(capabilities.configs, metadata), last_logits(capabilities, rows):
            return capabilities.model(**inputs, use_cache=False, return_dict=True, **flags)["logits"][0]

    @property
    def _form(self) -> Any:
        """What decides which kernels a step runs."""
        return self.is_merged, bool(self.compiled_layers), torch.are_deterministic_algorithms_enabled()

    @property
    def _uses_graphs(self) -> bool:
        if self.device.type != "cuda":
            return False
        if (allocator := torch.cuda.get_allocator_backend()) != "native":
            logs.report(f"Decoding: kernel by kernel. Not a CUDA graph: the {allocator} allocator has no memory pools.")
            return False
        return self.findings.captures.get(self._form, True)

    @property
    def _steps_between_looks(self) -> int:
        return 8 if self._uses_graphs else 2 if self.device.type == "cuda" else 1

    def _size(self, finished: Any, steps_left: int) -> int:
        """How many rows to go on with. Each size costs a capture, so finished rows stay until there are many."""
        live = len(finished) - int(finished.sum())
        if not self._uses_graphs:
            return max(2, live) if self.compiled_layers else live  # a single row would compile again
        size = max(16, -(-live // 8) * 8)
        pays = size <= _SHRINK_TO * len(finished) and (len(finished) - size) * steps_left >= _LEAST_SPARED
        return size if pays else len(finished)

    def _capture(self, graphs: Graphs, step: Callable[[], None], steps_left: int) -> Callable[[], None] | None:
        replay = None
        if self._uses_graphs and steps_left >= _LEAST_STEPS:
            try:
                replay = graphs.capture(step, trusted=self._form in self.findings.captures)
                logs.report("Decoding: one CUDA graph a step.")
            except CannotCapture:
                logs.report("Decoding: kernel by kernel. Not a CUDA graph: the model's forward waits for the GPU.")
            self.findings.captures[self._form] = replay is not None
        return replay


class _Reader:
    """Hands sampled tokens to `stops`. On a GPU it stays one look behind, so that the GPU always has work queued."""

    def __init__(self, tokens: Tensor, wave: Indices, stops: Stops) -> None:
        self._tokens, self._wave, self._stops = tokens[wave[0] : wave[-1] + 1], wave, stops
        self._copies: list[tuple[int, Tensor, Any]] = []
        self._column = 0

    def look(self, column: int, lags: bool) -> None:
        """Starts to copy the tokens before `column`, and reads the earlier copies; unless it `lags`, this one too."""
        copy, device = self._tokens[:, self._column : column].to("cpu", non_blocking=True), self._tokens.device
        arrival = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
        self._copies.append((self._column, copy, arrival))
        self._column = column
        while len(self._copies) > int(lags):
            start, copy, event = self._copies.pop(0)
            if event is not None:
                event.synchronize()
            self._stops.read(self._wave, start, copy.numpy())


def chunks(lengths: list[int], most: int, padded: bool = False) -> Iterator[tuple[int, int]]:
    """Runs of prompts that have at most `most` tokens together, or else are one prompt.

    If they will be `padded`, each counts as the run's longest.
    """
    bounds, first = offsets(np.array(lengths)), 0
    while first < len(lengths):
        last = max(first + 1, int(np.searchsorted(bounds, bounds[first] + most, "right")) - 1)
        if padded:
            sizes = np.maximum.accumulate(lengths[first:last]) * np.arange(1, last - first + 1)
            last = first + max(1, int((sizes <= most).sum()))
        yield first, last
        first = last
