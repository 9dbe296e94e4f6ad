"""Moving a volume to another grid."""

import numpy as np

from drrsim.anatomy.volume import Volume


def resampled(volume: Volume, grid: Volume, outside: float | None = None) -> Volume:
    """`volume`, or a field, read trilinearly at the voxels of `grid`, as float32.

    Beyond its last voxels it falls to `outside`, or else continues with its edge values. Nothing is averaged:
    for a much coarser grid, start from `reduced(volume, ...)`.
    """
    from scipy.ndimage import affine_transform

    reverse = [2, 1, 0, 3]
    to_source = (np.linalg.inv(volume.affine) @ grid.affine)[reverse][:, reverse]
    edge = {"mode": "nearest"} if outside is None else {"mode": "grid-constant", "cval": outside}
    source = volume.array.astype(np.float32) if volume.array.dtype == np.float16 else volume.array
    components = np.moveaxis(source.reshape(*volume.shape, -1), -1, 0)
    read = [affine_transform(part, to_source, 0, grid.shape, np.float32, 1, **edge) for part in components]
    values = np.stack(read, axis=-1).reshape(grid.shape + source.shape[3:])
    return grid.with_array(values)


def reduced(volume: Volume, spacing_mm: float) -> Volume:
    """The float32 means of blocks of whole voxels, about `spacing_mm` wide. Incomplete blocks are dropped."""
    factors = np.clip(np.rint(spacing_mm / volume.spacing), 1, volume.shape[::-1]).astype(int)
    values = volume.array
    # Axes with long strides go first, so that the bulk of the sums run along memory.
    for axis in np.argsort(np.abs(values.strides[:3]))[::-1]:
        factor, rows = factors[2 - axis], np.moveaxis(values, axis, 0)
        if factor > 1:
            end = len(rows) // factor * factor
            total = rows[:end:factor].astype(np.float32)
            for first in range(1, factor):
                total += rows[first:end:factor]
            values = np.moveaxis(total, 0, axis)
    means = np.divide(values, factors.prod(), dtype=np.float32, order="C")
    return Volume(means, volume.spacing * factors, volume.to_lps((factors - 1) / 2), volume.direction)
