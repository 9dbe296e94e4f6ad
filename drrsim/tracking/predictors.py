"""Forecasts from past positions alone."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from drrsim.arguments import Floats

COVERAGE = 0.9

# About one breath, whatever the frame rate.
_LAGS_S = 0.2 * np.arange(1, 20)
_BASELINE_S = 20
_FORGETTING_S = 200
_RIDGE_MM2_S = 1.0
# Positions are interpolated across a shorter gap. After a longer one the history starts again.
_LONGEST_GAP_S = 1.1
# The interval is that of the errors in this span, once there are enough of them.
_ERRORS_S, _FEWEST_ERRORS = 60, 20
_ROUNDING_S = 1e-6
# A ball of this radius holds `COVERAGE` of a normal error in three dimensions.
_SIGMAS = 2.5


class Forecast(NamedTuple):
    position_mm: Floats
    radius_mm: float | None


def radius_mm(errors_mm: Floats) -> float | None:
    """The conformal bound that holds `COVERAGE` of further errors like these."""
    count = len(errors_mm)
    if count < _FEWEST_ERRORS:
        return None
    return float(np.sort(errors_mm)[int(np.ceil(COVERAGE * (count + 1))) - 1])


def radii_mm(errors_mm: Floats) -> list[float] | None:
    """For each column of `[N, steps]`, if all have enough errors that are not NaN."""
    found_mm = [radius_mm(column[np.isfinite(column)]) for column in errors_mm.T]
    return None if None in found_mm else [one for one in found_mm if one is not None]


class Predictor:
    """`hold` repeats the last position. `linear` adds a weighted sum of the way that the target has come.

    One set of weights serves all axes. It starts at zero, and is refitted by ridge regression whenever an
    earlier forecast's moment has passed. Each forecast is scored before it is learnt from, so the errors
    behind the interval are held out.
    """

    def __init__(self, kind: str, latency_ms: float) -> None:
        self._learns = kind == "linear"
        self._latency_s = latency_ms / 1000
        self._history = np.empty((0, 4))
        """Rows of the time and the position."""
        self._pending: deque[tuple[float, Floats, Floats | None, Floats]] = deque()
        self._errors: deque[tuple[float, float]] = deque()
        count = len(_LAGS_S) + 1
        self._gram, self._moments = np.zeros((count, count)), np.zeros(count)

    def __call__(self, position_mm: Floats, time_s: float, uncertainty_mm: float = 0) -> Forecast | None:
        """Times must rise. There is no linear forecast until a breath has been seen without a gap."""
        step_s = time_s - self._history[-1, 0] if len(self._history) else np.inf
        if step_s > _LONGEST_GAP_S:
            self._history = self._history[:0]
            self._pending.clear()
        self._history = np.vstack(
            [self._history[self._history[:, 0] >= time_s - _BASELINE_S], [time_s, *position_mm]]
        )
        while self._pending and self._pending[0][0] <= time_s + _ROUNDING_S:
            self._learn(*self._pending.popleft(), step_s)
        while self._errors and self._errors[0][0] < time_s - _ERRORS_S:
            self._errors.popleft()

        forecast_mm, features = position_mm, None
        if self._learns:
            if time_s - self._history[0, 0] < _LAGS_S[-1] - _ROUNDING_S:
                return None
            features = (
                np.vstack([self._at(time_s - _LAGS_S), self._history[:, 1:].mean(axis=0)]) - position_mm
            )
            ridge = _RIDGE_MM2_S * np.eye(len(features))
            forecast_mm = position_mm + np.linalg.solve(self._gram + ridge, self._moments) @ features
        self._pending.append((time_s + self._latency_s, position_mm, features, forecast_mm))
        seen_mm = radius_mm(np.array([error_mm for _, error_mm in self._errors]))
        # Those errors are against tracked positions, which have errors of their own.
        return Forecast(
            forecast_mm, None if seen_mm is None else math.hypot(seen_mm, _SIGMAS * uncertainty_mm)
        )

    def _learn(
        self, due_s: float, start_mm: Floats, features: Floats | None, forecast_mm: Floats, step_s: float
    ) -> None:
        [reached_mm] = self._at(np.array([due_s]))
        self._errors.append((due_s, float(np.linalg.norm(forecast_mm - reached_mm))))
        if features is not None:
            kept = np.exp(-step_s / _FORGETTING_S)
            self._gram = kept * self._gram + step_s * features @ features.T
            self._moments = kept * self._moments + step_s * features @ (reached_mm - start_mm)

    def _at(self, times_s: Floats) -> Floats:
        return np.column_stack(
            [np.interp(times_s, self._history[:, 0], axis) for axis in self._history[:, 1:].T]
        )
