"""Yan et al.'s Butterworth filter on a trajectory: causal when live, and zero-phase afterwards."""

import numpy as np
from numpy.typing import NDArray
from scipy import signal

from drrsim.arguments import Floats

# A frame that comes this much of an interval early or late starts the filter anew.
_PACE_TOLERANCE = 0.25
# Up to this many frames that are dropped or lost are bridged by a straight line.
_MOST_BRIDGED = 3


class LowPass:
    """It takes the frame rate from the times. At twice the cutoff or less, there is nothing to remove."""

    def __init__(self, cutoff_hz: float | None, order: int) -> None:
        self._cutoff_hz, self._order = cutoff_hz, order
        self._last: tuple[float, Floats] | None = None
        self._interval_s, self._gaps_in_a_row = np.inf, 0
        self._sections: Floats | None = None
        self._state = np.zeros(0)

    def __call__(self, position_mm: Floats, time_s: float) -> Floats:
        last, self._last = self._last, (time_s, position_mm)
        if last is None:
            return position_mm
        steps = int(_whole_steps(np.array(time_s - last[0]), self._interval_s))
        self._gaps_in_a_row = self._gaps_in_a_row + 1 if steps > 1 else 0
        # Gap after gap is a lower frame rate.
        if not steps or self._gaps_in_a_row > _MOST_BRIDGED:
            self._interval_s, steps, self._gaps_in_a_row = time_s - last[0], 1, 0
            self._sections = self._design(1 / self._interval_s)
            if self._sections is not None:
                self._state = signal.sosfilt_zi(self._sections)[..., None] * position_mm
        if self._sections is None:
            return position_mm
        filtered, self._state = signal.sosfilt(
            self._sections, np.linspace(last[1], position_mm, steps + 1)[1:], axis=0, zi=self._state
        )
        return filtered[-1]

    def delay_s(self, rate_hz: float) -> float:
        """How late slow motion, such as breathing, comes out."""
        sections = self._design(rate_hz)
        return (
            0 if sections is None else float(signal.group_delay(signal.sos2tf(sections), [0])[1][0] / rate_hz)
        )

    def both_ways(self, positions_mm: Floats, times_s: Floats) -> Floats:
        """`[N, 3]` with no delay. Each stretch between long gaps is filtered apart."""
        result, found = positions_mm.copy(), np.flatnonzero(np.isfinite(positions_mm).all(axis=1))
        interval_s = float(np.median(np.diff(times_s))) if len(times_s) > 1 else np.inf
        if (sections := self._design(1 / interval_s)) is not None:
            steps = _whole_steps(np.diff(times_s[found]), interval_s)
            places = np.append(0, steps.cumsum())
            for stretch in np.split(np.arange(len(found)), np.flatnonzero(steps == 0) + 1):
                # Shorter ones would show mostly the filter's own start.
                if len(stretch) > 3 * (2 * len(sections) + 1):
                    own = places[stretch] - places[stretch[0]]
                    even_mm = [
                        np.interp(range(own[-1] + 1), own, axis) for axis in positions_mm[found[stretch]].T
                    ]
                    result[found[stretch]] = signal.sosfiltfilt(sections, even_mm).T[own]
        return result

    def _design(self, rate_hz: float) -> Floats | None:
        # Next to the Nyquist rate the filter would ring for seconds, and remove nothing.
        if self._cutoff_hz is None or rate_hz <= 2.05 * self._cutoff_hz:
            return None
        return signal.butter(self._order, self._cutoff_hz, fs=rate_hz, output="sos")


def _whole_steps(gaps_s: Floats, interval_s: float) -> NDArray[np.int64]:
    """How many intervals each gap spans, or 0 if it cannot be bridged."""
    steps = np.rint(gaps_s / interval_s)
    is_bridged = (np.abs(gaps_s / interval_s - steps) <= _PACE_TOLERANCE) & (steps <= _MOST_BRIDGED + 1)
    return (steps * is_bridged).astype(np.int64)
