"""Blurred copies of a volume, on coarser voxels."""

import numpy as np
from numpy.typing import NDArray

from drrsim.anatomy import Volume
from drrsim.arguments import Floats

# Each new voxel is made in a block of this many, from only the old voxels that the block can reach.
_BLOCK_VOXELS = 8


def blurred(volume: Volume, reach_mm: float, *, subdivides: bool) -> Volume:
    """The interpolated volume under a tent that reaches this far each way, sampled at that spacing.

    The total and the centroid are kept exactly. Unless it `subdivides`, an axis whose voxels are already
    larger keeps them, and is blurred by the same variance.
    """
    widths = reach_mm / volume.spacing
    steps = widths if subdivides else np.maximum(widths, 1)
    values, first = volume.array, np.empty(3)
    # In the order of storage, so that each pass reads runs of neighbouring voxels.
    for axis in sorted(range(3), key=lambda axis: -abs(values.strides[2 - axis])):
        planes, step = np.moveaxis(values, 2 - axis, 0), steps[axis]
        places = np.arange(-np.ceil(1 / step), np.ceil(len(planes) / step) + 1) * step
        first[axis] = places[0]
        values = np.moveaxis(_filtered(planes, places, step, (widths[axis] / step) ** 2), 0, 2 - axis)
    return Volume(values, volume.spacing * steps, volume.to_lps(first), volume.direction)


def _filtered(planes: NDArray[np.number], places: Floats, width: float, share: float) -> NDArray[np.float32]:
    result = np.empty((len(places), *planes.shape[1:]), np.float32)
    for start in range(0, len(places), _BLOCK_VOXELS):
        block = places[start : start + _BLOCK_VOXELS]
        low, high = np.clip([block[0] - width, block[-1] + width + 2], 0, len(planes)).astype(int)
        distances = block[:, None] - np.arange(low, high)
        weights = (share * _overlap(distances, width) + (1 - share) * (distances == 0)).astype(np.float32)
        # Unlike matmul, einsum starts no BLAS threads, which would go on spinning beside the kernels'.
        np.einsum(
            "ij,jkl->ikl", weights, planes[low:high].astype(np.float32), out=result[start:][: len(block)]
        )
    return result


def _overlap(distance: Floats, width: float) -> Floats:
    """∫ (a voxel's unit tent) × (a tent of unit area and this half-width), their centres `distance` apart."""
    second_difference = (-1, 1), (0, -2), (1, 1)
    cubes = (
        a * b * np.maximum(i + j * width - np.abs(distance), 0) ** 3
        for i, a in second_difference
        for j, b in second_difference
    )
    return sum(cubes, np.zeros(())) / (6 * width**2)
