"""A trained run, at work on one frame after another."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional

from drrsim.arguments import Floats, finite
from drrsim.data.recipes.learning import Tracking
from drrsim.errors import InputError
from drrsim.fluoro.colour import corr_c2g
from drrsim.geometry import Placement, Setup, Views
from drrsim.io.paths import PathName, existing
from drrsim.tracking.devices import torch_device
from drrsim.tracking.filters import LowPass
from drrsim.tracking.poses import nominal_views, trained_views
from drrsim.tracking.readers import load_reader
from drrsim.tracking.run import Run
from drrsim.tracking.verdict import Judge, Verdict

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


class Tracker:
    """Make one with `load`. `views` is its nominal pose, and `setup` how its patient lies."""

    def __init__(
        self, run: Run, reader: nn.Module, limits: Tracking, setup: Setup, device: torch.device
    ) -> None:
        self.run, self.reader, self.limits, self.setup, self.device = (
            run,
            reader.to(device),
            limits,
            setup,
            device,
        )
        self.imager, self.views = run.imager, nominal_views(run)
        self._judge, self._full_shape = Judge(run, limits), run.recipe.imager.build().shape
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
        **limits: float | None,
    ) -> "Tracker":
        """Positions are in the coordinates of `patient`: by default the one patient that the run has learnt,
        and after training on several, from the isocentre of a patient who lies as the first did.

        `before` is another run for the pipeline's first network, or False for none. `limits` replace the
        recipe's `tracking` settings, as `cutoff_hz=None` does to turn the filter off.
        """
        folder, found = existing(run), Run.finished(run)
        reader = load_reader(folder, found, before if isinstance(before, bool) else existing(before))
        first = found.patients[0]
        setup = Setup(np.multiply(first.isocenter_mm, len(found.patients) == 1) + 0, first.position)
        if patient is not None:
            if not hasattr(patient, "isocenter"):
                raise InputError(f"patient must be a drrsim.Patient, not {type(patient).__name__}")
            setup = Setup(finite("isocenter", patient.isocenter, (3,)), patient.position)
        tracker = cls(
            found, reader, found.recipe.changed(tracking=limits).tracking, setup, torch_device(device)
        )
        for _ in range(_WARM_UPS * (found.training.network == "tracker")):
            tracker.read(np.zeros((len(tracker.views), *tracker.views.shape), np.uint8))
        return tracker

    def __call__(self, images: Any, views: Views | None = None, time_s: float | None = None) -> Result:
        """One time step: uint8 `[tubes, H, W]`, or RGB `[tubes, H, W, 3]`. A filter needs `time_s`."""
        views = self.views if views is None else trained_views(self.run, views)
        given = self._checked(images)
        if time_s is not None:
            time_s = float(finite("time_s", time_s, ()))
            if time_s <= self._time_s:
                raise InputError(
                    f"time_s went from {self._time_s:g} to {time_s:g}; reset() starts a new sequence"
                )
            self._time_s = time_s
        greys = np.stack([*map(corr_c2g, given)]) if given.ndim == 4 else given
        shape = greys.shape[1:]
        if shape != views.shape:
            greys = _resized(greys, views.shape, mode="bilinear", antialias=True)

        objection = self._judge.objection_to(greys)
        reading = {} if objection else self.read(greys)
        verdict = Verdict(objection) if objection else self._judge.verdict(reading, views, self.setup)
        masks = reading["masks"] if "masks" in reading else np.zeros(greys.shape, bool)
        if shape != views.shape:
            masks = _resized(masks * np.uint8(255), shape, mode="bilinear") > 127
        position_mm, target_px = verdict.position_mm, None
        if position_mm is not None:
            position_mm = position_mm if time_s is None else self._filter(position_mm, time_s)
            target_px = rescaled(views.project(position_mm, self.setup), views.shape, shape)
        return Result(
            position_mm is not None, position_mm, masks, target_px, verdict.uncertainty_mm, verdict.reason
        )

    def reset(self) -> None:
        """Start a new sequence."""
        self._filter, self._time_s = LowPass(self.limits.cutoff_hz, self.limits.filter_order), -np.inf

    def delay_s(self, rate_hz: float) -> float:
        """How far the filter lags behind breathing at this frame rate."""
        return self._filter.delay_s(rate_hz)

    def read(self, greys: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        """The networks' own outputs for images of the run's size, with no check."""
        with torch.inference_mode():
            reading = self.reader(torch.from_numpy(greys).to(self.device))
        return {name: values.cpu().numpy() for name, values in reading.items()}

    def _checked(self, images: Any) -> NDArray[np.uint8]:
        try:
            is_on_gpu = hasattr(images, "__cuda_array_interface__")
            array = np.array(
                torch.as_tensor(images).cpu().numpy() if is_on_gpu else np.asarray(images), order="C"
            )
        except ValueError:
            raise InputError("the images of one time step must all have one size") from None
        shapes = [(len(self.views), *shape) for shape in dict.fromkeys([self.views.shape, self._full_shape])]
        if array.dtype != np.uint8 or array.shape[:3] not in shapes or array.shape[3:] not in ((), (3,)):
            raise InputError(
                f"this tracker takes uint8 images {' or '.join(str(list(shape)) for shape in shapes)}, one "
                f"for each tube, not {array.dtype} {list(array.shape)}"
            )
        return array


def rescaled(pixels: Floats, shape: tuple[int, ...], new_shape: tuple[int, ...]) -> Floats:
    return (pixels + 0.5) * np.divide(new_shape, shape)[::-1] - 0.5


def _resized(images: NDArray[Any], shape: tuple[int, ...], **method: Any) -> NDArray[np.uint8]:
    return functional.interpolate(torch.from_numpy(images)[:, None], shape, **method)[:, 0].numpy()
