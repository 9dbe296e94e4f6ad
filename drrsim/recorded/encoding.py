"""How frames of a still phantom store the dose, as far as their noise tells.

A count of photons has a variance in proportion to it, so linear frames are noisiest in air. Its logarithm is
noisiest behind the phantom, with a variance that is exponential in the level. Processed frames may be
neither.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from drrsim.arguments import Floats
from drrsim.io.frame_files import Greys

_FRAMES, _SIDE_PX = 32, 192
_LEVEL_BINS, _LEAST_BINS, _LEAST_BIN_PIXELS = 16, 5, 30
# Of the variances at the two ends of the levels. Over less, a line and an exponential are alike.
_LEAST_RATIO = 3
# Shares of the variance. An exponential must fit closely, since a processed frame's noise may bend that way.
_MOST_LINE_MISFIT, _MOST_EXPONENTIAL_MISFIT, _LEAST_LEAD = 0.3, 0.15, 0.02


class Encoding(NamedTuple):
    polarity: str
    response: str


class NoiseTrend(NamedTuple):
    plain: Encoding | None
    """The encoding that the noise shows, if it shows one."""
    if_linear: Encoding
    """With the polarity that the frames have if they are linear."""
    quiet_share: float | None = None
    """Where the variance of plainly linear frames would reach 0, as a share of the full scale."""


def noise_trend(frames: Sequence[Greys]) -> NoiseTrend:
    """`frames` are `[H, W]` as a viewer shows them."""
    levels, variances = _variance_by_level(frames)
    rises = len(levels) < 2 or bool(variances[-1] > variances[0])
    linear = Encoding("air-bright" if rises else "air-dark", "linear")
    if len(levels) < _LEAST_BINS or np.abs(np.log(variances[-1] / variances[0])) < np.log(_LEAST_RATIO):
        return NoiseTrend(None, linear)
    line, exponent = (
        np.polyfit(levels, variances, 1, w=1 / variances),
        np.polyfit(levels, np.log(variances), 1),
    )
    line_misfit, exponential_misfit = (
        np.abs(fitted / variances - 1).max()
        for fitted in (np.polyval(line, levels), np.exp(np.polyval(exponent, levels)))
    )
    if line_misfit < min(_MOST_LINE_MISFIT, exponential_misfit - _LEAST_LEAD):
        return NoiseTrend(linear, linear, float(-line[1] / line[0]))
    if exponential_misfit < min(_MOST_EXPONENTIAL_MISFIT, line_misfit - _LEAST_LEAD):
        return NoiseTrend(Encoding("air-dark" if rises else "air-bright", "logarithmic"), linear)
    return NoiseTrend(None, linear)


def _variance_by_level(frames: Sequence[Greys]) -> tuple[Floats, Floats]:
    """The median level and variance in each bin of levels, from some of the frames and pixels."""
    step = max(min(frames[0].shape) // _SIDE_PX, 1)
    stack = np.array(
        [frames[index][::step, ::step].ravel() for index in range(min(len(frames), _FRAMES))], float
    )
    # Clipping hides noise.
    stack = stack[
        :, ((stack > stack.min()) & (stack < stack.max())).all(axis=0) & (np.ptp(stack, axis=0) > 0)
    ]
    if stack.shape[1] < _LEAST_BIN_PIXELS:
        return np.zeros(0), np.zeros(0)
    mean = stack.mean(axis=0)
    # The tube's flicker gives each frame its own gain and offset.
    terms = np.column_stack([mean, np.ones_like(mean)])
    variance = (stack.T - terms @ np.linalg.lstsq(terms, stack.T)[0]).var(axis=1)
    low, high = np.quantile(mean, (0.001, 0.999))
    bins = np.digitize(mean, np.linspace(low, high, _LEVEL_BINS + 1)[1:-1])
    masks = [bins == one for one in np.flatnonzero(np.bincount(bins) >= _LEAST_BIN_PIXELS)]
    levels, variances = (np.array([np.median(values[mask]) for mask in masks]) for values in (mean, variance))
    return levels[variances > 0], variances[variances > 0]
