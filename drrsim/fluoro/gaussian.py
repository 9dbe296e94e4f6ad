"""The weights of the kernels' Gaussian blurs."""

import numpy as np
from numpy.typing import ArrayLike

from drrsim.arguments import Floats, finite
from drrsim.errors import InputError

# Blurs are cut at this many standard deviations, as SciPy's are.
_TRUNCATE = 4


def widest_sigma_px(radius_px: int) -> float:
    """A filter of this radius holds any blur below it."""
    return (radius_px + 0.5) / _TRUNCATE


def gaussian_weights(sigma_px: ArrayLike, radius_px: int) -> Floats:
    """`[..., radius_px + 1]`: normalised, from the centre outwards. A width of zero changes nothing."""
    sigma, steps = np.maximum(sigma_px, 1e-3)[..., None], np.arange(radius_px + 1)
    weights = np.exp(-0.5 * (steps / sigma) ** 2) * (steps <= _TRUNCATE * sigma + 0.5)
    return weights / (2 * weights.sum(axis=-1, keepdims=True) - weights[..., :1])


def checked_weights(name: str, sigma_px: ArrayLike, radius_px: int) -> Floats:
    widths_px = finite(name, sigma_px)
    if not 0 <= widths_px.min() <= widths_px.max() < widest_sigma_px(radius_px):
        raise InputError(
            f"{name} must be from 0 to below {widest_sigma_px(radius_px):g} pixels, not {widths_px.max():g}"
        )
    return gaussian_weights(widths_px, radius_px)
