"""Takes a processor's batch of pixels apart into single images, and joins some of them again.

Each family of vision-language models has its own format. Those in `FAMILIES` have been compared with the stock model.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import check_tensor


class Image(NamedTuple):
    """One image, or one tile of an image that the processor has cut up."""

    inputs: dict[str, Tensor]  # the model's arguments for a batch with this image alone
    tokens: int  # the placeholders that it fills


class Family(NamedTuple):
    """How a family of models takes images."""

    keywords: tuple[str, ...]
    split: Callable[..., list[Image]]  # takes the config and those keywords
    blank: Callable[[Any], dict[str, Tensor]]  # the inputs of a smallest image, from the vision config
    marks: str | None = None  # the keyword that marks image tokens
    axis: int = 0  # along which images are joined
    has_mrope: bool = False  # a token has three positions, and an image's tokens lie on a grid
    is_bidirectional: bool = False  # an image's tokens all see each other

    def images(self, config: Any, inputs: dict[str, Any]) -> list[Image]:
        """The images in `inputs`, in the order of their placeholders."""
        given = {name: check_tensor(name, inputs[name]) for name in self.keywords if name in inputs}
        if "pixel_values" not in given:
            raise ValueError(f"{list(given)} came without pixel_values; pass all that the processor returns.")
        return self.split(config, **given) if given["pixel_values"].numel() else []

    def blank_image(self, config: Any) -> Image:
        """A smallest image, for a rank that must run the encoder and has nothing to encode."""
        return self.split(config, **self.blank(config.vision_config))[0]

    def join(self, images: Sequence[Image], device: torch.device) -> dict[str, Tensor]:
        """The model's arguments for a batch with these images."""
        return {name: torch.cat([i.inputs[name] for i in images], self.axis).to(device) for name in images[0].inputs}


def _split_patches(config: Any, pixel_values: Tensor, image_grid_thw: Tensor | None = None) -> list[Image]:
    """Qwen: the patches of all images end to end, and each image's grid of patches."""
    if image_grid_thw is None:
        raise ValueError("pixel_values came without image_grid_thw; pass all that the processor returns.")
    _check_axes("image_grid_thw", image_grid_thw, "images", 3)
    _check_axes("pixel_values", pixel_values, "patches", _patch_values(config.vision_config))
    grids, side = image_grid_thw.cpu(), config.vision_config.spatial_merge_size
    if grids.is_floating_point() or (grids < 1).any() or (grids[:, 1:] % side).any():
        raise ValueError(
            f"image_grid_thw is {grids.tolist()}; pass positive integers, "
            f"with heights and widths that {side} divides, as the model's own processor does."
        )
    sizes = grids.prod(1).tolist()
    if sum(sizes) != len(pixel_values):
        raise ValueError(
            f"image_grid_thw describes {sum(sizes)} patches, but pixel_values has {len(pixel_values)}; "
            "pass both for the same images."
        )
    return [
        Image({"pixel_values": patches, "image_grid_thw": grid}, len(patches) // side**2)
        for patches, grid in zip(pixel_values.split(sizes), grids.split(1), strict=True)
    ]


def _split_squares(config: Any, pixel_values: Tensor) -> list[Image]:
    """Gemma 3: images of one size."""
    vision = config.vision_config
    _check_axes("pixel_values", pixel_values, "images", vision.num_channels, vision.image_size, vision.image_size)
    return [Image({"pixel_values": pixels}, config.mm_tokens_per_image) for pixels in pixel_values.split(1)]


def _split_tiles(config: Any, pixel_values: Tensor, pixel_attention_mask: Tensor | None = None) -> list[Image]:
    """SmolVLM: the tiles of each row, padded with tiles of zeros."""
    _check_axes("pixel_values", pixel_values, "rows", "tiles", config.vision_config.num_channels, "height", "width")
    rows, tiles, _, height, width = pixel_values.shape
    side, left_over = divmod(height // config.vision_config.patch_size, config.scale_factor)
    if height != width or left_over or not side:
        raise ValueError(
            f"pixel_values has tiles of {height} by {width}; pass squares with a multiple of {config.scale_factor} "
            "patches a side, as the model's own processor does."
        )
    inputs = {"pixel_values": pixel_values}
    if pixel_attention_mask is not None:
        if pixel_attention_mask.shape != (rows, tiles, height, width):
            raise ValueError(
                f"pixel_attention_mask has shape {tuple(pixel_attention_mask.shape)}; "
                f"pass {(rows, tiles, height, width)}, like pixel_values without its channels."
            )
        inputs["pixel_attention_mask"] = pixel_attention_mask
    return [
        Image({name: values[row, tile][None, None] for name, values in inputs.items()}, side**2)
        for row, tile in pixel_values.flatten(2).any(2).nonzero().tolist()
    ]


def _check_axes(name: str, values: Tensor, *axes: str | int) -> None:
    """Raises unless `values` has these axes: a number is a size, and a name allows any."""
    # The encoder would fail too, but only on the ranks that hold the image, and the others would wait for them.
    sizes = zip(values.shape, axes, strict=False)
    if values.ndim != len(axes) or any(isinstance(axis, int) and size != axis for size, axis in sizes):
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}; "
            f"pass ({', '.join(map(str, axes))}), as the model's own processor does."
        )


def _patch_values(vision: Any) -> int:
    return vision.in_channels * vision.temporal_patch_size * vision.patch_size**2


def _blank_patches(vision: Any) -> dict[str, Tensor]:
    side, values = vision.spatial_merge_size, _patch_values(vision)
    return {"pixel_values": torch.ones(side * side, values), "image_grid_thw": torch.tensor([[1, side, side]])}


def _blank_square(vision: Any) -> dict[str, Tensor]:
    return {"pixel_values": torch.ones(1, vision.num_channels, vision.image_size, vision.image_size)}


def _blank_tile(vision: Any) -> dict[str, Tensor]:
    return {"pixel_values": _blank_square(vision)["pixel_values"][None]}


_QWEN = Family(("pixel_values", "image_grid_thw"), _split_patches, _blank_patches, "mm_token_type_ids", has_mrope=True)
_SMOLVLM = Family(("pixel_values", "pixel_attention_mask"), _split_tiles, _blank_tile, axis=1)
FAMILIES = {  # by model type
    "gemma3": Family(("pixel_values",), _split_squares, _blank_square, "token_type_ids", is_bidirectional=True),
    **dict.fromkeys(["idefics3", "smolvlm"], _SMOLVLM),
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], _QWEN),
}
