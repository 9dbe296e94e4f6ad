"""What a mask encloses along straight lines."""

import numpy as np
from numpy.typing import NDArray


def between(mask: NDArray[np.bool_], axis: int) -> NDArray[np.bool_]:
    """Everything from the first to the last voxel of `mask`, along each line of `axis`."""
    backwards = np.flip(np.logical_or.accumulate(np.flip(mask, axis), axis), axis)
    return np.logical_or.accumulate(mask, axis) & backwards
