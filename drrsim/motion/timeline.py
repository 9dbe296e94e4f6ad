"""Where the target is at each instant."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from drrsim.arguments import Floats, finite, positive, within
from drrsim.errors import InputError
from drrsim.motion.turns import find_turns_s, usual_range

MAX_SAMPLES = 5_000_000
MAX_POSITION_MM = 10_000
# Instants closer than this differ only by rounding.
_ROUNDING_S = 1e-9


class Signal:
    """`position_mm` is the target's offset from the middle of its range at each of `time_s`.

    It is `[T]`, superior positive and so low at inhale, or `[T, 3]` in LPS. `turns_s` lists when an inhale
    and an exhale begin, alternately; it is found from the positions if left out.
    """

    def __init__(
        self, time_s: ArrayLike, position_mm: ArrayLike, *, turns_s: ArrayLike | None = None
    ) -> None:
        self.time_s = finite("time_s", time_s)
        self.position_mm = finite("position_mm", position_mm)
        count = self.time_s.size
        if self.time_s.ndim != 1 or not 1 <= count <= MAX_SAMPLES:
            raise InputError(
                f"time_s must list 1 to {MAX_SAMPLES:,} times, not have shape {self.time_s.shape}"
            )
        if self.position_mm.shape not in ((count,), (count, 3)):
            raise InputError(
                f"position_mm must have shape ({count},) or ({count}, 3), not {self.position_mm.shape}"
            )
        if np.abs(self.position_mm).max() > MAX_POSITION_MM:
            raise InputError(f"position_mm must stay within ±{MAX_POSITION_MM:,} mm")
        _check_rising("time_s", self.time_s)
        self.time_s.flags.writeable = self.position_mm.flags.writeable = False
        if turns_s is not None:
            self.turns_s = _check_rising("turns_s", finite("turns_s", turns_s).ravel())

    @property
    def superior_mm(self) -> Floats:
        return self.position_mm if self.position_mm.ndim == 1 else self.position_mm[:, 2]

    @property
    def amplitude_mm(self) -> float:
        """Peak to peak along the superior axis, without the highest and lowest 2.5 % of the samples."""
        low, high = usual_range(self.superior_mm)
        return float(high - low)

    @cached_property
    def turns_s(self) -> Floats:
        return find_turns_s(self.time_s, self.superior_mm)

    @property
    def is_inhaling(self) -> NDArray[np.bool_]:
        """The direction of the breath at each sample. A pause keeps the direction that led to it."""
        return np.searchsorted(self.turns_s, self.time_s + _ROUNDING_S, side="right") % 2 == 1

    def resampled(self, rate_hz: float, duration_s: float | None = None, start_s: float = 0) -> "Signal":
        """The positions at even steps from `start_s` after the first sample, on the same clock."""
        start_s = float(finite("start_s", start_s, ()))
        span_s = float(self.time_s[-1] - self.time_s[0])
        if not 0 <= start_s <= span_s:
            raise InputError(f"start_s must be from 0 to {span_s:g} s, the signal's length, not {start_s:g}")
        to_end_s = span_s - start_s + 2 * _ROUNDING_S
        elapsed_s = start_s + sample_times_s(to_end_s if duration_s is None else duration_s, rate_hz)
        if elapsed_s[-1] > span_s + 2 * _ROUNDING_S:
            raise InputError(
                f"the signal ends after {span_s:g} s, too soon for {duration_s:g} s from {start_s:g} s on"
            )
        time_s = self.time_s[0] + elapsed_s
        return Signal(time_s, _monotone_cubic(self.time_s, self.position_mm, time_s), turns_s=self.turns_s)

    def centered(self) -> "Signal":
        """With the middle of each axis's range at zero."""
        return Signal(self.time_s, self.position_mm - self._middle_mm(), turns_s=self.turns_s)

    def scaled(self, amplitude_mm: float) -> "Signal":
        """Stretched about its middle, by one factor on all axes, to that `amplitude_mm`."""
        wanted_mm = checked_amplitude_mm(amplitude_mm)
        if self.amplitude_mm == 0:
            raise InputError("the signal does not move along the superior axis, so it cannot be scaled")
        middle_mm = self._middle_mm()
        position_mm = middle_mm + (self.position_mm - middle_mm) * (wanted_mm / self.amplitude_mm)
        return Signal(self.time_s, position_mm, turns_s=self.turns_s)

    def _middle_mm(self) -> Floats:
        low, high = usual_range(self.position_mm)
        return (low + high) / 2

    def __len__(self) -> int:
        return len(self.time_s)

    def __getitem__(self, samples: slice | int) -> "Signal":
        time_s = np.atleast_1d(self.time_s[samples])
        position_mm = self.position_mm[samples].reshape(len(time_s), *self.position_mm.shape[1:])
        return Signal(time_s, position_mm, turns_s=self.turns_s)

    def __repr__(self) -> str:
        axes = "superior" if self.position_mm.ndim == 1 else "LPS"
        span = f"{self.time_s[0]:g} to {self.time_s[-1]:g} s"
        return f"Signal({len(self):,} samples, {span}, {axes}, {self.amplitude_mm:.1f} mm)"


def sample_times_s(duration_s: float, rate_hz: float) -> Floats:
    """Even steps from 0 up to, but without, `duration_s`."""
    duration_s, rate_hz = (
        float(positive("duration_s", duration_s, ())),
        float(positive("rate_hz", rate_hz, ())),
    )
    count = (duration_s - _ROUNDING_S) * rate_hz
    if count > MAX_SAMPLES:
        raise InputError(
            f"{duration_s:g} s at {rate_hz:g} Hz is more than the limit of {MAX_SAMPLES:,} samples"
        )
    return np.arange(max(1, np.ceil(count))) / rate_hz


def checked_amplitude_mm(amplitude_mm: float) -> float:
    return within("amplitude_mm", amplitude_mm, 0, MAX_POSITION_MM)


def _check_rising(name: str, times_s: Floats) -> Floats:
    for index in np.flatnonzero(np.diff(times_s) <= 0)[:1]:
        raise InputError(
            f"{name} must rise, but {times_s[index + 1]:g} follows {times_s[index]:g} at {index + 1}"
        )
    return times_s


def _monotone_cubic(known_s: Floats, values: Floats, wanted_s: Floats) -> Floats:
    """Smooth, through every sample, and never beyond the two on either side."""
    if len(known_s) == 1:
        return np.repeat(values, len(wanted_s), axis=0)
    from scipy.interpolate import PchipInterpolator

    return PchipInterpolator(known_s, values)(np.minimum(wanted_s, known_s[-1]))
