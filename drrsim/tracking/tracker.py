"""A trained run, at work on one frame after another."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from drrsim.anatomy import Patient
from drrsim.arguments import Floats, finite
from drrsim.data.days import with_motion
from drrsim.errors import InputError
from drrsim.geometry import Placement, Setup, Views
from drrsim.io.paths import PathName, existing
from drrsim.motion import Breathing
from drrsim.recorded.depth import DepthEstimator, Spread
from drrsim.recorded.normalising import Normaliser, is_featureless
from drrsim.tracking.devices import torch_device
from drrsim.tracking.filters import LowPass
from drrsim.tracking.frames import greys_of, masks_at, rescaled
from drrsim.tracking.poses import nominal_views, trained_views
from drrsim.tracking.predictors import Forecast, Predictor
from drrsim.tracking.readers import load_reader
from drrsim.tracking.run import Run, is_same_setup
from drrsim.tracking.verdict import HIDDEN, LOST, Judge, Verdict, is_hidden

# torch picks and prepares its kernels in the first calls.
_WARM_UPS = 2


@dataclass(frozen=True, eq=False)
class Result:
    found: bool
    position_mm: Floats | None
    """The target's centroid in LPS, or None unless it is found."""
    masks: NDArray[np.bool_]
    """`[tubes, H, W]`, as the network draws them, found or not."""
    target_px: Floats | None
    """`[tubes, 2]`: the column and row of `position_mm` in each image."""
    uncertainty_mm: float | None
    """The standard error that the `tracker` network expects along its worst direction."""
    reason: str | None
    """Why the target is not found."""
    forecast_mm: Floats | None = None
    """Where the target will be after the latency, in LPS."""
    forecast_radius_mm: float | None = None
    """Calibrated to hold the target nine times in ten."""
    beam: Floats | None = None
    """With one tube: the unit vector in LPS along which the position is estimated, and not seen."""
    depth_sd_mm: float | None = None
    """The standard error of that estimate."""

    @property
    def is_depth_estimated(self) -> bool:
        return self.beam is not None


class Sight(NamedTuple):
    verdict: Verdict
    masks: NDArray[np.bool_] | None = None
    forecast: Forecast | None = None


class Tracker:
    """Make one with `load`. `views` is its nominal pose, and `setup` how its patient lies."""

    def __init__(
        self,
        run: Run,
        reader: nn.Module,
        patient: Placement | None,
        device: torch.device,
        limits: dict[str, Any],
    ) -> None:
        self.run, self.reader, self.device = run, reader.to(device), device
        self.limits, self.setup = run.recipe.changed(tracking=limits).tracking, _setup(run, patient)
        self.imager, self.views = run.imager, nominal_views(run)
        self.spread = _spread(run, patient)
        # Only the tracker's own network is trained on a crop.
        is_cropped = run.reach is not None and run.training.network == "tracker"
        top, left, rows, columns = (
            run.reach.crop_px if run.reach and is_cropped else (0, 0, *self.views.shape)
        )
        self._region = np.s_[:, top : top + rows, left : left + columns]
        self._region_views = self.views.crop(top, left, (rows, columns))
        self._region_field = self._region_views.field_mask()
        self._time_s: float
        self.reset()

    @classmethod
    def load(
        cls,
        run: PathName,
        *,
        patient: Placement | None = None,
        before: PathName | bool = True,
        device: object = None,
        **limits: float | str | None,
    ) -> "Tracker":
        """Positions are in the coordinates of `patient`: by default the one patient that the run has learnt,
        and after training on several, from the isocentre of a patient who lies as the first did.

        `before` is another run for the pipeline's first network, or False for none. `limits` replace the
        recipe's `tracking` settings, as `cutoff_hz=None` does to turn the filter off, and
        `latency_ms=300` to forecast.
        """
        folder, found = existing(run), Run.finished(run)
        if found.recipe.task == "forecasting" and before is True:
            from drrsim.tracking.forecaster import Forecaster

            return Forecaster(folder, found, patient, torch_device(device), limits)
        reader = load_reader(folder, found, before if isinstance(before, bool) else existing(before))
        tracker = cls(found, reader, patient, torch_device(device), limits)
        for _ in range(_WARM_UPS * (found.training.network == "tracker")):
            tracker.read(np.zeros((len(tracker.views), *tracker.views.shape), np.uint8))
        return tracker

    def __call__(self, images: Any, views: Views | None = None, time_s: float | None = None) -> Result:
        """One time step: uint8 `[tubes, H, W]`, or RGB `[tubes, H, W, 3]`. A filter needs `time_s`."""
        views = self._trained(views)
        return self._step(*greys_of(self.run, images), views, time_s)

    def measure(self, line_integrals: Any, views: Views | None = None, time_s: float | None = None) -> Result:
        """The same for floats `[tubes, H, W]` at the run's size, such as a `Session` gives.

        They may have any gain and offset, and are NaN where hidden. They are windowed as training's were.
        """
        integrals, shape = np.asarray(line_integrals), (len(self.views), *self.views.shape)
        if integrals.dtype.kind != "f" or integrals.shape != shape:
            raise InputError(
                f"line integrals must be floats {list(shape)}, not {integrals.dtype} {list(integrals.shape)}"
            )
        greys, region = np.zeros(shape, np.uint8), integrals[self._region]
        if not is_featureless(region, self._region_field):
            greys[self._region] = self._normalise(region)
        return self._step(greys, shape[1:], self._trained(views), time_s, np.isnan(integrals))

    def _trained(self, views: Views | None) -> Views:
        return self.views if views is None else trained_views(self.run, views)

    def _step(
        self,
        greys: NDArray[np.uint8],
        shape: tuple[int, ...],
        views: Views,
        time_s: float | None,
        hidden: NDArray[np.bool_] | None = None,
    ) -> Result:
        if time_s is not None:
            time_s = float(finite("time_s", time_s, ()))
            if time_s <= self._time_s:
                raise InputError(
                    f"time_s went from {self._time_s:g} to {time_s:g}; reset() starts a new sequence"
                )
            self._time_s = time_s
        verdict, masks, forecast = self._see(greys, views, time_s, hidden)
        position_mm, target_px = verdict.position_mm, None
        if position_mm is not None:
            position_mm = position_mm if time_s is None else self._filter(position_mm, time_s)
            target_px = rescaled(views.project(position_mm, self.setup), views.shape, shape)
        masks = np.zeros((len(views), *shape), bool) if masks is None else masks_at(masks, shape)
        seen = position_mm is not None, position_mm, masks, target_px, verdict.uncertainty_mm, verdict.reason
        depth = (
            (verdict.located.beam, float(verdict.located.depth_sd_mm)) if verdict.located else (None, None)
        )
        return Result(*seen, *forecast or (None, None), *depth)

    def reset(self) -> None:
        """Start a new sequence."""
        limits = self.limits
        self._filter, self._time_s = LowPass(limits.cutoff_hz, limits.filter_order), -np.inf
        self._depth = DepthEstimator(self.spread)
        self._normalise = Normaliser(self._region_views, keeps_window=self.run.recipe.frames_per_scene > 1)
        self._predictor = (
            None if limits.latency_ms is None else Predictor(limits.predictor, limits.latency_ms)
        )

    @property
    def latency_ms(self) -> float | None:
        """How far ahead it forecasts, if it does."""
        return self.limits.latency_ms

    @property
    def estimates_depth(self) -> bool:
        """Whether each position that it finds `is_depth_estimated`."""
        return len(self.views) == 1

    def delay_s(self, rate_hz: float) -> float:
        """How far the filter lags behind breathing at this frame rate."""
        return self._filter.delay_s(rate_hz)

    def read(self, greys: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        """The networks' own outputs for images of the run's size, with no check."""
        with torch.inference_mode():
            reading = self.reader(torch.from_numpy(greys).to(self.device))
        return {name: values.cpu().numpy() for name, values in reading.items()}

    @cached_property
    def _judge(self) -> Judge:
        return Judge(self.run, self.limits)

    def _see(
        self, greys: NDArray[np.uint8], views: Views, time_s: float | None, hidden: NDArray[np.bool_] | None
    ) -> Sight:
        if self._predictor is not None and time_s is None:
            raise InputError("a forecast needs the time_s of every frame")
        if objection := self._judge.objection_to(greys):
            return Sight(Verdict(objection))
        reading = self.read(greys)
        masks = reading.get("masks")
        if self._judge.lacks_shadow(greys, masks):
            return Sight(Verdict(LOST), masks)
        if is_hidden(masks, hidden):
            return Sight(Verdict(HIDDEN), masks)
        verdict = self._judge.verdict(
            reading, views, self.setup, lambda pixel: self._depth(views, pixel, self.setup, time_s)
        )
        forecast = None
        if self._predictor is not None and time_s is not None and verdict.position_mm is not None:
            forecast = self._predictor(verdict.position_mm, time_s, verdict.uncertainty_mm or 0)
        return Sight(verdict, masks, forecast)


def _setup(run: Run, patient: Placement | None) -> Setup:
    if patient is None:
        own = run.own_patient
        return own.setup if own else Setup(np.zeros(3), run.patients[0].position)
    if not hasattr(patient, "isocenter"):
        raise InputError(f"patient must be a drrsim.Patient, not {type(patient).__name__}")
    return Setup(finite("isocenter", patient.isocenter, (3,)), patient.position)


def _spread(run: Run, patient: Placement | None) -> Spread:
    """How the target moves, which one tube needs for its depth."""
    own = run.own_patient
    if own is not None and (patient is None or is_same_setup(own.setup, patient)):
        return own.spread or Spread()
    if run.patients[0].spread is not None and isinstance(patient, Patient) and patient.target is not None:
        return Spread.of(Breathing(with_motion(patient, run.recipe.motion.model)))
    return Spread()
