"""Synthetic breathing. Every signal starts at the end of an exhale, at half the amplitude above zero."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from drrsim.arguments import MAX_SEED, Floats, finite, one_of, whole, within
from drrsim.errors import InputError
from drrsim.motion.timeline import Signal, checked_amplitude_mm, sample_times_s

__all__ = ["NAMES", "Signal", "by_name", "cos4", "irregular", "sine"]

MAX_DURATION_S = 1_000_000
PERIOD_LIMITS_S = (0.5, 600)
_NOISE_RATE_HZ = 5
_EVENT_S = (10, 5)  # mean and standard deviation
_APNOEA_S = (15, 5)
_DEPTH_AFTER_APNOEA = (1.4, 2)


class _Regularity(NamedTuple):
    noise: tuple[float, float]  # standard deviation, in twentieths of the amplitude
    change: tuple[float, float]
    events_per_minute: float
    apnoeas_per_minute: float


_KINDS = {
    "regular": _Regularity((0.5, 1.5), (0.10, 0.15), 1, 0),
    "irregular": _Regularity((1.5, 2.5), (0.10, 0.45), 2, 0),
    "erratic": _Regularity((2.5, 3.5), (0.10, 0.45), 3, 0.5),
}
NAMES = ("sine", "cos4", *_KINDS)


def sine(*, amplitude_mm: float, period_s: float = 4, duration_s: float = 60, rate_hz: float = 5) -> Signal:
    """A sinusoid, `amplitude_mm` from peak to peak."""
    return _periodic(2, amplitude_mm, period_s, duration_s, rate_hz)


def cos4(*, amplitude_mm: float, period_s: float = 4, duration_s: float = 60, rate_hz: float = 5) -> Signal:
    """One breath every `period_s`, dwelling at exhale."""
    return _periodic(4, amplitude_mm, period_s, duration_s, rate_hz)


def irregular(
    kind: str = "irregular",
    *,
    amplitude_mm: float,
    period_s: float = 4,
    duration_s: float = 60,
    rate_hz: float = 5,
    seed: int = 0,
    noise: bool = True,
) -> Signal:
    """A sinusoid with changes of depth and pace, apnoeas and noise: `regular`, `irregular` or `erratic`.

    The position at an instant depends on neither `duration_s` nor `rate_hz`.
    """
    regularity = _KINDS[one_of("kind of breathing", kind, _KINDS)]
    amplitude_mm, period_s, time_s = _checked(amplitude_mm, period_s, duration_s, rate_hz)
    noise_rng, *rngs = np.random.default_rng(whole("seed", seed, 0, MAX_SEED)).spawn(3)
    starts_s, periods_s, depths = np.array(list(_breaths(regularity, period_s, time_s[-1], *rngs))).T
    position = _position(time_s, starts_s, periods_s, depths)
    if noise:
        noise_sd = noise_rng.uniform(*regularity.noise) / 20
        draws = noise_rng.normal(0, noise_sd, int(time_s[-1] * _NOISE_RATE_HZ) + 2)
        position += np.interp(time_s, np.arange(len(draws)) / _NOISE_RATE_HZ, draws)
    turns_s = np.column_stack([starts_s, starts_s + periods_s / 2])
    return Signal(time_s, amplitude_mm * position, turns_s=turns_s)


def by_name(
    name: str,
    *,
    amplitude_mm: float,
    period_s: float = 4,
    duration_s: float = 60,
    rate_hz: float = 5,
    seed: int = 0,
) -> Signal:
    """One of `NAMES`."""
    name = one_of("signal", name, NAMES)
    if name in _KINDS:
        return irregular(
            name,
            amplitude_mm=amplitude_mm,
            period_s=period_s,
            duration_s=duration_s,
            rate_hz=rate_hz,
            seed=seed,
        )
    periodic = sine if name == "sine" else cos4
    return periodic(amplitude_mm=amplitude_mm, period_s=period_s, duration_s=duration_s, rate_hz=rate_hz)


def _checked(
    amplitude_mm: float, period_s: float, duration_s: float, rate_hz: float
) -> tuple[float, float, Floats]:
    period_s = within("period_s", period_s, *PERIOD_LIMITS_S)
    if finite("duration_s", duration_s, ()) > MAX_DURATION_S:
        raise InputError(f"duration_s must be at most {MAX_DURATION_S:,}, not {duration_s}")
    return checked_amplitude_mm(amplitude_mm), period_s, sample_times_s(duration_s, rate_hz)


def _periodic(power: int, amplitude_mm: float, period_s: float, duration_s: float, rate_hz: float) -> Signal:
    amplitude_mm, period_s, time_s = _checked(amplitude_mm, period_s, duration_s, rate_hz)
    turns_s = np.arange(2 * time_s[-1] // period_s + 2) * period_s / 2
    return Signal(time_s, amplitude_mm * (0.5 - np.sin(np.pi * time_s / period_s) ** power), turns_s=turns_s)


def _position(time_s: Floats, starts_s: Floats, periods_s: Floats, depths: Floats) -> Floats:
    """In amplitudes. Between the end of one breath and the start of the next, it rests at exhale."""
    breath = np.searchsorted(starts_s, time_s, side="right") - 1
    phase = np.minimum((time_s - starts_s[breath]) / periods_s[breath], 1)
    return 0.5 - depths[breath] * np.sin(np.pi * phase) ** 2


def _breaths(
    regularity: _Regularity,
    period_s: float,
    end_s: float,
    event_rng: np.random.Generator,
    apnoea_rng: np.random.Generator,
) -> Iterator[tuple[float, float, float]]:
    """Each breath's start, period and relative depth. Changes wait for an exhale, so nothing jumps."""
    change = event_rng.uniform(*regularity.change)
    next_event_s = _gap_s(event_rng, regularity.events_per_minute)
    next_apnoea_s = _gap_s(apnoea_rng, regularity.apnoeas_per_minute)
    now_s, event_end_s, recovery_end_s = 0.0, -1.0, -1.0
    event_depth = event_period = recovery_depth = 1.0
    while now_s <= end_s + period_s:
        if next_apnoea_s < now_s:
            now_s += max(0, apnoea_rng.normal(*_APNOEA_S))
            recovery_end_s = now_s + max(0, apnoea_rng.normal(*_EVENT_S))
            recovery_depth = apnoea_rng.uniform(*_DEPTH_AFTER_APNOEA)
            next_apnoea_s += _gap_s(apnoea_rng, regularity.apnoeas_per_minute)
        while next_event_s < now_s:
            event_end_s = next_event_s + event_rng.normal(*_EVENT_S)
            event_depth, event_period = event_rng.uniform(1 - change, 1 + change, 2).tolist()
            next_event_s += _gap_s(event_rng, regularity.events_per_minute)
        depth, period = (event_depth, event_period) if now_s < event_end_s else (1, 1)
        yield now_s, period * period_s, recovery_depth if now_s <= recovery_end_s else depth
        now_s += period * period_s


def _gap_s(rng: np.random.Generator, per_minute: float) -> float:
    return rng.exponential(60 / per_minute) if per_minute else np.inf
