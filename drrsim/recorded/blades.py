"""What the collimator's blades leave open."""

import numpy as np
from numpy.typing import NDArray

_SAMPLES_PER_LINE = 64
# The edge's blur, as a share of the side.
_PENUMBRA = 0.012
_LEAST_STEP, _LEAST_OPEN_PX = 0.12, 8
_LEAST_STRAIGHT_SHARE = 0.6

Lines = NDArray[np.float32]


def open_box(attenuation: Lines) -> tuple[slice, slice]:
    """The rows and columns between blades that run along the image's edges.

    Behind a blade only scatter arrives, so even the brightest pixels of a line are dark, and that ends in a
    straight step. Thick anatomy may be as dark, but it comes on gradually, or along a curve.
    """
    sampled = attenuation[:: max(len(attenuation) // 64, 1), :: max(attenuation.shape[1] // 64, 1)]
    least_step = _LEAST_STEP * float(np.ptp(np.quantile(sampled, (0.02, 0.9))))
    box = [slice(0, side) for side in attenuation.shape]
    # An edge can be seen to be straight only between the other two blades, so the first round guesses them.
    for must_be_straight in (False, True):
        for axis, whole in enumerate((attenuation, attenuation.T)):
            lines = whole[:, box[1 - axis]]
            lines = lines[:, :: max(lines.shape[1] // _SAMPLES_PER_LINE, 1)]
            before, after = (
                _blade_px(inwards, least_step, must_be_straight) for inwards in (lines, lines[::-1])
            )
            is_open = len(lines) - before - after >= _LEAST_OPEN_PX
            box[axis] = slice(before, len(lines) - after) if is_open else slice(0, len(lines))
    return box[0], box[1]


def _blade_px(lines: Lines, least_step: float, must_be_straight: bool) -> int:
    """`lines` run inwards from an edge. What lies past the middle is the patient's far side, and no blade."""
    reach = max(round(_PENUMBRA * len(lines)), 2)
    if len(lines) <= 3 * reach:
        return 0
    levels = np.sort(lines)[:, min(3, lines.shape[1] - 1)]
    # At each line: the lowest level out to the edge, less the level beyond the penumbra.
    outside = np.minimum.accumulate(levels)[:-reach]
    steps = outside - levels[reach:]
    edge = int(np.argmax(steps[: len(lines) // 2]))
    slope_before = outside[max(edge - 3 * reach, 0)] - outside[edge]
    slope_beyond = levels[edge + reach] - levels[edge + reach :][: 2 * reach].min()
    is_abrupt = steps[edge] > max(least_step, 1.5 * slope_before, 1.5 * slope_beyond)
    is_straight = (lines[edge] - lines[edge + reach] > least_step / 4).mean() > _LEAST_STRAIGHT_SHARE
    return edge + reach + 1 if is_abrupt and (is_straight or not must_be_straight) else 0
