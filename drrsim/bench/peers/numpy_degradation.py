"""Yan et al.'s Algorithm 1 in plain NumPy and SciPy, one uint8 `[H, W]` image at a time.

It is the truth and the baseline for the fused kernel, so it shares no code and no constants with it. The
polynomials and the two layers' means and deviation are from the authors' program.
"""

from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyval
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from drrsim.arguments import Floats

Grey = NDArray[np.uint8]

NOMINAL_SIDE_PX = 256
FIELD_RADIUS_PX = 124
OFFSET_VARIANCE_PX2 = 30
MAX_PROBABILITY, MAX_AMPLITUDE = 0.92, 16
FIRST_MEAN, FIRST_BLUR_PX = 7, 2
SECOND_MEAN, SECOND_DEVIATION = 6, 8

# Coefficients of the grey level's powers 0 … 10.
# fmt: off
_PROBABILITY_POLYNOMIAL = (
    -4.16140640e+00, 5.49064559e-01, -3.06594141e-02, 9.49310219e-04, -1.78007921e-05, 2.12708277e-07,
    -1.65394930e-09, 8.32232741e-12, -2.60897803e-14, 4.62481576e-17, -3.53588299e-20,
)
_AMPLITUDE_POLYNOMIAL = (
    -4.29686757e+01, 5.71962084e+00, -3.11870511e-01, 9.45399391e-03, -1.75439648e-04, 2.09435941e-06,
    -1.63778491e-08, 8.32438135e-11, -2.64339500e-13, 4.75459543e-16, -3.69212867e-19,
)
# fmt: on
PROBABILITY_CURVE = np.maximum(polyval(np.arange(256.0), _PROBABILITY_POLYNOMIAL), 0)
AMPLITUDE_CURVE = np.maximum(polyval(np.arange(256.0), _AMPLITUDE_POLYNOMIAL), 0)


class Parameters(NamedTuple):
    """What is drawn afresh for each image. Lengths are in pixels of a 256 px image, and scale with it."""

    offset_column_px: float
    offset_row_px: float
    flat_radius_px: float
    base_probability: float
    base_amplitude: float


def draw_parameters(rng: np.random.Generator) -> Parameters:
    column_px, row_px = rng.normal(0, np.sqrt(OFFSET_VARIANCE_PX2), 2).tolist()
    return Parameters(column_px, row_px, rng.uniform(103, 113), rng.uniform(0.35, 0.37), rng.uniform(1.8, 2))


def noise_maps(image: Grey, parameters: Parameters) -> tuple[Floats, Floats]:
    """Each pixel's chance of noise, and the standard deviation of its first layer."""
    columns, rows = _nominal_coordinates_px(image)
    squared_distance = (columns - parameters.offset_column_px) ** 2 + (rows - parameters.offset_row_px) ** 2
    radial = 1 - np.exp(squared_distance / (-2 * parameters.flat_radius_px**2))
    # It grows with distance, so its largest value is at the corner farthest from the beam.
    farthest = radial.max()

    def scaled(curve: Floats, base: float, maximum: float) -> Floats:
        gain = (maximum - base) / (curve.max() * (base + farthest))
        return base + (gain * curve).take(image) * (base + radial)

    return (
        scaled(PROBABILITY_CURVE, parameters.base_probability, MAX_PROBABILITY),
        scaled(AMPLITUDE_CURVE, parameters.base_amplitude, MAX_AMPLITUDE),
    )


def apply_noise(
    image: Grey,
    probability: Floats,
    amplitude: Floats,
    uniform: Floats,
    first_normal: Floats,
    second_normal: Floats,
) -> Grey:
    """The degraded image, given one uniform and two standard normal numbers for each pixel."""
    noisy = uniform < probability
    first_layer = gaussian_filter(noisy * (FIRST_MEAN + amplitude * first_normal), FIRST_BLUR_PX)
    blend = image + first_layer + noisy * (SECOND_MEAN + SECOND_DEVIATION * second_normal)
    columns, rows = _nominal_coordinates_px(image)
    return np.rint(blend.clip(0, 255)).astype(np.uint8) * (columns**2 + rows**2 <= FIELD_RADIUS_PX**2)


def degrade(image: Grey, rng: np.random.Generator) -> Grey:
    probability, amplitude = noise_maps(image, draw_parameters(rng))
    first_normal, second_normal = rng.standard_normal((2, *image.shape))
    return apply_noise(image, probability, amplitude, rng.random(image.shape), first_normal, second_normal)


def _nominal_coordinates_px(image: Grey) -> tuple[Floats, Floats]:
    """Columns `[W]` and rows `[H, 1]` from the image's centre, in pixels of a 256 px image."""
    rows, columns = (
        (np.arange(side) - (side - 1) / 2) * NOMINAL_SIDE_PX / min(image.shape) for side in image.shape
    )
    return columns, rows[:, None]
