"""The rows of zeros that a camera writes when it loses a marker."""

import numpy as np
from numpy.typing import NDArray

from drrsim.arguments import Floats

LOST_MARKER = "its position jumps to exactly 0, as when a marker is lost"
_FAR_FROM_ZERO_MM = 100
_LEAST_JUMP_MM = 2
_JUMP_IN_STEPS = 3


def is_lost(position_mm: Floats) -> NDArray[np.bool_]:
    """`[N]` for `[N, axes]`: the rows of exact zeros that the motion around them does not lead to."""
    distance_mm = np.abs(position_mm).max(axis=1)
    is_zero, seen = distance_mm == 0, np.flatnonzero(distance_mm > 0)
    if not seen.size or distance_mm[seen].min() > _FAR_FROM_ZERO_MM:
        return is_zero & bool(seen.size)
    steps_mm = np.abs(np.diff(position_mm[seen], axis=0)).max(axis=1)
    usual_mm = np.quantile(steps_mm, 0.99, method="higher") if steps_mm.size else np.inf
    following = np.searchsorted(seen, np.arange(len(position_mm)))
    neighbours = seen[np.clip([following - 1, following], 0, len(seen) - 1)]
    return is_zero & (distance_mm[neighbours].max(axis=0) > max(_JUMP_IN_STEPS * usual_mm, _LEAST_JUMP_MM))
