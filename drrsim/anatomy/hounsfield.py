"""Whether values are Hounsfield units, and the type that stores them."""

import math
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drrsim.errors import InputError

_SAMPLES = 100_000
# A drawn phantom has one value for each material; a scan has many more than this.
_PHANTOM_VALUES = 32
_FAT_HU = -200
# Shares, z-scores and attenuation coefficients lie nearer than this to 0.
_NORMALISED = 50
_WHITE = 255
# How far a count in a thin tail may stray.
_CHANCE_COUNT = 20
_OFFSET = "it looks offset by 1000 or 1024"


def compact(values: NDArray[Any]) -> NDArray[Any]:
    """int16 if that loses nothing, else float32."""
    if values.dtype == np.int16:
        return values
    with np.errstate(invalid="ignore", over="ignore"):
        whole = values.astype(np.int16)
        return whole if np.array_equal(whole, values) else values.astype(np.float32, copy=False)


def check_hounsfield(values: NDArray[Any], source: object) -> None:
    """Refuse the usual leftovers of preprocessing, which would render as a block of water or bone.

    Only the range is taken from all of `values`, and the rest from a sample. `source` is for the message.
    """
    least, most = float(values.min()), float(values.max())
    if not np.isfinite([least, most]).all():
        raise InputError(f"{source} holds NaN or infinity")
    if least == most:
        return
    # A stride that shares no factor with the sides does not keep landing on the same columns.
    stride = next(step for step in count(values.size // _SAMPLES + 1) if math.gcd(step, values.size) == 1)
    sample = values.flat[::stride].astype(np.float32)
    if cause := _why_not_hu(sample, least, most):
        raise InputError(
            f"{source} is not in HU (air -1000, water 0): {cause}, running from {least:g} to {most:g}"
            + "; if it is a phantom in HU, surround it with air" * _is_drawn(sample)
        )


def _why_not_hu(sample: NDArray[Any], least: float, most: float) -> str | None:
    if _is_block_with_inserts(sample, least, most):
        return _OFFSET if least >= 0 and _is_raised_tissue(sample[sample > least]) else None
    if max(-least, most) < _NORMALISED:
        return "it looks normalised"
    if least < -5000 and _share(sample, 5000, np.inf) > 0.05:
        return "its byte order looks wrong"
    if _is_raised(sample):
        return _OFFSET
    if least >= 0 and most <= _WHITE:
        return "it looks scaled to 0 … 255"
    if least > -500 and _is_water_with_inserts(sample):
        return None
    if least > -_NORMALISED and _share(sample, -_NORMALISED, _NORMALISED) > 0.99:
        # Metal lies far out among z-scores.
        return "it looks normalised"
    if least >= 0:
        return "it has no negative values"
    if _is_lowered(sample):
        return "it looks offset by -1000 or -1024, as if the intercept was applied twice"
    if (least > -500 and np.mean(sample == least) > 0.2) or _has_clipped_bone(sample):
        return "it looks clipped to a display window"
    return None


def _is_drawn(sample: NDArray[Any]) -> bool:
    return np.unique(sample).size <= _PHANTOM_VALUES


def _is_block_with_inserts(sample: NDArray[Any], least: float, most: float) -> bool:
    """Whether air, lung or soft tissue of one value fills nearly all of it, unlike a scan's background."""
    medium = float(np.median(sample))
    is_hu = medium.is_integer() and -1100 < medium < 200 and max(-least, most) > 10 and most != _WHITE
    return is_hu and bool(np.mean(sample == medium) > 0.9) and not _is_raised(sample)


def _is_raised_tissue(inserts: NDArray[Any]) -> bool:
    """Whether they are a small scanned body near 1000. Drawn bone there is mostly of one value."""
    _, counts = np.unique(inserts, return_counts=True)
    is_scan = counts.size > _PHANTOM_VALUES and counts.max() < 0.2 * inserts.size
    return bool(is_scan) and _share(inserts, 800, 1300) > 0.4


def _is_water_with_inserts(sample: NDArray[Any]) -> bool:
    """Whether it is a drawn tank that fills its grid, and so has no air."""
    return bool(np.mean(sample == 0) >= 0.5) and _is_drawn(sample)


def _share(sample: NDArray[Any], low: float, high: float) -> float:
    return float(np.mean((sample > low) & (sample < high)))


def _is_raised(sample: NDArray[Any]) -> bool:
    """Whether soft tissue lies near 1000."""
    if _share(sample, 800, 1300) <= 0.05:
        return False
    # Padding can pass for air, but has no lung or skin between it and water. Those lie 1000 higher.
    has_only_padding = _share(sample, -950, -150) <= 0.001 < _share(sample, 100, 700)
    return _share(sample, -1100, -100) <= 0.001 or (has_only_padding and not _is_drawn(sample))


def _is_lowered(sample: NDArray[Any]) -> bool:
    """Whether air lies near -2000. Padding may too, but it is one value, and leaves tissue near 0."""
    _, counts = np.unique(sample[(sample > -2100) & (sample < -1150)], return_counts=True)
    varied_share = (counts.sum() - counts.max(initial=0)) / sample.size
    return _share(sample, -2100, -1900) > 0.05 and varied_share > max(_share(sample, _FAT_HU, 200), 0.005)


def _has_clipped_bone(sample: NDArray[Any]) -> bool:
    """Whether noisy tissue ends in a pile at one value, too low for bone. A phantom's tissue is flat."""
    values, counts = np.unique(sample[sample > _FAT_HU], return_counts=True)
    if values.size <= _PHANTOM_VALUES or not 100 < values[-1] < 1000:
        return False
    pile, rest = counts[-1], counts[:-1]
    # Clipping cuts through an even tail. A drawn insert stands apart from the rest, or is blurred up to.
    further, nearer = np.histogram(values[:-1], values[-1] - np.array([40, 20, 0]), weights=rest)[0]
    if further + nearer == 0 or nearer > 3 * further + _CHANCE_COUNT:
        return False
    return bool(max(10 * rest[-1], 0.01 * rest.sum()) < pile < rest.sum() and rest.max() < 0.2 * rest.sum())
