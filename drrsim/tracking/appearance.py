"""What images show without a network: whether they are blank, their coarse look, and a target's shadow."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from drrsim.arguments import Floats

_BLOCKS, _SAMPLED_PX = 8, 64
# A windowed radiograph spans over a hundred. The degradation alone gives a blank frame up to about eight.
_LEAST_RANGE_GREYS = 16
# The surround is a ring this many of the target's radii wide.
_RING_RADII = 0.3


class Appearance:
    """Of images `[N, H, W]`, inside the field mask `[H, W]`."""

    def __init__(self, field: NDArray[np.bool_]) -> None:
        self._field = field
        step = max(min(field.shape) // _SAMPLED_PX, 1)
        self._sampled = np.s_[..., step // 2 :: step, step // 2 :: step]
        self._inside = field[self._sampled]
        self._starts = [np.arange(_BLOCKS) * side // _BLOCKS for side in self._inside.shape]
        counts = self._sums(self._inside)
        self._is_full = counts >= counts.max() / 2
        self._counts = counts[self._is_full]

    def is_blank(self, images: NDArray[Any]) -> bool:
        """Whether any of them is."""
        return bool(np.ptp(self._blocks(images), axis=1).min() < _LEAST_RANGE_GREYS)

    def looks(self, images: NDArray[Any]) -> Floats:
        """Thumbnails as rows, scaled so that their products are correlations."""
        offsets = (blocks := self._blocks(images)) - blocks.mean(axis=1, keepdims=True)
        return offsets / np.linalg.norm(offsets, axis=1, keepdims=True).clip(1e-9)

    def shadow(self, images: NDArray[Any], masks: NDArray[np.bool_]) -> float:
        """How much darker the masks are than their surrounds, in the images' own spread."""
        depths = []
        for image, mask, spread in zip(images, masks, self._blocks(images).std(axis=1), strict=True):
            width_px = max(round(_RING_RADII * np.sqrt(mask.sum() / np.pi)), 1)
            ring = ndimage.binary_dilation(mask, iterations=width_px) & ~mask & self._field
            if ring.any():
                depths.append((image[ring].mean() - image[mask].mean()) / max(spread, 1))
        return float(np.sum(depths) / len(images))

    def _blocks(self, images: NDArray[Any]) -> Floats:
        return self._sums(images[self._sampled] * self._inside)[:, self._is_full] / self._counts

    def _sums(self, values: NDArray[Any]) -> Floats:
        rows = np.add.reduceat(values.astype(float), self._starts[0], axis=-2)
        return np.add.reduceat(rows, self._starts[1], axis=-1)
