"""Carrying a target from the phases on which it was drawn to a model's own CT, and on to the others."""

from collections.abc import Sequence

import numpy as np

from drrsim.anatomy import Volume
from drrsim.anatomy.resampling import resampled
from drrsim.engine.deformation import Deformation
from drrsim.engine.fields import deformed_centroids_mm
from drrsim.engine.locator import REACH, Locator
from drrsim.motion.warping import empty_grid, inverted, nodes_mm, warped

# A small mask is subdivided to about this many voxels a side, so that interpolating it does not wear it down.
_FINE_SIDE = 48
_MOST_SUBDIVISIONS = 4
_VOLUME_POINTS = 100_000


def carried_target(masks: Sequence[Volume], fields: Sequence[Volume]) -> Volume:
    """The mean of `masks`, each moved back through the field that deforms the CT into its phase.

    Deformed again, it has the drawn volume and, on average over the masks, exactly the drawn centroid.
    """
    boxes = [_bordered(mask) for mask in masks]
    grid = _grid_around(boxes, fields)
    total = sum(warped(box, inverted(field), grid).array for box, field in zip(boxes, fields, strict=True))
    target = grid.with_array(np.divide(total, len(masks)).clip(0, 1)).cropped()
    drawn_mm = np.array([box.centroid_mm() for box in boxes])
    for _ in range(2):
        target.origin += (drawn_mm - deformed_centroids_mm(target, list(fields))).mean(axis=0)
    return target.compacted()


def deformed_target(target: Volume, field: Volume) -> Volume:
    """`target` as `field` deforms it, on a small grid of its own."""
    box = _bordered(target)
    grid = _grid_around([box], [inverted(field)])
    return grid.with_array(warped(box, field, grid).array.clip(0, 1)).compacted()


def volume_ratio(target: Volume, field: Deformation, locator: Locator) -> float:
    """The deformed target's volume over its own. `locator` is the target's."""
    box, (least_mm, most_mm) = _bordered(target), locator.find([field])[0, REACH]
    corners_mm, volume_mm3 = box.corners_mm(), box.array.sum(dtype=np.float64) * box.voxel_mm3
    low_mm, high_mm = corners_mm.min(axis=0) - most_mm, corners_mm.max(axis=0) - least_mm
    step_mm = np.cbrt(np.prod(high_mm - low_mm) / _VOLUME_POINTS)
    lattice = empty_grid(np.ceil((high_mm - low_mm) / step_mm).astype(int) + 1, (step_mm,) * 3, low_mm)
    return float(warped(box, field, lattice).array.sum(dtype=np.float64) * step_mm**3 / volume_mm3)


def _bordered(mask: Volume) -> Volume:
    box = mask.cropped()
    return Volume(np.pad(box.array, 1), box.spacing, box.to_lps((-1, -1, -1)), box.direction)


def _grid_around(boxes: Sequence[Volume], fields: Sequence[Volume]) -> Volume:
    """Finer than the first box, and large enough for all of them once they have moved."""
    first, ends = boxes[0], []
    for box, field in zip(boxes, fields, strict=True):
        size = np.minimum(box.shape[::-1], _FINE_SIDE)
        spacing = box.spacing * np.subtract(box.shape[::-1], 1) / (size - 1)
        lattice = empty_grid(size, spacing, box.origin, box.direction)
        index = first.to_index(nodes_mm(lattice) + resampled(field, lattice).array).reshape(-1, 3)
        ends += [index.min(axis=0), index.max(axis=0)]
    low, high = np.floor(np.min(ends, axis=0)), np.ceil(np.max(ends, axis=0))
    factors = np.minimum(np.ceil(_FINE_SIDE / np.array(first.shape[::-1])), _MOST_SUBDIVISIONS)
    size = ((high - low) * factors).astype(int) + 1
    return empty_grid(size, first.spacing / factors, first.to_lps(low), first.direction)
