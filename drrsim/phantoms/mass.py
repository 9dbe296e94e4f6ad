"""The shape of a synthetic tumour, and a place for it."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from drrsim.arguments import Floats
from drrsim.phantoms.shapes import Field, Piece, Shape

TUMOR_HU = 35
USUAL_DIAMETERS_MM, DIAMETER_LIMITS_MM = (20, 35), (4, 60)
PLEURA_GAP_MM = 3.0

_LOBES, _RIPPLES = 11, 6
# Directions over which the volume is averaged.
_RAYS = 600


class Mass:
    """A knobbly oval with lobes, broad and narrow, that has the volume of a sphere of `diameter_mm`."""

    def __init__(self, diameter_mm: float, rng: np.random.Generator) -> None:
        axes = rng.normal(size=(_LOBES + 1, 3))
        self._long_axis, *lobe_axes = (axes / np.linalg.norm(axes, axis=1, keepdims=True)).tolist()
        self._stretch = rng.uniform(0, 0.4)
        heights, narrowness = rng.uniform(0.15, 0.45, _LOBES).tolist(), rng.uniform(5, 18, _LOBES).tolist()
        self._lobes = list(zip(lobe_axes, heights, narrowness, strict=True))
        # A Fibonacci spiral covers the sphere evenly.
        z, turn = 1 - (2 * np.arange(_RAYS) + 1) / _RAYS, np.pi * (3 - np.sqrt(5)) * np.arange(_RAYS)
        self._rays = np.column_stack(
            [np.sqrt(1 - z * z) * np.cos(turn), np.sqrt(1 - z * z) * np.sin(turn), z]
        )
        radii = self._relative_radius(*self._rays.T)
        self._unit_mm = diameter_mm / 2 / float(np.cbrt(np.mean(radii**3)))
        self._radii_mm = self._unit_mm * radii
        self.centroid_mm: Floats = np.average(0.75 * self.envelope_mm(0), axis=0, weights=radii**3)

    def envelope_mm(self, gap_mm: float) -> Floats:
        """Points `[n, 3]` about the origin, `gap_mm` outside the surface."""
        return self._rays * (self._radii_mm[:, None] + gap_mm)

    def shape(self, center_mm: Floats, scale: ArrayLike = (1, 1, 1)) -> Shape:
        """The mass about `center_mm`, in a frame that `scale` will stretch."""
        stretches = np.asarray(scale, float)

        def distance(x: Field, y: Field, z: Field) -> Field:
            x, y, z = ((axis - at) * by for axis, at, by in zip((x, y, z), center_mm, stretches, strict=True))
            length = np.sqrt(x * x + y * y + z * z) + 1e-9
            return length - self._unit_mm * self._relative_radius(x / length, y / length, z / length)

        # The tip of a lobe can lie between the rays.
        reach = 1.1 * self._radii_mm.max() / stretches
        return [Piece(distance, center_mm - reach, center_mm + reach)]

    def _relative_radius(self, x: Field, y: Field, z: Field) -> Field:
        def cosine(axis: list[float]) -> Field:
            return axis[0] * x + axis[1] * y + axis[2] * z

        lobes = [height * np.exp(narrow * (cosine(axis) - 1)) for axis, height, narrow in self._lobes]
        ripples = sum(0.035 * np.sin(narrow * cosine(axis)) for axis, _, narrow in self._lobes[:_RIPPLES])
        return 1 + self._stretch * cosine(self._long_axis) ** 2 + np.max(lobes, axis=0) + ripples


def roomy_place_mm(
    points_mm: Floats, depth_mm: Callable[[Floats], Floats], envelope_mm: Floats, rng: np.random.Generator
) -> Floats | None:
    """A random one of `points_mm` about which all of `envelope_mm` has some depth, if there is one."""
    least_depth_mm = 0.8 * np.linalg.norm(envelope_mm, axis=1).min()
    deep_mm = rng.permutation(points_mm[depth_mm(points_mm) > least_depth_mm])
    return next((point for point in deep_mm if (depth_mm(point + envelope_mm) > 0).all()), None)
