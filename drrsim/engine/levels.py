"""Antialiasing: for each size of pixel, a copy of a grid that is blurred as such a pixel blurs."""

from functools import lru_cache, partial

import numpy as np

from drrsim.engine.grid import PreparedGrid
from drrsim.engine.prefilter import blurred
from drrsim.errors import InputError
from drrsim.geometry import Views

_KEPT_LEVELS = 4


class Levels:
    """`grid` must have kept its counts."""

    def __init__(self, grid: PreparedGrid) -> None:
        self._level = lru_cache(_KEPT_LEVELS)(partial(_level, grid))

    def for_views(self, views: Views) -> PreparedGrid:
        sizes_mm = views.pixel_at_isocenter_mm()
        if not sizes_mm.max() <= 1.01 * sizes_mm.min():
            raise InputError("antialias needs one pixel size at the isocentre; render each tube on its own")
        # Steps of 2 % keep rounding from making a new level.
        return self._level(float(1.02 ** np.rint(np.log(sizes_mm[0]) / np.log(1.02))))


def _level(grid: PreparedGrid, pixel_mm: float) -> PreparedGrid:
    assert grid.counts is not None
    if pixel_mm < grid.counts.spacing.min() / 4:
        return grid
    # This tent, and the one that interpolates the level, together have the variance of a pixel's square.
    return grid.with_counts(blurred(grid.counts, pixel_mm / 2, subdivides=False))
