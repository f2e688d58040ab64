"""Pairs a batch's placeholder tokens with its images."""

from typing import NamedTuple

import numpy as np

from ..layout.batch import Batch, Indices, offsets


class ImageTokens(NamedTuple):
    """Where the images are in plain order. A run is a stretch of placeholders in one sample, of one image or more."""

    tokens: Indices  # the placeholders
    sizes: Indices  # (images,) how many of those each image fills
    runs: Indices  # (runs + 1,) offsets into the images

    @property
    def starts(self) -> Indices:
        """(images,) each image's first token."""
        return self.tokens[offsets(self.sizes)[:-1]]

    @property
    def run_sizes(self) -> Indices:
        return np.diff(offsets(self.sizes)[self.runs])


def place_images(batch: Batch, is_image: Indices, sizes: list[int], advice: str) -> ImageTokens:
    """Deals the tokens marked in `is_image` (T,) out to images of these sizes. `advice` ends the error for a misfit."""
    tokens, bounds = np.flatnonzero(is_image), offsets(np.array(sizes, np.int64))
    if len(tokens) != bounds[-1]:
        raise ValueError(
            f"The batch has {len(tokens)} image placeholders, but its {len(sizes)} images fill {bounds[-1]}; {advice}"
        )
    firsts = np.flatnonzero((np.diff(tokens, prepend=-2) != 1) | np.isin(tokens, batch.bounds))
    if (inside := np.setdiff1d(firsts, bounds)).size:
        row, column = divmod(int(batch.batch_index[tokens[inside[0]]]), batch.shape[1])
        image = int(np.searchsorted(bounds, inside[0])) - 1
        raise ValueError(
            f"The placeholders from row {row}, column {column} on start in the middle of image {image}, "
            f"which fills {sizes[image]}; {advice}"
        )
    return ImageTokens(tokens, np.diff(bounds), np.append(np.searchsorted(bounds, firsts), len(sizes)))
