"""Painting markers out of a frame."""

import numpy as np
from scipy import ndimage

from drrsim.recorded.conversion import Attenuation

_WIDEST_MM, _LONGEST_MM, _RIM_MM = 5.0, 14.0, 1.5
# A marker stands out by both: this share of the image's range, and this many times its usual texture.
_LEAST_CONTRAST, _LEAST_SPREADS = 0.06, 6


def painted_out(line_integrals: Attenuation, pixel_mm: float) -> Attenuation:
    """`[H, W]` with each small, dense spot filled from around it. `pixel_mm` is at the isocentre."""
    is_known = np.isfinite(line_integrals)
    if not is_known.any():
        return line_integrals
    low, middle, high = np.quantile(line_integrals[is_known], (0.05, 0.5, 0.95))
    image = np.where(is_known, line_integrals, np.float32(middle))
    smooth = ndimage.gaussian_filter(image, 0.6)
    peaks = smooth - ndimage.grey_opening(smooth, max(round(_WIDEST_MM / pixel_mm), 3) | 1)
    usual = np.median(peaks)
    least = usual + max(
        _LEAST_CONTRAST * (high - low), _LEAST_SPREADS * 1.5 * np.median(np.abs(peaks - usual))
    )
    labels, _ = ndimage.label(peaks > least)
    rim_px, painted = max(round(_RIM_MM / pixel_mm), 1), line_integrals.copy()
    for label, place in enumerate(ndimage.find_objects(labels), 1):
        if max(labels[place].shape) * pixel_mm <= _LONGEST_MM:
            around = tuple(
                slice(max(part.start - 3 * rim_px - 2, 0), part.stop + 3 * rim_px + 2) for part in place
            )
            spot = ndimage.binary_dilation(labels[around] == label, np.ones((3, 3)), rim_px)
            is_clear = (
                ~ndimage.binary_dilation(labels[around] > 0, np.ones((3, 3)), rim_px) & is_known[around]
            )
            sums, weights = (
                ndimage.gaussian_filter(one, 1.5 * rim_px)
                for one in (image[around] * is_clear, 1.0 * is_clear)
            )
            spot &= is_known[around] & (weights > 0)
            painted[around][spot] = sums[spot] / weights[spot]
    return painted
