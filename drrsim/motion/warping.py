"""Warping, composing and inverting on the host, for the work that is done once for a patient."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drrsim.anatomy import Volume
from drrsim.arguments import Floats
from drrsim.engine.fields import smallest_jacobian

Trial = tuple[Volume, float]
"""A field, and the least Jacobian that it must have."""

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
    return relaxed(field, lambda source: [(source, least)])


def relaxed(volume: Volume, trials: Callable[[Volume], Iterable[Trial]]) -> Volume:
    """`volume`, smoothed wherever a field that `trials` makes from it is short of its Jacobian, until none is.

    If even a uniform volume would not pass, it is returned as it came.
    """
    from scipy.ndimage import gaussian_filter

    result, sigma = volume, 0.7
    while sigma < 4 * max(volume.shape):
        tight = np.zeros(volume.shape, np.float32)
        for field, least in trials(result):
            if smallest_jacobian(field) < least:
                _mark_tight(field.with_array(field.array), tight, least)
        if not tight.any():
            return result
        share = np.minimum(2 * gaussian_filter(tight, sigma, mode="nearest"), 1)
        parts = result.array.reshape(*volume.shape, -1)
        smooth = gaussian_filter(parts, (sigma, sigma, sigma, 0), mode="nearest")
        result = volume.with_array((parts + share[..., None] * (smooth - parts)).reshape(volume.array.shape))
        # The blur keeps widening, so that even a long fold is gone in a few dozen rounds.
        sigma *= 1.1
    return volume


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
