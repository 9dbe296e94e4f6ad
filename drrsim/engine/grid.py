"""A volume as the kernels read it: 16-bit counts, bordered by zeros, with the patient's long axis fastest."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drrsim import _native
from drrsim.anatomy import Volume
from drrsim.engine.backends import Backend
from drrsim.errors import InputError
from drrsim.geometry import Placement, Views
from drrsim.geometry.transforms import lps_from_table

# Roughness is estimated from about this many lines of voxels a side.
_LINES_PER_SIDE = 64
# Objects of only a few voxels reach this; a CT stays more than ten times below it.
_SHARP_ROUGHNESS = 0.5


class PreparedGrid:
    """`volume` is upright and cropped. `to_counts` converts it a plane at a time, so no full copy is made."""

    def __init__(
        self,
        volume: Volume,
        to_counts: Callable[[NDArray[Any]], NDArray[np.uint16]],
        value_per_count: float,
        placement: Placement,
        backend: Backend,
        least_taps: int = 1,
    ) -> None:
        border = _native.BORDER_BEFORE
        nz, ny, nx = (side + border + _native.BORDER_AFTER for side in volume.array.shape)
        voxel_count = nx * ny * nz + _native.TAIL_VOXELS
        if voxel_count >= 2**31:
            raise InputError(f"{volume} has more than 2³¹ voxels once its border is added")
        flat = np.zeros(voxel_count, np.uint16)
        inside = (slice(border, -_native.BORDER_AFTER),) * 3
        bordered = flat[: nx * ny * nz].reshape(ny, nx, nz)
        voxels = bordered[inside]
        depth, height, width = volume.array.shape
        shadows = [np.zeros(shape, bool) for shape in ((width, height), (height, depth), (depth, width))]
        for y in range(height):
            counts = to_counts(volume.array[:, y])
            voxels[y] = counts.T
            occupied = counts > 0
            shadows[0][:, y], shadows[1][y] = occupied.any(axis=0), occupied.any(axis=1)
            shadows[2] |= occupied

        lps_from_index = volume.affine
        lps_from_index[:3, 3] = volume.to_lps([-border] * 3)
        self.size_bytes = flat.nbytes
        self._backend, self._least_taps = backend, least_taps
        self._index_from_table = np.linalg.inv(lps_from_index) @ lps_from_table(placement)
        bend_power, line_power = roughness = _roughness(bordered)
        is_sharp = least_taps > 1 or bool(bend_power.sum() > _SHARP_ROUGHNESS**2 * line_power.min())
        self._stored = backend.store(flat, (ny, nx, nz), is_sharp)
        self.kernels = _native.Grid(
            size=(nx, ny, nz),
            mm_per_index=lps_from_index[:3, :3],
            hull=_hull(shadows),
            roughness=roughness,
            value_per_count=value_per_count,
            voxels=None if self._stored.array is None else backend.capsule(self._stored.array),
            texture=self._stored.texture,
        )

    def upload_views(self, views: Views) -> object:
        reduced = self.kernels.reduce_views(
            views.vectors, self._index_from_table, views.parallel, views.center_px, self._least_taps
        )
        return self._backend.capsule(self._backend.upload(reduced))


def _hull(shadows: list[NDArray[np.bool_]]) -> NDArray[np.float64]:
    """The bounds of kernels/arguments.h, beyond which the interpolated volume is zero.

    `shadows` marks where there is matter in the (x, y), (y, z) and (z, x) planes.
    """
    if not shadows[0].any():
        return np.zeros((9, 2))
    axes, diagonals = [], []
    for shadow in shadows:
        first, second = np.add(np.nonzero(shadow), _native.BORDER_BEFORE)
        axes.append((first.min() - 1, first.max() + 1))
        diagonals += [(values.min() - 2, values.max() + 2) for values in (first + second, first - second)]
    return np.array(axes + diagonals, np.float64)


def _roughness(bordered: NDArray[np.uint16]) -> NDArray[np.float64]:
    """The two rows of `Roughness` in bindings/tap_choice.h, which decide how finely rays are sampled."""
    powers = np.empty((2, 3))
    for axis, stored_axis in enumerate((1, 0, 2)):
        lines = np.moveaxis(bordered, stored_axis, -1)
        first, second = (-(-side // _LINES_PER_SIDE) for side in lines.shape[:2])
        lines = lines[first // 2 :: first, second // 2 :: second].astype(np.float32)
        for power, terms in enumerate((np.diff(lines, 2, prepend=np.float32(0)), lines.sum(axis=-1))):
            powers[power, axis] = np.square(terms).sum(dtype=np.float64) * first * second
    return powers
