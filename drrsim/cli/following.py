"""A tracker's pass through a recorded sequence, with the table, plot and animation that show it."""

import time
from collections import Counter
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from drrsim.arguments import Floats
from drrsim.errors import InputError
from drrsim.evaluation import plots
from drrsim.evaluation.errors import AXES
from drrsim.geometry import Views
from drrsim.io.films import Film
from drrsim.io.output import Batch
from drrsim.io.output.animation import Animation
from drrsim.io.trajectories import Positions, write_track
from drrsim.progress import Progress
from drrsim.tracking.filters import LowPass
from drrsim.tracking.forecaster import Forecaster, check_pace
from drrsim.tracking.frames import rescaled
from drrsim.tracking.run import is_same_setup
from drrsim.tracking.tracker import Tracker


@dataclass(frozen=True)
class Followed:
    film: Film
    positions: Positions
    others: dict[str, Floats]
    """The table's further columns."""
    forecasts: Positions | None
    reasons: list[str | None]
    animation: Animation
    timing: dict[str, Any]

    def figures(self) -> dict[str, Any]:
        refusals = Counter(filter(None, self.reasons))
        return {
            "frames": len(self.reasons),
            "found": self.reasons.count(None),
            "refusals": refusals,
            **self.timing,
        }

    def save(self, table: Path, plot: Path, animation: Path) -> None:
        time_s, position_mm = self.positions
        write_track(table, self.positions, self.others, self.reasons)
        curves_mm = {"tracker": position_mm}
        if self.forecasts is not None:
            due_s, forecast_mm = self.forecasts
            curves_mm["forecast"] = np.column_stack(
                [np.interp(time_s, due_s, axis, np.nan) for axis in forecast_mm.T]
            )
        plots.trajectory(time_s, curves_mm, self.film.truth_mm).savefig(plot, dpi=110)
        self.animation.save(animation, time_s, dict(zip(AXES, position_mm.T, strict=True)))


def follow(tracker: Tracker, film: Film, is_causal: bool, progress: Progress) -> Followed:
    assert film.views is not None
    tubes, count = tracker.imager.tubes, len(film.time_s)
    rate_hz = float(1 / np.median(np.diff(film.time_s))) if count > 1 else 1
    limits, delay_s = tracker.limits, tracker.delay_s(rate_hz)
    if isinstance(tracker, Forecaster):
        check_pace(tracker.run, film.time_s)
        if film.setup and not is_same_setup(film.setup, tracker.setup):
            raise InputError(
                "the frames are of another patient or isocentre than the network is for; give --patient"
            )
    tracker = copy(tracker)
    tracker.limits = limits if is_causal else limits.model_copy(update={"cutoff_hz": None})
    tracker.reset()
    tracker.setup = film.setup or tracker.setup
    shape, animation = film.images_of(0).shape[1:3], Animation(film.views, rate_hz)
    position_mm, uncertainty_mm = np.full((count, 3), np.nan), np.full(count, np.nan)
    forecast_mm, radius_mm = position_mm.copy(), uncertainty_mm.copy()
    reasons, seconds = [], []
    for frame in progress(range(count), "Tracking"):
        images, views = film.images_of(frame), film.views[frame * len(tubes) : (frame + 1) * len(tubes)]
        start_s = time.perf_counter()
        try:
            result = tracker(images, views, float(film.time_s[frame]))
        except InputError as error:
            raise InputError(f"frame {frame}: {error}") from None
        seconds.append(time.perf_counter() - start_s)
        reasons.append(result.reason)
        if result.position_mm is not None:
            position_mm[frame], uncertainty_mm[frame] = result.position_mm, result.uncertainty_mm or np.nan
        if result.forecast_mm is not None:
            forecast_mm[frame] = result.forecast_mm
            radius_mm[frame] = np.nan if result.forecast_radius_mm is None else result.forecast_radius_mm
        facts = {
            "time_s": np.full(len(tubes), film.time_s[frame]),
            "remark": np.full(len(tubes), result.reason or ""),
        }
        animation.add(
            Batch({"image": images, "label": result.masks & result.found}, facts), frame * len(tubes)
        )
    if not is_causal:
        position_mm = LowPass(limits.cutoff_hz, limits.filter_order).both_ways(position_mm, film.time_s)

    timing = {
        "median_ms": 1000 * float(np.median(seconds)),
        "p99_ms": 1000 * float(np.percentile(seconds, 99)),
        "filter": "none" if not delay_s else "causal" if is_causal else "zero-phase",
        "filter_delay_ms": 1000 * delay_s * is_causal,
    }
    others, forecasts = dict[str, Floats](), None
    for place, tube in enumerate(tubes):
        pixels = _pixels(tracker, film.views[place :: len(tubes)], position_mm, shape)
        others |= {f"tube{tube}_column": pixels[:, 0], f"tube{tube}_row": pixels[:, 1]}
    others["uncertainty_mm"] = uncertainty_mm
    if tracker.latency_ms is not None:
        timing["latency_ms"] = tracker.latency_ms
        forecasts = Positions(film.time_s + tracker.latency_ms / 1000, forecast_mm)
        names = ("time_s", *(f"{axis}_mm" for axis in AXES), "radius_mm")
        others |= zip(
            (f"forecast_{name}" for name in names), (forecasts.time_s, *forecast_mm.T, radius_mm), strict=True
        )
    return Followed(film, Positions(film.time_s, position_mm), others, forecasts, reasons, animation, timing)


def _pixels(tracker: Tracker, views: Views, position_mm: Floats, shape: tuple[int, ...]) -> Floats:
    pixels = rescaled(views.project_each(np.nan_to_num(position_mm), tracker.setup), views.shape, shape)
    return np.where(np.isnan(position_mm[:, :1]), np.nan, pixels)
