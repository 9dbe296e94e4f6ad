"""A tracker's pass through a whole sequence, simulated or recorded, after a check of its first frame."""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from drrsim.anatomy import Patient
from drrsim.arguments import Floats, finite, one_of, positive
from drrsim.engine.frames import HostFrames
from drrsim.errors import InputError, refuse_unused
from drrsim.geometry import Setup, Views
from drrsim.geometry.views import ANGLES
from drrsim.io.atomic import reserved
from drrsim.io.frames import Recording
from drrsim.io.loading import Source
from drrsim.io.paths import PathName, expanded, refuse_inputs
from drrsim.io.traces.trajectories import (
    Timing,
    Trajectory,
    first_frame_file,
    save_refused_frame,
    trajectory_files,
)
from drrsim.models import NetworkLike
from drrsim.progress import Progress, unreported
from drrsim.recorded import Session, painted_out
from drrsim.recorded.conversion import Normaliser, is_featureless
from drrsim.recorded.session import (
    FrameOptions,
    Profiles,
    Recordings,
    Tables,
    check_angles_given,
    fixed_angles_deg,
)
from drrsim.recorded.similarity import PROFILE_ADVICE, FrameSimilarity, compare_with_drr
from drrsim.registration import Registration
from drrsim.registration.rigid import first_guess, pose_files
from drrsim.simulation.reading import is_simulated, read_sequence, stored_settings
from drrsim.simulation.sequence import Sequence as SimulatedSequence
from drrsim.tracking.filters import LowPass
from drrsim.tracking.inference import torch_threads
from drrsim.tracking.realigning import Realigner, first_match
from drrsim.tracking.run import Run, is_same_setup, recall, setup_for
from drrsim.tracking.tracker import Forecaster, Tracker, check_pace, greys_of, trained_views
from drrsim.viz.frames import Animation

FILTERS = ("zero-phase", "causal", "none")
# A recording may start before the beam does.
_MOST_SKIPPED_FRAMES = 200


class FirstFrameError(InputError):
    """`drrsim.track` has refused the first frame, because it is unlike its DRR.

    Attributes:
        picture: A Pillow image of each tube's frame beside its DRR.

    Example:
        >>> try:
        ...     drrsim.track("run/", "kv/", fps=7)
        ... except drrsim.tracking.FirstFrameError as error:
        ...     error.picture.save("refused.png")
    """

    picture: Image.Image


class FrameSource(NamedTuple):
    time_s: Floats
    views: Views
    """One for each step and tube."""
    setup: Setup
    frames_at: Callable[[int], NDArray[Any] | str]
    """uint8 images, float line integrals, or why there are none."""
    inputs: Sequence[Path] = ()
    true_mm: Floats | None = None
    is_simulated: bool = False
    session: Session | None = None

    def views_at(self, step: int) -> Views:
        tubes = len(self.views) // len(self.time_s)
        return self.views[step * tubes : (step + 1) * tubes]


def track(
    run: PathName | Tracker,
    frames: SimulatedSequence | Recordings | Session | NDArray[Any],
    *,
    filter: str = "zero-phase",
    cutoff_hz: float | None = None,
    latency_ms: float | None = None,
    predictor: str | None = None,
    patient: Patient | PathName | None = None,
    target: str | None = None,
    check: bool = True,
    register: bool = False,
    pose: ArrayLike | PathName | Registration | None = None,
    fps: float | None = None,
    gantry_deg: float | None = None,
    couch_deg: float | None = None,
    geometry: Tables | None = None,
    kv_offset_deg: float | None = None,
    header_isocenter: bool = True,
    profile: Profiles | None = None,
    paint_out: bool = False,
    network: NetworkLike | None = None,
    before: PathName | bool = True,
    device: object = None,
    threads: int | None = None,
    output: PathName | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Trajectory:
    """Follow the target through a sequence of frames.

    Args:
        run: A folder from `drrsim.train`, or a `Tracker`, which is left as it is.
        frames: A `Sequence` from `drrsim.simulate`, or its saved folder or NPZ file; recorded frames, as a
            path or a `Recording` for each of the run's tubes; a `Session`; or uint8 images
            `[N, tubes, H, W]` as a `Tracker` takes them, with `fps`. One tube's may be `[N, H, W]`.
        filter: `zero-phase`, which uses later frames and has no lag, `causal`, or `none`. It acts only
            where the recipe or `cutoff_hz` gives a cutoff.
        cutoff_hz: The cutoff of the Butterworth filter, in place of the recipe's.
        latency_ms: Also forecast this far ahead, from past frames only.
        predictor: `linear` or `hold`, for a run that does not forecast by itself.
        patient: The planning scan, or its path. It gives the first frame's DRR and the coordinates of the
            positions. By default it is the run's own patient, if that can be found again.
        target: A structure's name or a mask file, where `patient` is a path.
        check: Whether to refuse a first frame that is unlike its DRR. A simulated sequence needs no check.
        register: Whether to match the first seconds to the planning scan, as `drrsim.register` does, and to
            allow for the set-up error that it finds. That takes the place of `check`.
        pose: That error, as a `Registration`, its file or a `[4, 4]`. With `register` it is a first guess.
            Either way the target may lie outside the trained region, and positions are where it really is.
        fps: The frames per second, for frames that hold no times.
        gantry_deg: The gantry angle of frames that state none.
        couch_deg: The couch angle of frames that state none.
        geometry: A CSV of each recorded frame's time and angles, or one for each tube.
        kv_offset_deg: The angle from a stated gantry angle to the kV source's.
        header_isocenter: Whether an RT Image's isocentre is a point of the CT. Otherwise it is ignored.
        profile: How recorded frames are stored, in place of the run's profile, or one for each tube.
        paint_out: Whether to paint markers out of recorded frames first.
        network: Your own network, as for `Tracker.load`.
        before: Another run for the pipeline's first network, or False for none.
        device: Where the network runs. By default it is a GPU, if torch has one.
        threads: The CPU threads for the network. By default there is one for each core.
        output: A CSV to save the result to. It is checked and locked before the work starts, and a refused
            first frame leaves its picture beside it.
        overwrite: Whether `output` may replace earlier files.
        progress: Wraps the loop over the frames, as `tqdm` does.

    Returns:
        A position or a reason for each time step, with `save(path)`.

    Raises:
        FirstFrameError: If the first frame is unlike its DRR, or has no match. The error has the picture.

    Example:
        >>> trajectory = drrsim.track("run/", drrsim.simulate(patient, duration_s=10))
        >>> trajectory.position_mm[trajectory.found]
        >>> trajectory.save("track.csv")
    """
    filter = one_of("filter", filter, FILTERS)
    files = [] if output is None else trajectory_files(output, overwrite, is_animated=True)
    options = FrameOptions(fps, gantry_deg, couch_deg, geometry, kv_offset_deg, header_isocenter, profile)
    given = {"cutoff_hz": cutoff_hz, "latency_ms": latency_ms, "predictor": predictor}
    limits: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if filter == "none":
        refuse_unused('does not go with `filter="none"`', cutoff_hz=cutoff_hz)
        limits["cutoff_hz"] = None
    if isinstance(patient, str | PathLike):
        patient = Source(str(patient), target)()
    else:
        refuse_unused("needs a path as `patient=`", target=target)
    if isinstance(pose, Registration) and not pose.found and not register:
        raise InputError(f"`pose=` is a match that was not found: {pose.reason}")
    setup_error = None if pose is None else first_guess(pose)
    loading = {"network": network, "before": None if before is True else before, "device": device}
    with torch_threads(threads):
        tracker = private_tracker(run, patient, loading, limits)
        if tracker.latency_ms is None:
            refuse_unused("needs `latency_ms=`", predictor=predictor)
        source = open_frames(tracker.run, tracker.setup, frames, options, paint_out)
        if source.session is not None and patient is not None and not is_same_setup(source.setup, patient):
            raise InputError("the `Session` has another isocentre or position than `patient=`")
        source = source._replace(inputs=[*source.inputs, *pose_files(pose)])
        with reserved(files, source.inputs):
            compared = None
            if register or (check and not source.is_simulated):
                picture = first_frame_file(files[0], overwrite) if files else None
                refuse_inputs([picture] if picture else [], source.inputs)
                if register:
                    setup_error, compared = _matched(tracker, source, patient, picture, setup_error)
                else:
                    compared = _check_first_frame(tracker, source, patient, picture, setup_error)
            realigner = None if setup_error is None else Realigner(setup_error, source.setup)
            trajectory = _follow(tracker, source, filter == "causal", progress or unreported, realigner)
            if compared is not None:
                trajectory = replace(
                    trajectory, first_frame=compared.picture, similarity=compared.correlations
                )
            if output is not None:
                trajectory.save(output, overwrite=overwrite)
    return trajectory


def private_tracker(
    run: object, patient: Patient | None, loading: dict[str, Any], limits: dict[str, Any]
) -> Tracker:
    """One that the caller may change. `loading` are arguments of `Tracker.load`, or None where not given."""
    if isinstance(run, str | PathLike):
        given = {name: value for name, value in loading.items() if value is not None}
        return Tracker.load(run, patient=patient, **given, **limits)
    if not isinstance(run, Tracker):
        raise InputError(f"a run is a folder or a drrsim.Tracker, not {type(run).__name__}")
    refuse_unused("is for loading a run; give it to `Tracker.load`", **loading)
    if patient is not None and not is_same_setup(run.setup, setup_for(run.run, patient)):
        raise InputError("the tracker is for another isocentre or position; give `Tracker.load` this patient")
    if isinstance(run, Forecaster):
        refuse_unused("is fixed when a forecasting network is loaded; give it to `Tracker.load`", **limits)
    # The copy shares the networks, and `reset` gives it a state of its own.
    tracker = copy(run)
    tracker.limits = tracker.run.recipe.changed(tracking=tracker.limits.model_dump() | limits).tracking
    tracker.reset()
    return tracker


def open_frames(
    run: Run, setup: Setup, frames: Any, options: FrameOptions, paint_out: bool = False
) -> FrameSource:
    """Any `frames` that `track` takes. `setup` is for those that state none."""
    tubes, preset = run.imager.tubes, run.recipe.imager.preset
    first = frames[0] if isinstance(frames, list | tuple) and frames else frames
    path = expanded(first) if isinstance(first, str | PathLike) else None
    is_saved = path is not None and (first is frames or len(frames) == 1) and is_simulated(path)
    if is_saved or isinstance(frames, SimulatedSequence):
        options.refuse("is for recorded frames; a simulated sequence states its own times and angles")
        if paint_out:
            raise InputError(
                "`paint_out=` is for recorded frames; name a saved sequence's folder of each tube"
            )
        own = frames.through(tubes, preset) if path is None else read_sequence(path, tubes, preset)
        _check_window(run, frames, path)
        return FrameSource(own.time_s, own.views, own.setup, own.images_of, own.inputs, own.target_mm, True)
    if hasattr(first, "dtype"):
        unused = {"paint_out": paint_out or None, "geometry": options.geometry, "profile": options.profile}
        refuse_unused("is for recorded frames, not for an array", **unused)
        return _open_array(run, setup, frames, options)
    if run.recipe.render.window is not None:
        raise InputError(
            "this run has learnt a fixed window of line integrals, and recorded frames give those only up to "
            "a gain and an offset; train it with render.window set to null, or give calibrated line "
            "integrals to `Tracker.measure`"
        )
    if isinstance(frames, Session):
        options.refuse("is for paths; a `Session` has read its frames already")
        if (frames.tubes, frames.views.shape) != (tubes, run.imager.shape):
            raise InputError("the `Session` is of other tubes or another size; make it with `tracker.imager`")
        check_angles_given(run.recipe, frames.given, "give the `Session` its `angles_deg=` or `geometry=`")
        session = frames
    elif isinstance(first, str | PathLike | Recording):
        session = options.open(frames, run.imager, setup, run.recipe)
    else:
        kind = type(first).__name__
        raise InputError(f"`frames` must be a sequence, paths, a `Session` or an array, not {kind}")
    pixel_mm = float(session.views[:1].pixel_at_isocenter_mm()[0])

    def frames_at(step: int) -> NDArray[Any] | str:
        if absence := session.absence(step):
            return absence
        integrals = session.line_integrals(step)
        return np.stack([painted_out(one, pixel_mm) for one in integrals]) if paint_out else integrals

    return FrameSource(
        session.time_s, session.views, session.setup, frames_at, session.files, session=session
    )


def _check_window(run: Run, sequence: Any, path: Path | None) -> None:
    """A simulated sequence has been windowed already, and must have any fixed window of the run's."""
    if (window := run.recipe.render.window) is None:
        return
    own = (sequence._stored_settings if path is None else json.loads(stored_settings(path)))["window"]
    if own is None or not np.allclose(own, window):
        raise InputError(
            f"this run has learnt the fixed window {window[0]:g} to {window[1]:g}, and the sequence has "
            "another; give `drrsim.simulate` that `window=`"
        )


def _open_array(run: Run, setup: Setup, images: Any, options: FrameOptions) -> FrameSource:
    if options.fps is None:
        raise InputError("an array of images holds no times; give `fps=`")
    if not getattr(images, "ndim", 1) or not len(images):
        raise InputError("the array holds no images")
    check_angles_given(run.recipe, options.angles_deg, "give `{}=`")

    def frames_at(step: int) -> NDArray[np.uint8]:
        frames = images[step]
        frames = frames if isinstance(frames, np.ndarray) else torch.as_tensor(frames).cpu().numpy()
        return frames[None] if frames.ndim == 2 else frames

    if len({(str(one.dtype), *one.shape) for one in images}) > 1:
        raise InputError("the images must all have one type and size")
    imager = run.imager if greys_of(run, frames_at(0))[1] == run.imager.shape else run.full_imager
    angles_deg = fixed_angles_deg(run.recipe) | options.angles_deg
    gantry, couch, pitch, roll = (np.full(len(images), angles_deg.get(name, 0)) for name in ANGLES)
    gantry = gantry + finite("`kv_offset_deg=`", options.kv_offset_deg or 0, ())
    time_s = np.arange(len(images)) / positive("`fps`", options.fps, ())
    return FrameSource(time_s, imager.views(gantry, couch, pitch, roll), setup, frames_at)


def _check_first_frame(
    tracker: Tracker, source: FrameSource, patient: Patient | None, picture: Path | None, pose: Floats | None
) -> FrameSimilarity:
    run, session = tracker.run, source.session
    steps = (step for step in range(len(source.time_s)) if session is None or not session.absence(step))
    whole, field = [*islice(steps, _MOST_SKIPPED_FRAMES)], tracker.views.field_mask()
    integrals: NDArray[np.float32]
    for step in whole:
        if session is None:
            integrals = greys_of(run, source.frames_at(step))[0].astype(np.float32) / np.float32(-255)
        else:
            integrals = session.line_integrals(step)
        if not is_featureless(integrals, field):
            break
    else:
        raise InputError(f"the first {len(whole)} frames show nothing but noise")
    views, patient = (
        trained_views(run, source.views_at(step)),
        patient or _own_patient(tracker, ", or pass `check=False`"),
    )
    views = views if pose is None else views.posed(pose, patient)
    are_linear = [False] * len(views) if session is None else [one.is_linear for one in session.converters]
    compared = compare_with_drr(
        integrals, views, patient, run.recipe.degradation, are_linear, run.imager.on_gantry
    )
    if (reason := compared.reject_reason) is None:
        return compared
    if session is None:
        reason = reason.partition(PROFILE_ADVICE)[0]
    raise _refusal(reason, compared.picture, picture)


def _matched(
    tracker: Tracker, source: FrameSource, patient: Patient | None, picture: Path | None, guess: Floats | None
) -> tuple[Floats, FrameSimilarity]:
    trained_views(tracker.run, source.views_at(0))
    scan, time_s = patient or _own_patient(tracker, ""), source.time_s[:_MOST_SKIPPED_FRAMES]
    match = first_match(
        scan, source.setup, time_s, lambda step: (source.frames_at(step), source.views_at(step)), guess
    )
    if match is None:
        raise InputError(f"the first {len(time_s)} frames show nothing but noise")
    if not match.found:
        raise _refusal(f"the first frames have no match: {match.reason}", match.overlay, picture)
    return match.pose, FrameSimilarity([*match.view_similarities], None, match.overlay)


def _refusal(reason: str, picture: Image.Image, path: Path | None) -> FirstFrameError:
    if path is not None:
        save_refused_frame(picture, path)
    error = FirstFrameError(f"{reason}. Look at {path or 'the `picture` of this error'}")
    error.picture = picture
    return error


def _own_patient(tracker: Tracker, otherwise: str) -> Patient:
    own = tracker.run.own_patient
    if own is not None and is_same_setup(own.setup, tracker.setup):
        with suppress(InputError):
            patient = recall([own], still=True)[0]()
            if tracker.run.has_seen(patient) or tracker.run.left_out:
                return patient
    raise InputError(
        "the first frame is compared with its DRR, and a run holds no CT; name the planning scan with "
        f"`patient=` and `target=`{otherwise}"
    )


def _follow(
    tracker: Tracker, source: FrameSource, is_causal: bool, progress: Progress, realigner: Realigner | None
) -> Trajectory:
    """`tracker` is changed, so it must be this pass's own."""
    tubes, time_s, count = len(tracker.imager.tubes), source.time_s, len(source.time_s)
    rate_hz = float(1 / np.median(np.diff(time_s))) if count > 1 else 1
    limits, delay_s = tracker.limits, tracker.delay_s(rate_hz)
    if isinstance(tracker, Forecaster):
        check_pace(tracker.run, time_s)
        if not is_same_setup(source.setup, tracker.setup):
            raise InputError(
                "the frames are of another patient or isocentre than the network is for; give `patient=`"
            )
    tracker.limits = limits if is_causal else limits.model_copy(update={"cutoff_hz": None})
    tracker.reset()
    tracker.setup = source.setup
    animation, shown = Animation(source.views, rate_hz), Normaliser(source.views)
    position_mm, forecast_mm, beams = np.full((3, count, 3), np.nan)
    uncertainty_mm, radius_mm, depth_sd_mm = np.full((3, count), np.nan)
    reasons: list[str | None] = []
    seconds = []
    for step in progress(range(count), "Tracking"):
        frames, views = source.frames_at(step), source.views_at(step)
        if isinstance(frames, str):
            reasons.append(frames)
            frames = np.zeros((tubes, *views.shape), np.uint8)
            labels = frames > 0
        else:
            start_s, read = time.perf_counter(), tracker if frames.dtype == np.uint8 else tracker.measure
            try:
                if realigner is not None and frames.shape[1:3] == views.shape:
                    frames = realigner.frames(frames, views)
                result = read(frames, views, float(time_s[step]))
            except InputError as error:
                raise InputError(f"frame {step}: {error}") from None
            seconds.append(time.perf_counter() - start_s)
            reasons.append(result.reason)
            labels = result.masks & result.found
            # NumPy stores None as NaN.
            position_mm[step], beams[step] = result.position_mm, result.beam
            forecast_mm[step], radius_mm[step] = result.forecast_mm, result.forecast_radius_mm
            for points_mm in (position_mm, forecast_mm):
                if realigner and np.isfinite(points_mm[step]).all():
                    points_mm[step] = realigner.position_mm(points_mm[step], views)
            uncertainty_mm[step] = result.uncertainty_mm if result.found else None
            depth_sd_mm[step] = result.depth_sd_mm
        if animation.shows(step):
            metadata = {"time_s": np.full(tubes, time_s[step]), "remark": np.full(tubes, reasons[-1] or "")}
            images = frames if frames.dtype == np.uint8 else shown(frames.astype(np.float32))
            animation.add(HostFrames({"image": images, "label": labels}, metadata), step * tubes)
    if not is_causal:
        position_mm = LowPass(limits.cutoff_hz, limits.filter_order).both_ways(position_mm, time_s)

    each = source.session.file_views if source.session else [source.views[at::tubes] for at in range(tubes)]
    pixels = np.stack([views.project_each(np.nan_to_num(position_mm), source.setup) for views in each], 1)
    pixels[np.isnan(position_mm[:, 0])] = np.nan
    has_depth, has_forecast = tracker.estimates_depth, tracker.latency_ms is not None
    return Trajectory(
        time_s,
        position_mm,
        reasons,
        source.setup,
        tracker.imager.tubes,
        pixels,
        float(each[0][:1].pixel_at_isocenter_mm()[0]),
        beams=beams if has_depth else None,
        depth_sd_mm=depth_sd_mm if has_depth else None,
        uncertainty_mm=uncertainty_mm,
        latency_ms=tracker.latency_ms,
        forecast_mm=forecast_mm if has_forecast else None,
        forecast_radius_mm=radius_mm if has_forecast else None,
        true_mm=source.true_mm,
        timing=Timing(
            median_ms=1000 * float(np.median(seconds)),
            p99_ms=1000 * float(np.percentile(seconds, 99)),
            rate_hz=rate_hz,
            dropped_frames=int((np.rint(np.diff(time_s) * rate_hz) - 1).clip(0).sum()),
            cutoff_hz=limits.cutoff_hz,
            filter="none" if not delay_s else "causal" if is_causal else "zero-phase",
            filter_delay_ms=1000 * delay_s * is_causal,
        ),
        pose=None if realigner is None else realigner.pose,
        _animation=animation,
        _inputs=[path.absolute() for path in source.inputs],
    )
