"""A tracker's pass through a recorded sequence, with the table, plot and animation that show it."""

import time
from collections import Counter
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
from drrsim.tracking.tracker import Tracker, rescaled


@dataclass(frozen=True)
class Followed:
    film: Film
    positions: Positions
    pixels: dict[int, Floats]
    uncertainty_mm: Floats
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
        write_track(table, self.positions, self.pixels, self.uncertainty_mm, self.reasons)
        plots.trajectory(time_s, {"tracker": position_mm}, self.film.truth_mm).savefig(plot, dpi=110)
        self.animation.save(animation, time_s, dict(zip(AXES, position_mm.T, strict=True)))


def follow(tracker: Tracker, film: Film, is_causal: bool, progress: Progress) -> Followed:
    assert film.views is not None
    tubes, count = tracker.imager.tubes, len(film.time_s)
    rate_hz = float(1 / np.median(np.diff(film.time_s))) if count > 1 else 1
    tracker.reset()
    tracker.setup = film.setup or tracker.setup
    shape, animation = film.images_of(0).shape[1:3], Animation(film.views, rate_hz)
    position_mm, uncertainty_mm = np.full((count, 3), np.nan), np.full(count, np.nan)
    reasons, seconds = [], []
    for frame in progress(range(count), "Tracking"):
        images, views = film.images_of(frame), film.views[frame * len(tubes) : (frame + 1) * len(tubes)]
        start_s = time.perf_counter()
        try:
            result = tracker(images, views, float(film.time_s[frame]) if is_causal else None)
        except InputError as error:
            raise InputError(f"frame {frame}: {error}") from None
        seconds.append(time.perf_counter() - start_s)
        reasons.append(result.reason)
        if result.position_mm is not None:
            position_mm[frame], uncertainty_mm[frame] = result.position_mm, result.uncertainty_mm or np.nan
        facts = {
            "time_s": np.full(len(tubes), film.time_s[frame]),
            "remark": np.full(len(tubes), result.reason or ""),
        }
        animation.add(
            Batch({"image": images, "label": result.masks & result.found}, facts), frame * len(tubes)
        )
    if not is_causal:
        position_mm = LowPass(tracker.limits.cutoff_hz, tracker.limits.filter_order).both_ways(
            position_mm, film.time_s
        )

    delay_s = tracker.delay_s(rate_hz)
    timing = {
        "median_ms": 1000 * float(np.median(seconds)),
        "p99_ms": 1000 * float(np.percentile(seconds, 99)),
        "filter": "none" if not delay_s else "causal" if is_causal else "zero-phase",
        "filter_delay_ms": 1000 * delay_s * is_causal,
    }
    pixels = {
        tube: _pixels(tracker, film.views[place :: len(tubes)], position_mm, shape)
        for place, tube in enumerate(tubes)
    }
    return Followed(
        film, Positions(film.time_s, position_mm), pixels, uncertainty_mm, reasons, animation, timing
    )


def _pixels(tracker: Tracker, views: Views, position_mm: Floats, shape: tuple[int, ...]) -> Floats:
    pixels = rescaled(views.project_each(np.nan_to_num(position_mm), tracker.setup), views.shape, shape)
    return np.where(np.isnan(position_mm[:, :1]), np.nan, pixels)
