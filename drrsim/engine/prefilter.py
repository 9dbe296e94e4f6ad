"""Blurred copies of a volume, on other voxels."""

import math
from itertools import product

import numpy as np
from numpy.typing import NDArray

from drrsim.anatomy import Volume
from drrsim.arguments import Floats

# New voxels are made this many at a time, from only the old ones that they can reach.
_BLOCK_VOXELS = 8


def blurred(
    volume: Volume, step_mm: float, boxes_mm: tuple[float, ...], extended: tuple[bool, bool] = (False, False)
) -> Volume:
    """The interpolated volume averaged over a cube of each width in turn, and sampled every `step_mm`.

    One cube of a whole number of steps keeps the total, and two keep the centroid too. `extended` says
    whether the first and the last slice are repeated. The result's are then the ones to repeat.
    """
    values, first = volume.array, np.empty(3)
    # In the order of storage, so that each pass reads runs of neighbouring voxels.
    for axis in sorted(range(3), key=lambda axis: -abs(values.strides[2 - axis])):
        planes, step = np.moveaxis(values, 2 - axis, 0), step_mm / volume.spacing[axis]
        # Interpolation is itself two boxes of one voxel.
        widths = [1, 1, *(boxes_mm / volume.spacing[axis])]
        margin = sum(widths) / 2
        before, after = repeats = extended if axis == 2 else (False, False)
        places = np.arange(-(margin // step) - before, (len(planes) - 1 + margin) // step + 1 + after) * step
        first[axis] = places[0]
        values = np.moveaxis(_filtered(planes, places, widths, repeats), 0, 2 - axis)
    return Volume(values, [step_mm] * 3, volume.to_lps(first), volume.direction)


def _filtered(
    planes: NDArray[np.number], places: Floats, widths: list[float], repeats: tuple[bool, bool]
) -> NDArray[np.float32]:
    result, reach = np.empty((len(places), *planes.shape[1:]), np.float32), sum(widths) / 2
    for start in range(0, len(places), _BLOCK_VOXELS):
        block = places[start : start + _BLOCK_VOXELS]
        sources = np.arange(math.floor(block[0] - reach), block[-1] + reach + 1, dtype=int)
        sources = sources[((sources >= 0) | repeats[0]) & ((sources < len(planes)) | repeats[1])]
        stored = sources.clip(0, len(planes) - 1)
        low, high = stored[0], stored[-1] + 1
        weights = np.add.reduceat(
            _convolved_boxes(block[:, None] - sources, widths), stored.searchsorted(range(low, high)), axis=1
        )
        # Unlike matmul, einsum starts no BLAS threads, which would go on spinning beside the kernels'.
        factors = weights.astype(np.float32), planes[low:high].astype(np.float32)
        np.einsum("ij,jkl->ikl", *factors, out=result[start : start + _BLOCK_VOXELS])
    return result


def _convolved_boxes(distances: Floats, widths: list[float]) -> Floats:
    """Boxes of unit area and these widths, as a sum of truncated powers."""
    degree, total = len(widths) - 1, np.zeros_like(distances)
    for signs in product((-1, 1), repeat=len(widths)):
        total += math.prod(signs) * np.maximum(np.dot(signs, widths) / 2 - np.abs(distances), 0) ** degree
    return total / (math.factorial(degree) * math.prod(widths))
