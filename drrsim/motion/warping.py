"""Warping, composing and inverting on the host, for the work that is done once for a patient."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from drrsim.anatomy import Volume
from drrsim.arguments import Floats
from drrsim.engine.fields import smallest_jacobian

# Frames blend and extrapolate fields, so those that we make stay well clear of folding.
LEAST_JACOBIAN = 0.4
NO_MOTION = Volume(np.zeros((1, 1, 1, 3), np.float32), (1, 1, 1))

_INVERSE_TOLERANCE_MM = 0.01
_INVERSE_ROUNDS = 60
# Full steps would diverge where a field more than doubles lengths.
_INVERSE_STEP = 0.6
_SMALLEST_BOX_NODES = 4


def empty_grid(size: Any, spacing: Any, origin: Any, direction: Any = None) -> Volume:
    """A grid of `size` (x, y, z) that takes no memory."""
    return Volume(np.broadcast_to(np.float32(0), tuple(size)[::-1]), spacing, origin, direction)


def nodes_mm(grid: Volume) -> Floats:
    """Where each voxel lies, `[z, y, x, 3]`."""
    return grid.to_lps(np.moveaxis(np.indices(grid.shape)[::-1], 0, -1))


def zero_field(grid: Volume) -> Volume:
    return grid.with_array(np.zeros((*grid.shape, 3), np.float32))


def warped(
    volume: Volume, field: Volume, grid: Volume, *, marks_outside: bool = False, cubic: bool = False
) -> Volume:
    """`volume` at p + field(p) for each voxel p of `grid`, trilinearly unless `cubic`.

    Beyond its last voxels it continues with its edge values, or is NaN with `marks_outside`.
    """
    from drrsim.motion.warp_loop import pull

    values = np.ascontiguousarray(volume.array, np.float32).reshape(*volume.shape, -1)
    moves = np.ascontiguousarray(field.array, np.float32).view()
    # Numba would otherwise compile once more for read-only arrays.
    values.flags.writeable = moves.flags.writeable = False
    result = np.empty((*grid.shape, values.shape[3]), np.float32)
    to_field, from_mm = np.linalg.inv(field.affine) @ grid.affine, np.linalg.inv(volume.affine)
    pull(values, moves, to_field, from_mm @ grid.affine, from_mm, marks_outside, cubic, result)
    return grid.with_array(result.reshape(*grid.shape, *volume.array.shape[3:]))


def composed(first: Volume, then: Volume) -> Volume:
    """The field that moves a point by `first`, and from there by `then`."""
    return first.with_array(first.array + warped(then, first, first).array)


def inverted(field: Volume) -> Volume:
    """The field that undoes `field`, at the same nodes."""
    inverse = field.with_array(-field.array)
    for _ in range(_INVERSE_ROUNDS):
        miss_mm = composed(inverse, field).array
        if np.abs(miss_mm).max() < _INVERSE_TOLERANCE_MM:
            break
        inverse.array -= np.float32(_INVERSE_STEP) * miss_mm
    return inverse


def unfolded(field: Volume, least: float = LEAST_JACOBIAN) -> Volume:
    """`field`, smoothed where its Jacobian is below `least` until it is so nowhere."""
    from scipy.ndimage import gaussian_filter

    sigma = 0.7
    while smallest_jacobian(field) < least:
        tight = np.zeros(field.shape, np.float32)
        _mark_tight(field, tight, least)
        share = np.minimum(2 * gaussian_filter(tight, sigma, mode="nearest"), 1)[..., None]
        smooth = gaussian_filter(field.array, (sigma, sigma, sigma, 0), mode="nearest")
        field = field.with_array(field.array + share * (smooth - field.array))
        # The blur keeps widening, so that even a long fold is gone in a few dozen rounds.
        sigma *= 1.1
    return field


def _mark_tight(field: Volume, marks: NDArray[np.float32], least: float) -> None:
    """Halves the grid again and again, to find the few cells that are short of the margin."""
    if smallest_jacobian(field) >= least:
        return
    axis = int(np.argmax(field.shape))
    if field.shape[axis] <= _SMALLEST_BOX_NODES:
        marks[...] = 1
        return
    middle = field.shape[axis] // 2
    for half in (slice(middle + 1), slice(middle, None)):
        box = (*(slice(None),) * axis, half)
        _mark_tight(field.with_array(field.array[box]), marks[box], least)
