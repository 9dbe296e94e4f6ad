"""Shapes and points on a grid of any orientation or skew."""

from itertools import product

import numpy as np
from numpy.typing import NDArray

from drrsim.anatomy import Volume
from drrsim.arguments import Floats
from drrsim.phantoms.shapes import Field, Shape, bounds_mm, distance_mm

Box = tuple[slice, ...]

_MAX_SAMPLES_A_SIDE = 12


def box_around(grid: Volume, low_mm: Floats, high_mm: Floats) -> Box:
    """Slices (z, y, x) of the voxels that touch a box in LPS."""
    corners = grid.to_index([*product(*zip(low_mm, high_mm, strict=True))])[:, ::-1]
    ends = np.array([np.floor(corners.min(axis=0)), np.ceil(corners.max(axis=0)) + 1])
    return tuple(map(slice, *ends.clip(0, grid.shape).astype(int).tolist()))


def coverage(shape: Shape, grid: Volume) -> tuple[Box, Field]:
    """The box of voxels round `shape`, and the share of each that it fills."""
    low_mm, high_mm = bounds_mm(shape)
    box = box_around(grid, low_mm, high_mm)
    sample_mm = min(0.5, (high_mm - low_mm).min() / 16)
    counts = np.ceil(grid.spacing / sample_mm).clip(2, _MAX_SAMPLES_A_SIDE).astype(int)
    offsets = [*product(*((np.arange(count) + 0.5) / count - 0.5 for count in counts))]
    offsets_mm, edge_mm = grid.to_lps(offsets) - grid.origin, (grid.spacing / counts).mean()
    # A shape's distance can be twice the true one.
    reach_mm = 2 * np.linalg.norm(offsets_mm, axis=1).max() + edge_mm

    shares = np.zeros([side.stop - side.start for side in box], np.float32)
    rows, columns = np.mgrid[box[1:]]
    for z, plane in enumerate(shares, box[0].start):
        points_mm = grid.to_lps(np.stack([columns, rows, np.full_like(rows, z)], axis=-1))
        distance = distance_mm(shape, points_mm)
        is_edge = abs(distance) < reach_mm
        plane[distance < 0] = 1
        samples = distance_mm(shape, points_mm[is_edge, None] + offsets_mm)
        plane[is_edge] = (0.5 - samples / edge_mm).clip(0, 1).mean(axis=1)
    return box, shares


def empty_mask(grid: Volume) -> Volume:
    return grid.with_array(np.zeros(grid.shape, np.float32))


def spread(index: Floats, amounts: Floats, shape: tuple[int, ...]) -> tuple[tuple[Field, ...], Floats]:
    """Share out `amounts` at indices `[n, (x, y, z)]`, keeping their sum and their centroid.

    Returns the voxels, as (z, y, x), and what each receives.
    """
    cell, fraction = np.divmod(index[:, ::-1], 1)
    corners = np.array([*product((0, 1), repeat=3)])[:, None]
    shares = amounts * np.where(corners, fraction, 1 - fraction).prod(axis=-1)
    touched = np.ravel_multi_index(tuple((cell.astype(int) + corners).T), shape, mode="clip")
    voxels, slots = np.unique(touched.ravel(), return_inverse=True)
    return np.unravel_index(voxels, shape), np.bincount(slots, shares.T.ravel()).astype(float)


def is_within(grid: Volume, points_mm: Floats) -> NDArray[np.bool_]:
    sides = np.array(grid.shape[::-1])
    return np.asarray((abs(grid.to_index(points_mm) - (sides - 1) / 2) <= sides / 2).all(axis=-1))


def values_at(volume: Volume, points_mm: Floats, outside: float) -> Field:
    """The values of the voxels in which points `[..., 3]` lie."""
    index = np.rint(volume.to_index(points_mm)[..., ::-1]).clip(0, np.subtract(volume.shape, 1)).astype(int)
    values = volume.array[tuple(np.moveaxis(index, -1, 0))]
    return np.where(is_within(volume, points_mm), values, np.float32(outside))


def centers_mm(grid: Volume, where: Field) -> Floats:
    """The centres `[n, 3]` of the voxels at which `where` is true."""
    return grid.to_lps(np.argwhere(where)[:, ::-1])


def core_points_mm(mask: Volume) -> Floats:
    """The centres of the voxels that hold at least half of the mask's peak."""
    box = mask.cropped()
    return centers_mm(box, box.array >= box.array.max() / 2)


def depth_map_mm(grid: Volume, inside: Field) -> Volume:
    """Each voxel's distance from the nearest that is not `inside`, or lies beyond the grid."""
    from scipy.ndimage import distance_transform_edt

    return grid.with_array(distance_transform_edt(np.pad(inside, 1), grid.spacing[::-1])[1:-1, 1:-1, 1:-1])
