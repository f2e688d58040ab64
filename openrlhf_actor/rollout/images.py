"""Prompts with images: their check, and how the engine and transformers' loop are given them."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..hf.placeholders import types_by_id
from ..hf.structure import has_vision, model_name
from ..hf.unwrap import base_model
from ..layers.metadata import AttentionMetadata
from ..layout import Batch, pack
from ..layout.batch import Indices, offsets, ranges
from ..layout.upload import upload
from ..ops.attention.decode import PROMPT_START
from ..probe import Capabilities
from ..vision import placeholders
from ..vision.families import FAMILIES
from ..vision.inputs import check_keywords
from ..vision.packed import PackedImages, selecting
from .engine import Engine, chunks
from .kv_cache import Decoding, KVCache, Prefilling
from .lockstep import Step
from .sampling import Draws
from .stopping import Stops

_ADVICE = (
    "pass each prompt's images, in the order of the prompts. "
    "To keep placeholders out of an earlier turn's responses, put their ids in suppress_tokens."
)


@dataclass(frozen=True)
class PromptImages:
    """The images of a request's prompts, each of whose placeholders stands for one."""

    base: Any
    prompts: Batch
    packed: PackedImages

    @staticmethod
    def read(capabilities: Capabilities, inputs: dict[str, Any], prompts: Batch) -> "PromptImages | None":
        """Returns None for prompts of only text."""
        base = base_model(capabilities.model)
        inputs = check_keywords(base, inputs, "generate")
        if not has_vision(base.config):
            return None
        family, images = FAMILIES.get(base.config.model_type), []
        if others := sorted(inputs.keys() - ({*family.keywords, family.marks} if family else set())):
            raise ValueError(
                f"generate cannot give {others} to {model_name(base)}; sample elsewhere, and score the result with "
                f"forward. It takes images, and no video or audio, for the model types {sorted(FAMILIES)}."
            )
        if family is not None and inputs.keys() - {family.marks}:
            images = family.images(base.config, inputs)
        types = types_by_id(base.config, prompts.tokens)
        if (unmatched := np.flatnonzero(types > bool(images))).size:
            row, column = divmod(int(prompts.batch_index[unmatched[0]]), prompts.shape[1])
            raise ValueError(
                f"input_ids[{row}, {column}] is the placeholder {prompts.tokens[unmatched[0]]}, but nothing was "
                f"passed to fill it; {_ADVICE}"
            )
        if not images:
            return None
        return PromptImages(base, prompts, PackedImages.of(base, images, prompts, types, _ADVICE))

    def of_prompts(self, numbers: Indices, merge: bool) -> tuple[Batch, PackedImages]:
        """Those prompts as a batch, and their images. With `merge`, equal images are found."""
        bounds, lengths = self.prompts.bounds, self.prompts.lengths[numbers]
        tokens = self.prompts.tokens[ranges(bounds[numbers], lengths)]
        batch = Batch((1, len(tokens)), tokens, np.arange(len(tokens)), offsets(lengths), tokens[:0])
        firsts = np.searchsorted(self.packed.places.starts, bounds)
        images = [self.packed.images[index] for index in ranges(firsts[numbers], np.diff(firsts)[numbers])]
        types = types_by_id(self.base.config, tokens)
        return batch, PackedImages.of(self.base, images, batch, types, _ADVICE, merge=merge)

    @property
    def shifts(self) -> Indices:
        """(prompts,) a response token's position less its index. Under M-RoPE an image takes fewer than its tokens."""
        if self.packed.positions is None:
            return np.zeros_like(self.prompts.lengths)
        return np.maximum.reduceat(self.packed.positions.max(0), self.prompts.bounds[:-1]) + 1 - self.prompts.lengths

    @property
    def encoder_width(self) -> int:
        """About how many hidden values the encoder has for each placeholder."""
        vision, image = self.base.config.vision_config, self.packed.images[0]
        return vision.hidden_size * image.inputs["pixel_values"].numel() // (3 * vision.patch_size**2 * image.tokens)

    def into(self, step: Step, rows: Indices, n: int) -> Step:
        """Returns `step` for one run of transformers' loop on these rows, which itself knows nothing of the images."""
        batch, packed = self.of_prompts(rows // n, merge=False)
        if not packed.images:
            return step
        next_positions, calls = (self.prompts.lengths + self.shifts)[rows // n, None], 0

        def step_with_images(**inputs: Any) -> Any:
            nonlocal calls
            calls, device = calls + 1, inputs["input_ids"].device
            if calls == 1:
                inputs.pop("mm_encoder_outputs", None)  # empty, yet the model refuses pixels beside it
                inputs |= self._left_padded(batch, packed, device)
            elif packed.positions is not None:
                inputs["position_ids"] = upload(next_positions + calls - 2, device)
            return step(**inputs)

        return step_with_images

    def _left_padded(self, batch: Batch, packed: PackedImages, device: torch.device) -> dict[str, Tensor]:
        """The model's arguments for whole prompts, but for the mask."""
        config, lengths = self.base.config, batch.lengths
        is_real = np.arange(lengths.max()) >= (lengths.max() - lengths)[:, None]
        ids = np.full(is_real.shape, placeholders.ordinary_token(config, batch))
        ids[is_real] = batch.tokens
        arrays = {"input_ids": ids}
        if packed.family.marks is not None:
            arrays[packed.family.marks] = types_by_id(config, ids)
        if packed.positions is not None:
            arrays["position_ids"] = np.zeros((4, *ids.shape), np.int64)
            arrays["position_ids"][:, is_real] = np.vstack([ranges(0 * lengths, lengths), packed.positions])
        return {name: upload(array, device) for name, array in arrays.items()} | packed.family.join(
            packed.images, device
        )


@dataclass(kw_only=True)
class ImageEngine(Engine):
    """The engine for prompts with images. A prefill encodes each distinct image of its prompts once."""

    images: PromptImages
    _numbers: Indices = field(init=False)  # of the wave's prompts
    _shifts: Tensor = field(init=False)  # each prompt's, at each of its slots in the cache

    def run(self, prompts: list[Indices], n: int, wave: Indices, most_tokens: int, draws: Draws, stops: Stops) -> None:
        self._numbers = np.unique(wave // n)
        shifts, lengths = self.images.shifts[self._numbers], self.images.prompts.lengths[self._numbers]
        self._shifts = upload(shifts.repeat(lengths), self.device)
        super().run(prompts, n, wave, most_tokens, draws, stops)

    def prefill(self, prompts: list[Indices], cache: KVCache, most_tokens: int) -> Tensor:
        logits = []
        for first, last in chunks([len(prompt) for prompt in prompts], most_tokens):
            batch, packed = self.images.of_prompts(self._numbers[first:last], merge=True)
            layout = pack(packed.distinguish(batch), share=None)
            spans = packed.bidirectional_spans(layout)
            metadata = Prefilling(layout, self.device, self.implementation, cache, first, spans)
            inputs, _, selection = packed.lay_out(self.capabilities, layout, None, self.device)
            rows = upload(layout.packed_index[batch.bounds[1:] - 1], self.device)
            recording = nullcontext() if self.routes is None else self.routes.prefilling(layout.packed_index)
            with selecting(self.capabilities.model, selection), recording:
                logits.append(self._call(metadata, inputs, rows))
        return torch.cat(logits)

    def _forward(self, metadata: AttentionMetadata, ids: Tensor, positions: Tensor, rows: Tensor | None = None) -> Any:
        if isinstance(metadata, Decoding):
            positions = positions + self._shifts[metadata.spans[:, PROMPT_START]]
        return super()._forward(metadata, ids, positions, rows)
