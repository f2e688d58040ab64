"""Images in a packed batch: each distinct one is encoded once, and its features go wherever the layout needs them.

The model is called with this rank's N tokens, all disguised as text, and after them the placeholders of the images that
those need. It encodes and merges the images as it always does. Just before its language model runs, a hook picks the N
embeddings that the layout asks for. So sharing and a ring may cut the batch anywhere, also inside an image.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..distributed.group import Ring
from ..hf.placeholders import Disguised, types_by_id
from ..hf.structure import model_name
from ..hf.unwrap import base_model
from ..layout import Batch, Layout, pad
from ..layout.batch import Indices, offsets, ranges
from ..layout.upload import upload
from ..probe import Capabilities
from . import placeholders
from .families import FAMILIES, Family, Image
from .places import ImageTokens, place_images

_ADVICE = (
    "pass each row's images, in the order of the rows. If the policy sampled a placeholder, "
    "pass an action_mask that covers the responses alone, which marks it as text."
)


class Selection(NamedTuple):
    """What the language model gets of the N + F embeddings that the model has merged. The last F are images'."""

    sources: Tensor  # (N,) indices into those
    is_image: Tensor  # (1, N)
    features: Tensor  # for each image token among the N, an index into the F


@dataclass(frozen=True)
class PackedImages:
    """A batch's images, checked against its placeholders. There may be none; then the encoder runs on a blank one."""

    family: Family
    images: list[Image]
    places: ImageTokens
    originals: Indices  # for each image, the first that it can be replaced with
    positions: Indices | None  # (3, T) under M-RoPE

    @staticmethod
    def read(
        capabilities: Capabilities,
        inputs: dict[str, Any],
        batch: Batch,
        has_actions: bool,
        share: bool | None,
        ring: Ring | None,
    ) -> "PackedImages":
        """Checks a forward's inputs against its batch."""
        base = base_model(capabilities.model)
        family = FAMILIES[base.config.model_type]
        if family.is_bidirectional and ring is not None:
            raise ValueError(
                f"{model_name(base)} attends both ways inside an image, which a ring cannot split; "
                "leave ring_attn_group out for a batch with images."
            )
        images = family.images(base.config, inputs)
        types = placeholders.token_types(base.config, batch, inputs.get(family.marks or ""), has_actions)
        if has_actions and not images:
            types[batch.scored] = 0
        if (wrong := np.flatnonzero((types > 0) & ((types > 1) | (batch.tokens != base.config.image_token_id)))).size:
            row, column = divmod(int(batch.batch_index[wrong[0]]), batch.shape[1])
            raise ValueError(
                f"sequences[{row}, {column}] is a video's placeholder, or is marked as an image's and is not one; "
                "build the Actor with packing_samples=False."
            )
        # Merged copies would draw one dropout mask, and only the first would get a gradient for its pixels.
        merge = not capabilities.has_active_dropout if share is None else bool(share)
        merge = merge and not inputs["pixel_values"].requires_grad
        return PackedImages.of(base, images, batch, types, _ADVICE, merge)

    @staticmethod
    def of(
        base: Any, images: list[Image], batch: Batch, is_image: Indices, advice: str, merge: bool = False
    ) -> "PackedImages":
        """Pairs `images` with the tokens marked in `is_image` (T,). With `merge`, equal ones are encoded once."""
        family = FAMILIES[base.config.model_type]
        places = place_images(batch, is_image, [image.tokens for image in images], advice)
        originals = _originals(images) if merge else np.arange(len(images))
        positions = _mrope_positions(base, batch, images, places) if family.has_mrope and images else None
        return PackedImages(family, images, places, originals, positions)

    @staticmethod
    def none(model: nn.Module) -> "PackedImages":
        """For a rank with only text, whose shards of the encoder the other ranks need."""
        empty = np.zeros(0, np.int64)
        family = FAMILIES[base_model(model).config.model_type]
        return PackedImages(family, [], ImageTokens(empty, empty, np.zeros(1, np.int64)), empty, None)

    def digest(self) -> int:
        """A hash of the images and their places, for the ranks of a ring to compare."""
        described = repr(_checksums(self.images)).encode() + self.places.tokens.tobytes()
        return int.from_bytes(hashlib.sha256(described).digest()[:7], "little")

    def distinguish(self, batch: Batch) -> Batch:
        """Returns the batch with keys that keep placeholders apart unless they stand for the same pixels."""
        # By run and not by image: under bidirectional attention a token depends on all of its run.
        numbers: dict[bytes, int] = {}
        runs = [self.originals[first:last].tobytes() for first, last in pairwise(self.places.runs)]
        keys = np.zeros_like(batch.tokens)
        keys[self.places.tokens] = np.repeat(
            [numbers.setdefault(r, len(numbers) + 1) for r in runs], self.places.run_sizes
        )
        return batch.distinguished_by(keys)

    def bidirectional_spans(self, layout: Layout) -> Indices | None:
        """(spans, 2) the start and stop of each stretch of the layout whose tokens all see each other."""
        if not self.family.is_bidirectional:
            return None
        starts = layout.packed_index[self.places.starts[self.places.runs[:-1]]]
        return np.unique(np.stack([starts, starts + self.places.run_sizes], 1), axis=0)

    def lay_out(
        self, capabilities: Capabilities, layout: Layout, ring: Ring | None, device: torch.device
    ) -> tuple[dict[str, Any], Disguised | None, Selection]:
        """Returns the model's arguments, the placeholders in them that are text, and what the language model gets."""
        config, sizes, length = base_model(capabilities.model).config, self.places.sizes, layout.input_ids.size
        places = layout.packed_index - (0 if ring is None else ring.rank * length)
        is_mine = (places >= 0) & (places < length)

        held = is_mine[self.places.tokens]
        columns = places[self.places.tokens][held]
        needed, image = np.unique(np.repeat(self.originals, sizes)[held], return_inverse=True)
        sources = np.arange(length)
        sources[columns] = length + offsets(sizes[needed])[image] + ranges(np.zeros_like(sizes), sizes)[held]
        is_image = (sources >= length)[None]
        # Every rank runs the encoder, so that all gather its weights and get gradients for them, in the same order.
        images = [self.images[index] for index in needed]
        images = images or [self.family.blank_image(config)]

        ids, disguised = placeholders.disguise(config, layout, is_image.astype(np.int64), capabilities.embedded_as)
        ids = np.where(types_by_id(config, ids) > 0, placeholders.ordinary_token(config, layout.batch), ids)
        ids = np.append(ids, np.full(sum(image.tokens for image in images), config.image_token_id))[None]
        positions: Any = layout.position_ids
        if self.positions is not None:
            # Fillers take the largest position, as they do for text.
            positions = np.concatenate([positions, np.full((3, length), self.positions.max())])[:, None]
            positions[1:, 0, places[is_mine]] = self.positions[:, is_mine]
        arguments = {"input_ids": upload(ids, device), "position_ids": upload(positions, device)}
        arguments["attention_mask"] = arguments["input_ids"].new_ones(1, length)  # or transformers builds a packed mask
        features = upload(sources[is_image[0]] - length, device)
        selection = Selection(upload(sources, device), upload(is_image.astype(np.int64), device, torch.bool), features)
        return arguments | self.family.join(images, device), disguised, selection


@contextmanager
def selecting(model: nn.Module, selection: Selection | None) -> Iterator[None]:
    """While this is open, the language model gets the layout's tokens, and not all that the model was called with."""
    if selection is None:
        yield
        return

    @torch.compiler.disable
    def select(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        merged = kwargs["inputs_embeds"]
        sources, is_image, features = (indices.to(merged.device) for indices in selection)
        selected: dict[str, Any] = {"inputs_embeds": merged[:, sources]}
        if (levels := kwargs.get("deepstack_visual_embeds")) is not None:  # Qwen3-VL adds these after its first layers
            selected["deepstack_visual_embeds"] = [level[features.to(level.device)] for level in levels]
            selected["visual_pos_masks"] = is_image
        return args, kwargs | selected

    with base_model(model).get_decoder().register_forward_pre_hook(select, with_kwargs=True, prepend=True):
        yield


def _checksums(images: list[Image]) -> list[tuple[Any, ...]]:
    """For each image, numbers that are the same for equal images on any device, and seldom for others."""
    sums = []
    for image in images:
        bits = image.inputs["pixel_values"].detach().float().flatten().view(torch.int32)
        sums.append((bits * torch.arange(1, len(bits) + 1, device=bits.device)).sum())
    grids = [image.inputs["image_grid_thw"][0].tolist() if "image_grid_thw" in image.inputs else () for image in images]
    return [(total, *grid) for total, grid in zip(torch.stack(sums).tolist() if sums else [], grids, strict=True)]


def _originals(images: list[Image]) -> Indices:
    """For each image, the first that equals it. The checksums only say which to compare."""
    seen: dict[tuple[Any, ...], list[int]] = {}
    originals = np.arange(len(images))
    for index, (image, checksum) in enumerate(zip(images, _checksums(images), strict=True)):
        for other in (candidates := seen.setdefault(checksum, [])):
            if all(torch.equal(values, images[other].inputs[name]) for name, values in image.inputs.items()):
                originals[index] = other
                break
        else:
            candidates.append(index)
    return originals


def _mrope_positions(base: Any, batch: Batch, images: list[Image], places: ImageTokens) -> Indices:
    """(3, T) each token's time, row and column, by the model's own rule."""
    if len(places.runs) <= len(images):
        raise ValueError(
            f"Two images' placeholders touch, so {model_name(base)} cannot number their positions; "
            "keep the tokens that the processor puts around each image."
        )
    rows = pad(batch)
    marks = np.zeros_like(rows.input_ids)
    marks.reshape(-1)[rows.packed_index[places.tokens]] = 1
    positions, _ = base.base_model.get_rope_index(
        input_ids=torch.from_numpy(rows.input_ids),
        mm_token_type_ids=torch.from_numpy(marks),
        image_grid_thw=torch.cat([image.inputs["image_grid_thw"] for image in images]),
        attention_mask=torch.from_numpy(rows.multiplicity),
    )
    return positions.flatten(1).numpy()[:, rows.packed_index]
