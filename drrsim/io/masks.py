"""A target from a mask file."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drrsim.anatomy import Volume
from drrsim.arguments import whole
from drrsim.errors import InputError
from drrsim.io.bounds import lies_inside
from drrsim.io.image_files import read_volume
from drrsim.io.paths import IMAGE_SUFFIXES, names_image_file

# Resampling a mask with a smooth kernel overshoots 0 … 1 by up to this much.
_OVERSHOOT = 0.25
_LABELS_SHOWN = 20


def read_mask(path: Path, label: int | None, ct: Volume) -> Volume:
    """A float32 mask in 0 … 1, on the file's own grid."""
    if not names_image_file(path):
        raise InputError(f"the mask {path} must be one of {', '.join(IMAGE_SUFFIXES)}")
    stored = read_volume(path)
    shares = _shares(stored.array, label, path).astype(np.float32, copy=False)
    mask = Volume(shares, stored.spacing, stored.origin, stored.direction)
    centroid_mm = mask.centroid_mm()
    if not lies_inside(centroid_mm, ct):
        place = ", ".join(f"{value:.1f}" for value in centroid_mm)
        raise InputError(f"the mask {path} lies outside the CT, around ({place}) mm; has it lost its origin?")
    return mask


def _shares(values: NDArray[Any], label: int | None, path: Path) -> NDArray[Any]:
    used = np.unique(values[values != 0])
    if not np.isfinite(used).all():
        raise InputError(f"the mask {path} holds NaN or infinity")
    if not used.size:
        raise InputError(f"the mask {path} is empty")
    labels = ", ".join(f"{value:g}" for value in used[:_LABELS_SHOWN])
    if used.size > _LABELS_SHOWN:
        labels += f" and {used.size - _LABELS_SHOWN} more"
    if label is not None:
        if whole("label", label, 1, 2**32) not in used:
            raise InputError(f"the mask {path} has no label {label}; it has {labels}")
        return values == label
    if used[0] >= -_OVERSHOOT and 0 < used[-1] <= 1 + _OVERSHOOT:
        return np.clip(values, 0, 1)
    if used[0] < 0 or (used != np.round(used)).any():
        raise InputError(
            f"{path} is not a mask: it runs from {values.min():g} to {values.max():g}, "
            "where a mask holds labels or shares in 0 … 1"
        )
    if used.size > 1:
        raise InputError(
            f"the mask {path} has several labels ({labels}); choose one with label=N (--label N)"
        )
    return values != 0
