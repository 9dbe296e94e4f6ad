"""Integrals along bent rays in float64, with the field evaluated at every sample. It shares no code with the
kernels."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import map_coordinates

from drrsim.anatomy import Volume
from drrsim.arguments import Floats, one_of
from drrsim.geometry import Placement, Views

# From LPS points `[N, 3]` to their displacements.
FieldFunction = Callable[[Floats], Floats]

_SAMPLES_PER_VOXEL = {"trilinear": 3, "siddon": 24}
_BATCH_SAMPLES = 200_000


def interpolated(field: Volume) -> FieldFunction:
    parts = np.moveaxis(field.array.astype(np.float64), -1, 0).copy()

    def displacement_mm(points_mm: Floats) -> Floats:
        index = field.to_index(points_mm).T[::-1]
        return np.stack([map_coordinates(part, index, order=1, mode="nearest") for part in parts], axis=-1)

    return displacement_mm


def _values_on_rays(
    volume: Volume, starts_mm: Floats, steps_mm: Floats, count: int, field: FieldFunction, method: str
) -> Floats:
    points_mm = (starts_mm[:, None] + (np.arange(count)[:, None] + 0.5) * steps_mm[:, None]).reshape(-1, 3)
    index = volume.to_index(points_mm + field(points_mm)).T[::-1]
    order = 1 if method == "trilinear" else 0
    values = map_coordinates(volume.array, index, np.float64, order=order, mode="grid-constant")
    return values.reshape(len(starts_mm), count)


def trace(
    volume: Volume,
    views: Views,
    patient: Placement,
    method: str,
    field: Volume,
    exact: FieldFunction | None = None,
    refinement: int = 1,
) -> tuple[Floats, Floats]:
    """Each ray's integral in value × mm, and its peak, `[N, H, W]`.

    `exact` is the function that `field` samples, to use in its place. `refinement` multiplies the samples,
    which an image of a few voxels needs.
    """
    function, reach_mm = exact or interpolated(field), np.linalg.norm(field.array, axis=-1).max() + 1
    samples = refinement * _SAMPLES_PER_VOXEL[one_of("method", method, _SAMPLES_PER_VOXEL)]
    step_mm = volume.spacing.min() / samples
    pixels = np.moveaxis(np.indices(views.shape)[::-1], 0, -1).reshape(1, -1, 2).repeat(len(views), axis=0)
    starts, ends = (points.reshape(-1, 3) for points in views.rays(pixels, patient))
    lengths = np.linalg.norm(ends - starts, axis=1)
    directions = (ends - starts) / lengths[:, None]
    # Each ray is sampled only inside a sphere that holds all that can move.
    corners = volume.to_lps(np.indices((2, 2, 2)).reshape(3, 8).T * np.add(volume.shape[::-1], 1) - 1)
    radius = np.linalg.norm(corners - volume.center_mm, axis=1).max() + reach_mm
    nearest = np.vecdot(volume.center_mm - starts, directions)
    miss_squared = np.vecdot(volume.center_mm - starts, volume.center_mm - starts) - nearest**2
    half_chords = np.sqrt(np.maximum(radius**2 - miss_squared, 0))
    enters, leaves = (np.clip(nearest + sign * half_chords, 0, lengths) for sign in (-1, 1))
    count = math.ceil(2 * radius / step_mm)
    steps = (leaves - enters) / count
    integrals, peaks = np.zeros((2, len(starts)))

    def measure(rays: NDArray[np.intp]) -> None:
        first_mm = starts[rays] + enters[rays, None] * directions[rays]
        values = _values_on_rays(
            volume, first_mm, steps[rays, None] * directions[rays], count, function, method
        )
        integrals[rays], peaks[rays] = values.sum(axis=1) * steps[rays], values.max(axis=1)

    hits = np.flatnonzero(steps)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(measure, np.array_split(hits, len(hits) * count // _BATCH_SAMPLES + 1)))
    return integrals.reshape(len(views), *views.shape), peaks.reshape(len(views), *views.shape)
