"""Displacement fields on the host."""

from itertools import product

import numpy as np

from drrsim.anatomy import Volume
from drrsim.arguments import Floats
from drrsim.errors import InputError


def smallest_jacobian(field: Volume) -> float:
    """The least local ratio of volumes, at any corner of any cell. The field folds unless it is positive."""
    points = field.array + field.to_lps(np.moveaxis(np.indices(field.array.shape[:3])[::-1], 0, -1))
    points = points.astype(np.float32)
    edges = [np.diff(points, axis=axis) for axis in (2, 1, 0)]
    least, sides = np.inf, (slice(None, -1), slice(1, None))
    for z, y, x in product(sides, repeat=3):
        volumes = (np.cross(edges[0][z, y], edges[1][z, :, x]) * edges[2][:, y, x]).sum(-1)
        least = min(least, float((volumes / np.linalg.det(field.affine)).min()))
    return least


def check_field(name: str, field: object) -> float:
    """Refuses what is no field, or folds. Returns the smallest Jacobian."""
    if not isinstance(field, Volume) or field.array.ndim != 4 or not np.isfinite(field.array).all():
        raise InputError(f"{name} must be a finite drrsim.Volume [z, y, x, 3]")
    if (least := smallest_jacobian(field)) <= 0:
        raise InputError(f"{name} folds space: its Jacobian falls to {least:.2g}")
    return least


def deformed_centroids_mm(mask: Volume, fields: list[Volume]) -> Floats:
    """The centroid of the mask under each field, `[N, 3]`."""
    from scipy.ndimage import map_coordinates

    mask, found = mask.cropped(), []
    for field in fields:
        reach = np.abs(field.array).max() + 4
        ends = mask.to_lps([[0, 0, 0], np.array(mask.array.shape[::-1]) - 1])
        axes = [
            np.arange(low - reach, high + reach, 2.0) for low, high in zip(*np.sort(ends, 0), strict=True)
        ]
        points = np.stack(np.meshgrid(*axes), -1).reshape(-1, 3)
        index = field.to_index(points).T[::-1]
        moves = [map_coordinates(field.array[..., axis], index, order=1, mode="nearest") for axis in range(3)]
        index = mask.to_index(points + np.stack(moves, -1)).T[::-1]
        weights = map_coordinates(mask.array.astype(np.float32), index, order=1, mode="grid-constant")
        found.append(np.average(points, 0, weights))
    return np.array(found)
