"""The value that linear frames have where no dose arrives. DICOM has no tag for it."""

import numpy as np
from PIL import Image

from drrsim.data.recipes.fields import Box
from drrsim.errors import InputError
from drrsim.io.frame_files import PixelScale
from drrsim.io.recordings import Recording

_FRAMES, _BINS, _OUTLIER_SHARE = 8, 64, 0.002
# How far noise and a drifting dark current may pass the zero: shares of the frames' range and of the file's.
_SLACK_OF_RANGE, _SLACK_OF_FULL_SCALE = 0.02, 0.001
# Floats end at 1. A panel often has fewer bits than its files.
_TOPS = (1, *(2**bits - 1 for bits in (8, 10, 12, 14, 16)))


def find_zero_level(recording: Recording, box_px: Box, is_air_bright: bool, stated: float | None) -> float:
    """The zero as a value after the rescale. One that is `stated` is only checked against the frames.

    It is 0 if the values lead away from 0 as the dose grows. Otherwise it is the first end of a range of
    whole bits, such as 16383 or 65535, that lies beyond the darkest part of the frames' `box_px`.
    """
    indices = np.unique(np.linspace(0, len(recording) - 1, _FRAMES).astype(int)).tolist()
    shares, scales = zip(
        *((_range_of(recording, index, box_px), recording.scale(index)) for index in indices), strict=True
    )
    scale: PixelScale = scales[0]
    # Times this, values grow with the dose.
    sign = 1 if is_air_bright != scale.is_inverted else -1
    darkest, brightest = sorted(sign * scale.value_of(float(end(shares))) for end in (np.min, np.max))
    slack = max(_SLACK_OF_RANGE * (brightest - darkest), _SLACK_OF_FULL_SCALE * scale.unit * scale.full_scale)
    if stated is not None:
        levels = [stated]
    elif darkest >= -slack or len({*scales}) > 1:
        levels = [0]
    else:
        levels = _ends(scale, sign)
    if possible := [level for level in levels if sign * level <= darkest + slack]:
        return float(max(possible, key=lambda level: sign * level))
    polarity = "air-bright" if is_air_bright else "air-dark"
    cause = "no usual zero fits them" if stated is None else f"their zero_level cannot be {stated:g}"
    raise InputError(
        f"the frames of {recording.file} are read as linear and {polarity}, from {sign * darkest:.6g} at the "
        f"least dose to {sign * brightest:.6g} at the most, and {cause}; check the polarity, or give their "
        "value at no dose as zero_level in a profile's frames (calibrate --zero-level)"
    )


def _range_of(recording: Recording, index: int, box_px: Box) -> list[float]:
    """In bins, so that neither noise nor a dead pixel counts."""
    top, left, rows, columns = box_px
    panel = np.ascontiguousarray(recording[index][top : top + rows, left : left + columns])
    binned = Image.fromarray(panel).reduce(max(min(rows, columns) // _BINS, 1))
    return np.quantile(np.asarray(binned), (_OUTLIER_SHARE, 1 - _OUTLIER_SHARE)).tolist()


def _ends(scale: PixelScale, sign: int) -> list[float]:
    """The values from which a device may count."""
    half = (scale.full_scale + 1) // 2
    if sign * scale.slope > 0:
        stored = [0, *[-half] * scale.is_signed]
    else:
        stored = [0, *_TOPS, half - 1 if scale.is_signed else scale.full_scale]
    return [*(scale.slope * number + scale.intercept for number in stored), *(_TOPS if sign < 0 else ())]
