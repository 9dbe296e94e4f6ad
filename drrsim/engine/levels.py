"""Antialiasing: for each size of pixel, a copy of a grid that is blurred as such a pixel blurs."""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from drrsim.engine.grid import PreparedGrid
from drrsim.engine.prefilter import blurred
from drrsim.errors import InputError
from drrsim.geometry import Views

_KEPT_LEVELS = 4
_MOST_ASPECT = 1.5
# No level has more voxels than both this and its grid.
_SMALL_VOXELS = 8_000_000
# Interpolating a level blurs a little more than the pixel does. Finer voxels cut that, and cost time.
_VOXELS_PER_PIXEL = 3
# Pixels finer than this resolve the voxels.
_FINEST_VOXELS = 1.5
# A bend within this many pixels is lost in the blur.
_CHORD_PIXELS = 2.5


def coarse_pixel_mm(views: Views, voxel_mm: float) -> float | None:
    """The size of the pixels at the isocentre, unless they resolve the voxels."""
    sizes_mm, sides_mm = views.pixel_at_isocenter_mm(), np.linalg.norm(views.vectors[:, 2:], axis=-1)
    aspect = (sides_mm.max(axis=1) / sides_mm.min(axis=1)).max()
    if sizes_mm.max() * np.sqrt(aspect) < _FINEST_VOXELS * voxel_mm:
        return None
    if aspect > _MOST_ASPECT:
        raise InputError(
            f"antialias needs nearly square pixels, but these are {aspect:.2g} times as long as wide"
        )
    if not sizes_mm.max() <= 1.01 * sizes_mm.min():
        raise InputError("antialias needs one pixel size at the isocentre; render each tube on its own")
    # Rounding errors must not make a new level, even where the fifth digit is a tie.
    return float(f"{np.round(sizes_mm[0], 8):.4g}")


def levels_of(grid: PreparedGrid) -> Callable[[float], PreparedGrid]:
    """From a pixel's size to its level, of which the last few are kept. `grid` must have kept its counts."""
    return lru_cache(_KEPT_LEVELS)(partial(_level, grid))


def _level(grid: PreparedGrid, pixel_mm: float) -> PreparedGrid:
    counts = grid.counts()
    voxel_mm = np.cbrt(counts.voxel_mm3)
    if pixel_mm < _FINEST_VOXELS * voxel_mm:
        return grid
    step_mm, box_mm = pixel_mm / _VOXELS_PER_PIXEL, pixel_mm
    finest_mm = voxel_mm * min(np.cbrt(counts.array.size / _SMALL_VOXELS), 1)
    if step_mm < finest_mm:
        # Interpolating this level supplies the rest of the pixel's variance.
        step_mm, box_mm = finest_mm, np.sqrt(pixel_mm**2 - 2 * finest_mm**2)
    return grid.with_counts(blurred(counts, step_mm, (box_mm,), grid.extended), _CHORD_PIXELS * pixel_mm)
