"""Whether values are Hounsfield units, and the type that stores them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from drrsim.anatomy import Volume
from drrsim.errors import InputError

_SAMPLES = 100_000
# A drawn phantom has one value for each material; a scan has many more than this.
_PHANTOM_VALUES = 32
_FAT_HU = -200


def compact(values: NDArray[Any]) -> NDArray[Any]:
    """int16 if that loses nothing, else float32."""
    if values.dtype == np.int16:
        return values
    with np.errstate(invalid="ignore", over="ignore"):
        whole = values.astype(np.int16)
        return whole if np.array_equal(whole, values) else values.astype(np.float32, copy=False)


def as_ct(stored: Volume, source: object) -> Volume:
    hounsfield = compact(stored.array)
    check_hounsfield(hounsfield, source)
    return stored.with_array(hounsfield)


def check_hounsfield(values: NDArray[Any], source: object) -> None:
    """Refuse the usual leftovers of preprocessing, which would render as a block of water or bone."""
    least, most = float(values.min()), float(values.max())
    if not np.isfinite([least, most]).all():
        raise InputError(f"{source} holds NaN or infinity")
    # An odd stride does not keep landing on the same columns.
    sample = values.ravel()[:: values.size // _SAMPLES | 1]
    if max(-least, most) < 50:
        cause = "it looks normalised"
    elif least < -5000 and _share(sample, 5000, np.inf) > 0.05:
        cause = "its byte order looks wrong"
    elif _is_raised(sample):
        cause = "it looks offset by 1000 or 1024"
    elif least >= 0:
        cause = "it has no negative values"
    elif _is_lowered(sample):
        cause = "it looks offset by -1000 or -1024, as if the intercept was applied twice"
    elif (least > -500 and np.mean(sample == least) > 0.2) or _has_clipped_bone(sample):
        cause = "it looks clipped to a display window"
    else:
        return
    raise InputError(
        f"{source} is not in HU (air -1000, water 0): {cause}, running from {least:g} to {most:g}"
    )


def _share(sample: NDArray[Any], low: float, high: float) -> float:
    return float(np.mean((sample > low) & (sample < high)))


def _is_raised(sample: NDArray[Any]) -> bool:
    """Whether soft tissue lies near 1000."""
    if _share(sample, 800, 1300) <= 0.05:
        return False
    # Padding can pass for air, but has no lung or skin between it and water. Those lie 1000 higher.
    has_only_padding = _share(sample, -950, -150) <= 0.001 < _share(sample, 100, 700)
    is_scan = np.unique(sample).size > _PHANTOM_VALUES
    return _share(sample, -1100, -100) <= 0.001 or (has_only_padding and is_scan)


def _is_lowered(sample: NDArray[Any]) -> bool:
    """Whether air lies near -2000. Padding may too, but it is one value, and leaves tissue near 0."""
    _, counts = np.unique(sample[(sample > -2100) & (sample < -1150)], return_counts=True)
    varied_share = (counts.sum() - counts.max(initial=0)) / sample.size
    return _share(sample, -2100, -1900) > 0.05 and varied_share > max(_share(sample, _FAT_HU, 200), 0.005)


def _has_clipped_bone(sample: NDArray[Any]) -> bool:
    """Whether noisy tissue ends in a pile at one value, too low for bone. A phantom's tissue is flat."""
    values, counts = np.unique(sample[sample > _FAT_HU], return_counts=True)
    if values.size <= _PHANTOM_VALUES or values[-1] >= 1000:
        return False
    pile, rest = counts[-1], counts[:-1]
    return bool(max(10 * rest[-1], 0.01 * rest.sum()) < pile < rest.sum() and rest.max() < 0.2 * rest.sum())
