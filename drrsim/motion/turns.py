"""When a measured or noisy breath changes direction."""

import numpy as np

from drrsim.arguments import Floats

_OUTLYING_SHARE = 0.025
# A reversal counts as a breath from the first share of the range, or up to the second amid noise.
_LEAST_REVERSAL, _MOST_REVERSAL = 0.1, 0.35
_REVERSAL_IN_NOISE_SD = 6
_MOST_SMOOTHING_S = 0.45
# Noise is judged on samples this far apart, since an instrument's filter ties closer ones together.
_NOISE_STEP_S = 0.2
_SMOOTHING_S_PER_NOISE_SHARE = 8
# The median size of a fourth difference of unit white noise. Smooth breathing adds next to nothing to it.
_FOURTH_DIFFERENCE_MEDIAN = 0.6745 * 70**0.5


def usual_range(values: Floats) -> tuple[Floats, Floats]:
    """The lowest and highest value of each column, leaving out coughs and spikes."""
    ordered, left_out = np.sort(values, axis=0), int(_OUTLYING_SHARE * (len(values) - 1))
    return ordered[left_out], ordered[-1 - left_out]


def find_turns_s(time_s: Floats, superior_mm: Floats) -> Floats:
    """The times at which an inhale and an exhale begin, alternately, starting with an inhale."""
    low, high = usual_range(superior_mm)
    range_mm = float(high - low) or float(np.ptp(superior_mm))
    if range_mm == 0:
        return np.empty(0)
    smooth_mm, noise_mm = _smoothed(time_s, superior_mm, range_mm)
    reversal_mm = float(
        np.clip(_REVERSAL_IN_NOISE_SD * noise_mm, _LEAST_REVERSAL * range_mm, _MOST_REVERSAL * range_mm)
    )
    slope_signs = np.sign(np.diff(smooth_mm))
    bends = np.flatnonzero(np.r_[True, slope_signs[1:] != slope_signs[:-1], True])

    # `sign` is 1 while exhaling, so that the next turn is always a peak of sign × level.
    turns_s: list[float] = []
    sign, peak_mm, peak_s = 1, -np.inf, 0.0
    for at_s, level_mm in zip(time_s[bends].tolist(), smooth_mm[bends].tolist(), strict=True):
        # The last breath may be cut short, so noise is all that it has to exceed.
        needed_mm = reversal_mm if at_s < time_s[-1] else min(reversal_mm, _REVERSAL_IN_NOISE_SD * noise_mm)
        if sign * level_mm < peak_mm - needed_mm:
            turns_s.append(peak_s)
            sign, peak_mm = -sign, -np.inf
        peak_mm = max(peak_mm, sign * level_mm)
        # A pause lasts until the last bend that is level with it, within the noise.
        if sign * level_mm >= peak_mm - min(3 * noise_mm, reversal_mm / 2):
            peak_s = at_s
    return np.array(turns_s)


def _smoothed(time_s: Floats, values_mm: Floats, range_mm: float) -> tuple[Floats, float]:
    """Two moving averages, only as wide as the noise calls for, and the noise that they leave."""
    if len(values_mm) < 10:
        return values_mm, 0.0
    stride = int(np.clip(np.round(_NOISE_STEP_S / np.median(np.diff(time_s))), 1, len(values_mm) // 10))
    noise_mm = float(np.median(np.abs(np.diff(values_mm[::stride], 4)))) / _FOURTH_DIFFERENCE_MEDIAN
    reach_s = min(_SMOOTHING_S_PER_NOISE_SHARE * noise_mm / range_mm, _MOST_SMOOTHING_S)
    first = np.searchsorted(time_s, time_s - reach_s)
    end = np.searchsorted(time_s, time_s + reach_s, side="right")
    width = float(np.median(end - first))
    if width == 1:
        return values_mm, noise_mm
    for _ in range(2):
        sums = np.r_[0, np.cumsum(values_mm)]
        values_mm = (sums[end] - sums[first]) / (end - first)
    return values_mm, noise_mm * min(1, 2 / 3 * stride / width) ** 0.5
