"""Fields of any shape that are little larger than a marker, as in a test of the isocentre."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, spatial

from drrsim.arguments import Floats
from drrsim.io.frame_files import Greys

_WIDEST_MM, _PENUMBRA_MM = 80, 4
# Of the step from the shade to the field. A few pixels may be brighter, such as a caption's.
_MOST_LEAK, _MOST_LEAKING_SHARE = 0.05, 0.02


class Shade(NamedTuple):
    """The brightness round a small field, and the most that leaks into it."""

    level: float
    leak: float

    def open_pixels(self, brightness: Greys, pixel_mm: float) -> NDArray[np.bool_]:
        """Inside the middle of the penumbra. A marker as dark as the shade is a hole, which is filled."""
        dose = brightness - self.level
        nearby = ndimage.maximum_filter(dose, 2 * int(np.ceil(_PENUMBRA_MM / pixel_mm)) + 1)
        return ndimage.binary_opening(ndimage.binary_fill_holes(dose > np.maximum(nearby / 2, self.leak)))


def shade_around(brightness: Greys, pixel_mm: float, place_px: Floats, reach_mm: float) -> Shade | None:
    """None unless all is in even shade, but for a small field within reach of this column and row."""
    smooth = ndimage.uniform_filter(brightness, 3)
    level = float(np.median(np.concatenate([smooth[0], smooth[-1], smooth[:, 0], smooth[:, -1]])))
    rows, columns = np.indices(smooth.shape)
    is_near = np.hypot(columns - place_px[0], rows - place_px[1]) * pixel_mm <= reach_mm
    if (leak := _MOST_LEAK * (float(smooth[is_near].max(initial=level)) - level)) <= 0:
        return None
    parts = ndimage.label(smooth > level + leak)[0]
    field = np.isin(parts, parts[is_near & (parts > 0)])
    box = ndimage.find_objects(field.astype(np.uint8))[0]
    is_enclosed = all(0 < own.start < own.stop < side for own, side in zip(box, field.shape, strict=True))
    if not is_enclosed or max(field[box].shape) * pixel_mm > _WIDEST_MM:
        return None
    is_even = (np.abs(smooth[~field] - level) > leak).mean() <= _MOST_LEAKING_SHARE
    return Shade(level, leak) if is_even else None


def penumbra(attenuation: Greys, is_open: NDArray[np.bool_]) -> Floats:
    """The highest convex surface below the open pixels. It follows the edge, and passes under a marker."""
    places, surface = np.argwhere(is_open), np.zeros(is_open.shape)
    if not len(places) or not (span := float(np.ptp(attenuation[is_open]))):
        return surface
    heights = attenuation[is_open] / np.float64(span)
    # A point above the others keeps the hull from being flat.
    lid = (*places.mean(axis=0), heights.max() + 1)
    planes = spatial.ConvexHull(np.vstack([np.column_stack([places, heights]), lid])).equations
    planes = planes[planes[:, 2] < -1e-3]
    lowest = np.full(len(places), -np.inf)
    for down, right, up, offset in planes:
        np.maximum(lowest, (places @ (down, right) + offset) / -up, out=lowest)
    surface[is_open] = lowest * span
    return surface
