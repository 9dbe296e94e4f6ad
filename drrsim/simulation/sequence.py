"""`simulate`: fluoroscopy of a breathing patient."""

import warnings
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from drrsim.anatomy import Patient
from drrsim.arguments import Floats, finite, positive, within
from drrsim.engine.backends import Backend, select_backend
from drrsim.engine.frames import HostFrames
from drrsim.engine.target import Locator
from drrsim.engine.window import Window
from drrsim.errors import InputError, Notice, refuse_unused
from drrsim.geometry import Imager
from drrsim.geometry.transforms import moved_points_mm
from drrsim.io.paths import PathName, expanded
from drrsim.io.plans import Plan
from drrsim.io.traces.breathing import read_trace
from drrsim.motion import Breathing, Signal, build, signals
from drrsim.motion.sampling.following import DeformationSequence
from drrsim.progress import Progress
from drrsim.simulation.chain import RenderSettings
from drrsim.simulation.placing import AnyTumor
from drrsim.simulation.radiographs import AnyPatient, Radiographs
from drrsim.simulation.reading import FORMAT, FORMAT_VERSION, Images, SavedSequence, check_tubes
from drrsim.simulation.views import AnyPose, ChosenImager, ViewSpec, planned_views, posed_views

USUAL_DURATION_S, USUAL_PERIOD_S = 12, 4


@dataclass(frozen=True)
class SignalSpec:
    """It is made before the patient is read, so a generated `shape` has an amplitude of 1 mm."""

    shape: Signal
    is_generated: bool
    amplitude_mm: float | None
    settings: dict[str, Any]
    inputs: tuple[Path, ...] = ()

    @classmethod
    def of(
        cls,
        signal: PathName | Signal,
        fps: float,
        duration_s: float | None,
        amplitude_mm: float | None,
        period_s: float | None,
        seed: int,
        start_s: float | None,
        **reading: Any,
    ) -> "SignalSpec":
        """`reading` is for `read_trace`."""
        fps = within("`fps`", fps, 0.01, 1000)
        duration_s = None if duration_s is None else float(positive("`duration_s`", duration_s, ()))
        amplitude_mm = None if amplitude_mm is None else signals.checked_amplitude_mm(amplitude_mm)
        if isinstance(signal, str) and (name := signal.casefold()) in signals.NAMES:
            refuse_unused(f"is for a trace file, but the signal is {name}", start_s=start_s, **reading)
            period_s = USUAL_PERIOD_S if period_s is None else float(finite("period_s", period_s, ()))
            timing = {"period_s": period_s, "duration_s": duration_s or USUAL_DURATION_S, "rate_hz": fps}
            shape = signals.by_name(name, amplitude_mm=1, seed=seed, **timing)
            return cls(shape, True, amplitude_mm, {"fps": fps, "signal": name, "period_s": period_s})

        start_s = float(finite("`start_s`", start_s or 0, ()))
        if period_s is not None:
            raise InputError("a trace keeps its own pace, so it takes no `period_s`")
        if isinstance(signal, Signal):
            refuse_unused("is for a trace file, not for a Signal", **reading)
            trace, files = signal, []
        elif isinstance(signal, str | PathLike) and str(signal) and expanded(signal).exists():
            trace, files = read_trace(signal, **reading), [expanded(signal)]
            if duration_s is None and trace.time_s[-1] - start_s > USUAL_DURATION_S:
                duration_s = USUAL_DURATION_S
        else:
            raise InputError(f"`signal` {signal!r} is neither a file nor one of {', '.join(signals.NAMES)}")
        trace = trace if amplitude_mm is None else trace.scaled(amplitude_mm)
        # The file's name is often the patient's.
        settings = {"fps": fps, "signal": "measured", "start_s": start_s, **reading}
        return cls(trace.resampled(fps, duration_s, start_s), False, trace.amplitude_mm, settings, (*files,))


class Sequence(Radiographs):
    """What `drrsim.simulate` returns: a `Frame` for each instant, rendered when it is read or saved.

    It also has the `patient`, `tubes`, `views` and `save(path)` of `Radiographs`. A 4D-CT without a motion
    model is given one, which `patient` then has.

    Attributes:
        time_s: `[N]`: each frame's time.

    Example:
        >>> sequence = drrsim.simulate("phantom", size_px=64, duration_s=2, fps=5)
        >>> len(sequence), sequence.target_mm.shape, sequence[0].image.shape
        (10, (10, 3), (2, 64, 64))
    """

    def __init__(
        self,
        patient: AnyPatient,
        spec: ViewSpec,
        signal: SignalSpec,
        changes: dict[str, Any],
        settings: RenderSettings,
        backend: Backend,
        colour: bool,
        progress: Progress | None,
        tumor: AnyTumor = None,
        by_class: bool = False,
    ) -> None:
        self.time_s, self._fps = signal.shape.time_s, signal.settings["fps"]
        self._signal_spec, self._changes, self._progress = signal, changes, progress
        self._colour = bool(colour)
        super().__init__(patient, spec, settings, backend, tumor, by_class)
        self._inputs += signal.inputs

    def _opened(self) -> Patient:
        patient = super()._opened()
        if self._changes["shrinkage"] and patient.target is None and self._tumor is None:
            raise InputError("`shrinkage` needs a patient with a target; load it with `target=`")
        if patient.motion is None and len(patient.phases) > 1:
            warnings.warn(
                f"Building a motion model from the {len(patient.phases)} phases. `drrsim.motion.build` "
                "makes one that you can keep, which spares this wait",
                Notice,
                stacklevel=1,
            )
            patient = build(patient, progress=self._progress)
        return patient

    @cached_property
    def target_mm(self) -> Floats | None:
        """`[N, 3]`: the target's true centroid in LPS, or None without a target. It takes no rendering."""
        if self.patient.target is None:
            return None
        locator, step = Locator(self.patient.target), 256
        runs = (self._fields[first : first + step] for first in range(0, len(self), step))
        centroids_mm, poses = np.concatenate([locator.centroids_mm([*run]) for run in runs]), self._spec.poses
        return centroids_mm if poses is None else moved_points_mm(poses[:: len(self.tubes)], centroids_mm)

    @property
    def travel_mm(self) -> list[float] | None:
        """The range of `target_mm` along L, P and S."""
        return None if self.target_mm is None else np.ptp(self.target_mm, axis=0).tolist()

    def through(self, tubes: Collection[int], imager: str | None = None) -> SavedSequence:
        """The sequence as a tracker reads it, which is the same as if it had been saved.

        Args:
            tubes: The numbers of the tracker's tubes, in its order.
            imager: The name of the tracker's preset, for the message if a tube is missing.

        Returns:
            The times, views and recorded images of those tubes.
        """
        check_tubes("the sequence", self._stored_settings, tubes, imager)
        places = [self.tubes.index(tube) for tube in tubes]
        views = self.views[np.add.outer(np.arange(len(self)) * len(self.tubes), places).ravel()]

        def images_of(frame: int) -> Images:
            return self[frame].recorded[places]

        return SavedSequence(self.time_s, images_of, views, self.setup, self.target_mm, self._inputs)

    @cached_property
    def _breathing(self) -> Breathing:
        return Breathing(self.patient, threads=getattr(self._chain.backend, "threads", None))

    @cached_property
    def _amplitude_mm(self) -> float:
        given_mm = self._signal_spec.amplitude_mm
        return self._breathing.amplitude_mm if given_mm is None else given_mm

    @cached_property
    def _signal(self) -> Signal:
        shape = self._signal_spec.shape
        if not self._signal_spec.is_generated:
            return shape
        return Signal(shape.time_s, shape.position_mm * self._amplitude_mm, extrema_s=shape.extrema_s)

    @cached_property
    def _fields(self) -> DeformationSequence:
        changes = dict(self._changes)
        drift_mm = np.outer((self.time_s - self.time_s[0]) / 60, changes.pop("drift_mm_per_min"))
        baseline_mm = changes.pop("baseline_mm") + drift_mm
        return self._breathing.follow(self._signal, baseline_mm=baseline_mm, **changes)

    @cached_property
    def _first_windows(self) -> list[dict[str, Window]]:
        """Each tube's, of its clean image and of any detector's."""
        found = []
        for place in range(len(self.tubes)):
            first = self._images(np.array([place]), self._fields[:1]).metadata
            found.append({name: tuple(first[name][0].tolist()) for name in first if name.endswith("window")})
        return found

    def _described(self, settings: dict[str, Any]) -> dict[str, Any]:
        signal_mm = self._signal_mm()
        inhale, exhale = self._fields[int(signal_mm.argmin())], self._fields[int(signal_mm.argmax())]
        return {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            **settings,
            "tubes": list(self.tubes),
            "windows": [windows["window"] for windows in self._first_windows],
            "frames": len(self),
            **self._signal_spec.settings,
            "amplitude_mm": self._amplitude_mm,
            "model": self._breathing.model.kind,
            "middle_mm": self._breathing.middle_mm.tolist(),
            "largest_travel_mm": float(np.linalg.norm(inhale.array - exhale.array, axis=-1).max()),
            **self._changes,
        }

    def _signal_mm(self) -> Floats:
        return self._signal.superior_mm

    def _render(self, frames: slice, with_counts: bool, by_class: bool) -> HostFrames:
        numbers, fields, parts = np.arange(frames.start, frames.stop), self._fields[frames], []
        # Tube by tube, since each may need its own blur for antialiasing.
        for place, windows in enumerate(self._first_windows):
            places, kept = numbers * len(self.tubes) + place, windows if self._keeps_pose else None
            parts.append(self._images(places, fields, kept, with_counts, by_class))
        shared = {"frame": numbers, "time_s": self.time_s[frames], "signal_mm": self._signal_mm()[frames]}
        return HostFrames.interleaved(parts, shared)

    @cached_property
    def _keeps_pose(self) -> bool:
        poses = self.views.poses[:: len(self.tubes)]
        return bool((poses == poses[0]).all())


def simulate(
    patient: AnyPatient,
    *,
    signal: PathName | Signal = "cos4",
    duration_s: float | None = None,
    fps: float = 15,
    amplitude_mm: float | None = None,
    period_s: float | None = None,
    start_s: float | None = None,
    columns: str | None = None,
    rate_hz: float | None = None,
    max_gap_s: float | None = None,
    one_loop: bool | None = None,
    baseline_mm: ArrayLike = (0, 0, 0),
    drift_mm_per_min: ArrayLike = (0, 0, 0),
    shrinkage: float = 0,
    heartbeat_mm: float = 0,
    heart_rate_bpm: float = 70,
    imager: PathName | Imager | None = None,
    tubes: ArrayLike | None = None,
    size_px: ArrayLike | None = None,
    gantry: float | None = None,
    gantry_deg_per_s: float | None = None,
    couch: float | None = None,
    pitch: float | None = None,
    roll: float | None = None,
    lao: float | None = None,
    cranial: float | None = None,
    rao: float | None = None,
    caudal: float | None = None,
    shift_mm: ArrayLike | None = None,
    pose: AnyPose = None,
    insert_tumor: AnyTumor = None,
    by_class: bool = False,
    plan: Plan | None = None,
    kv_offset_deg: float | None = None,
    colour: bool = False,
    backend: str | Backend = "auto",
    device: object = None,
    threads: int | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Sequence:
    """Fluoroscopy of a breathing patient, through every tube of an imager at once.

    Args:
        patient: A `Patient`, or a path or a name such as "phantom", which is read when it is first needed.
        signal: "sine", "cos4", "regular", "irregular" or "erratic", a trace's file, or a `Signal`.
        duration_s: By default 12, or all of a shorter file, or all of a `Signal`.
        fps: Frames a second.
        amplitude_mm: The target's travel along the body. By default the trace's, or else the model's.
        period_s: The length of a named signal's breath. By default 4.
        start_s: How far into a trace to begin.
        columns: For `drrsim.io.read_trace`, as are the next three.
        rate_hz: The rate of a trace that has no times.
        max_gap_s: The longest gap in a trace to bridge.
        one_loop: Whether to end a trace where it repeats itself.
        baseline_mm: `[3]`: shifts the target and the tissue round it, in LPS.
        drift_mm_per_min: `[3]`: lets that shift grow.
        shrinkage: The share of its volume that the target has lost, up to 0.9.
        heartbeat_mm: The travel of the heart's wall.
        heart_rate_bpm: Beats a minute.
        imager: A preset's name, an `Imager`, or a YAML file that describes one. By default "orthogonal".
        tubes: The numbers of the imager's tubes to use.
        size_px: The (rows, columns) into which the panel is divided, or one number for both.
        gantry: The angle at the start, in degrees.
        gantry_deg_per_s: Turns the gantry.
        couch: One angle, in degrees.
        pitch: Likewise.
        roll: Likewise.
        lao: Likewise, for a C-arm: from the patient's front towards their left.
        cranial: Likewise: towards their head.
        rao: In place of a negative `lao`.
        caudal: In place of a negative `cranial`.
        shift_mm: `[3]`: the table's shift.
        pose: A rigid `[4, 4]` or one for each frame, or their file. The point p appears at pose · p, in LPS.
        insert_tumor: True, or a dict of arguments for `drrsim.phantoms.insert_tumor`. It becomes the target.
        by_class: Whether frames have `attenuations` too.
        plan: One beam from `drrsim.io.read_plan`, which gives the angles. Load a `Patient` with `setup=plan`.
        kv_offset_deg: From the plan's gantry angle to the kV source's.
        colour: Whether to give the frames in an image intensifier's colours too.
        backend: "cpu", "cuda", "cupy", or "auto" for the fastest present.
        device: Which GPU, such as "cuda:1".
        threads: Limits the CPU.
        progress: Follows the registration of a 4D-CT that has no motion model.
        **settings: Those of `RenderSettings`, such as `degradation` and `seed`, which seeds the signal too.
            Here `antialias` is on by default.

    Returns:
        A `Frame` for each instant, with `time_s`, `target_mm`, `views` and `save(path)`.

    Example:
        >>> sequence = drrsim.simulate("phantom", imager="synctrax", degradation="synctrax", duration_s=1)
        >>> summary = sequence.save("sequence/")
    """
    rendering = RenderSettings(antialias=settings.pop("antialias", None), **settings)
    reading = {"columns": columns, "rate_hz": rate_hz, "max_gap_s": max_gap_s, "one_loop": one_loop}
    seed = rendering.seed
    breaths = SignalSpec.of(signal, fps, duration_s, amplitude_mm, period_s, seed, start_s, **reading)
    changes = {
        "baseline_mm": finite("`baseline_mm`", baseline_mm, (3,)).tolist(),
        "drift_mm_per_min": finite("`drift_mm_per_min`", drift_mm_per_min, (3,)).tolist(),
        "shrinkage": within("`shrinkage`", shrinkage, 0, 0.9),
        "heartbeat_mm": float(finite("`heartbeat_mm`", heartbeat_mm, ())),
        "heart_rate_bpm": float(finite("`heart_rate_bpm`", heart_rate_bpm, ())),
    }
    angles: dict[str, ArrayLike | None] = {"gantry": gantry, "couch": couch, "pitch": pitch, "roll": roll}
    angles |= {"lao": lao, "rao": rao, "cranial": cranial, "caudal": caudal}
    chosen, time_s = ChosenImager.of(imager, tubes, size_px), breaths.shape.time_s
    if plan is None:
        refuse_unused("needs `plan` or `beams`", kv_offset_deg=kv_offset_deg)
        turn_deg = finite("`gantry_deg_per_s`", gantry_deg_per_s or 0, ()) * (time_s - time_s[0])
        spec = posed_views(chosen, angles, shift_mm, turn_deg)
    else:
        remark = "does not go with a plan, whose beam gives the angles"
        refuse_unused(remark, **angles, gantry_deg_per_s=gantry_deg_per_s)
        spec = planned_views(chosen, plan, shift_mm, kv_offset_deg, time_s=time_s)
    spec, runs_on = spec.with_pose(pose, may_repeat=False), select_backend(backend, device, threads)
    return Sequence(
        patient, spec, breaths, changes, rendering, runs_on, colour, progress, insert_tumor, by_class
    )
