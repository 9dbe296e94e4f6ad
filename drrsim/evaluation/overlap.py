"""How well a mask matches its label."""

import warnings

import numpy as np
import torch
from monai.metrics.hausdorff_distance import compute_hausdorff_distance
from numpy.typing import NDArray

Mask = NDArray[np.bool_]


def dice_and_iou(mask: Mask, label: Mask) -> tuple[float, float]:
    """NaN where both are empty."""
    shared, total = np.count_nonzero(mask & label), np.count_nonzero(mask) + np.count_nonzero(label)
    return (2 * shared / total, shared / (total - shared)) if total else (np.nan, np.nan)


def hd95_px(mask: Mask, label: Mask) -> float:
    """The larger 95th percentile of the distances from one outline to the other. NaN if either is empty."""
    if not mask.any() or not label.any():
        return np.nan
    either = mask | label
    rows, columns = (np.flatnonzero(either.any(axis=axis)) for axis in (1, 0))
    box = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    first, second = (torch.from_numpy(np.pad(one[box], 1))[None, None] for one in (mask, label))
    # MONAI calls one of its own deprecated arguments.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return float(compute_hausdorff_distance(first, second, include_background=True, percentile=95))
