"""`render`: radiographs of a still patient, which are made as they are read or saved."""

import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

import drrsim
from drrsim.anatomy import Patient, Volume
from drrsim.arguments import Floats, point_text, whole
from drrsim.engine import Renderer
from drrsim.engine.backends import Backend, select_backend
from drrsim.engine.frames import HostFrames
from drrsim.engine.window import Window
from drrsim.errors import InputError, Notice, refuse_unused
from drrsim.fluoro import colourise
from drrsim.geometry import Imager, Setup, Views
from drrsim.geometry.imager import CHEST_STANDS
from drrsim.io.frames import Recording
from drrsim.io.loading import Source, input_files, read_frames
from drrsim.io.paths import PathName, existing, expanded
from drrsim.io.plans import Plan
from drrsim.io.scans import StatedSetup
from drrsim.io.writers.destination import Destination
from drrsim.progress import Progress, unreported
from drrsim.simulation.chain import ImagingChain, RenderSettings
from drrsim.simulation.placing import AnyTumor, InsertedTumor, at_stand
from drrsim.simulation.views import (
    AnyPose,
    ChosenImager,
    ViewSpec,
    planned_views,
    posed_views,
    recorded_views,
)
from drrsim.viz.frames import tube_numbers

AnyPatient = Patient | PathName | Source
# Views are rendered and written this many pixels at a time.
_BATCH_PIXELS = 1 << 21
# With more classes than these, a batch shrinks to keep its size in bytes.
_CLASSES_IN_A_FULL_BATCH = 8
_NOTABLE_TRUNCATION = 0.01
_SAME_ISOCENTER_MM = 0.1


@dataclass(frozen=True, eq=False)
class Frame:
    """What all the tubes see in one pose, or at one instant, in NumPy arrays.

    Attributes:
        views: One for each tube.
        line_integral: float32 `[tubes, H, W]`.
        image: uint8 `[tubes, H, W]`, clean, with air bright.
        degraded: uint8 `[tubes, H, W]` with the detector's noise, or None without a `degradation`.
        colour: uint8 `[tubes, H, W, 3]`, if it was asked for.
        label: bool `[tubes, H, W]`. This and the next three are None without a target.
        thickness: float32 `[tubes, H, W]`: the mm of target on each ray.
        target_px: `[tubes, 2]`: the column and row of the target's centroid.
        target_mm: `[3]`: that centroid in LPS.
        labels: bool `[tubes, C, H, W]` for the target and then each structure, or None without structures.
        thicknesses: float32 `[tubes, C, H, W]`, likewise.
        time_s: The frame's time in a sequence.
        attenuations: float32 `[tubes, C, H, W]`: the line integrals inside each mask, with `by_class`.
        landmarks_px: `[tubes, L, 2]`: each landmark's column and row. This and the next two are None without
            landmarks.
        landmarks_in_view: bool `[tubes, L]`: whether that lies in the image and its field of view.
        landmarks_mm: `[L, 3]`: where each is in LPS.
        pose: `[4, 4]`: the patient's, if one was given. The positions in mm include it, and `views` do not.
        setup: The isocentre and the position to which `views` refer.

    Example:
        >>> drrsim.render("phantom", size_px=64)[0].image.shape
        (2, 64, 64)
    """

    views: Views
    line_integral: NDArray[np.float32]
    image: NDArray[np.uint8]
    degraded: NDArray[np.uint8] | None = None
    colour: NDArray[np.uint8] | None = None
    label: NDArray[np.bool_] | None = None
    thickness: NDArray[np.float32] | None = None
    target_px: Floats | None = None
    target_mm: Floats | None = None
    labels: NDArray[np.bool_] | None = None
    thicknesses: NDArray[np.float32] | None = None
    time_s: float | None = None
    attenuations: NDArray[np.float32] | None = None
    landmarks_px: Floats | None = None
    landmarks_in_view: NDArray[np.bool_] | None = None
    landmarks_mm: Floats | None = None
    pose: Floats | None = None
    setup: Setup | None = None

    @property
    def recorded(self) -> NDArray[np.uint8]:
        """What the imager would give a tracker: `colour`, or else `degraded`, or else `image`."""
        return next(layer for layer in (self.colour, self.degraded, self.image) if layer is not None)


@dataclass
class RenderSummary:
    """What `save` has written.

    Attributes:
        path: The folder or file.
        settings: As they are stored with the output.
        notes: Sentences on where the views came from.
        seconds: The time that saving took, with the rendering.
        blank_views: How many views miss the patient.
        empty_labels: How many have an empty label.
        truncated_views: How many have over 1 % of rays that leave the scan inside the patient.
        max_truncated_share: The largest such share in any view.

    Example:
        >>> drrsim.render("phantom", size_px=64).save("out/").empty_labels
        0
    """

    path: Path
    settings: dict[str, Any]
    notes: tuple[str, ...]
    seconds: float = 0.0
    blank_views: int = 0
    empty_labels: int = 0
    truncated_views: int = 0
    max_truncated_share: float = 0.0

    def _count(self, batch: HostFrames) -> HostFrames:
        self.blank_views += int((~batch.layers["line_integral"].any(axis=(1, 2))).sum())
        if "label" in batch.layers:
            self.empty_labels += int((~batch.layers["label"].any(axis=(1, 2))).sum())
        shares = batch.metadata["truncated_share"]
        self.truncated_views += int((shares > _NOTABLE_TRUNCATION).sum())
        self.max_truncated_share = max(self.max_truncated_share, float(shares.max()))
        return batch


class Radiographs:
    """What `drrsim.render` returns: a `Frame` for each pose, rendered when it is read or saved.

    Attributes:
        tubes: The numbers of the tubes, in their order in a frame.

    Example:
        >>> radiographs = drrsim.render("phantom", size_px=64, gantry=[0, 45, 90])
        >>> np.stack([frame.image for frame in radiographs]).shape
        (3, 2, 64, 64)
        >>> len(radiographs[1:])
        2
    """

    _fps: float | None = None
    _colour = False

    def __init__(
        self,
        given: AnyPatient,
        spec: ViewSpec,
        settings: RenderSettings,
        backend: Backend,
        tumor: AnyTumor = None,
        by_class: bool = False,
    ) -> None:
        if not isinstance(given, Patient | Source | str | PathLike):
            raise InputError(f"the patient must be a drrsim.Patient or a path, not {type(given).__name__}")
        self._given, self._spec = Source(str(given)) if isinstance(given, str | PathLike) else given, spec
        self._chain = ImagingChain(settings, spec.views, spec.usual_tubes, backend)
        self.tubes = tuple(map(int, tube_numbers(spec.views)))
        self._tumor, self._by_class = InsertedTumor.of(tumor, given), bool(by_class)
        self._last_batch: tuple[int, dict[str, Any]] | None = None
        self._inputs = [*spec.inputs]
        if isinstance(settings.degradation, str | PathLike):
            self._inputs += input_files(str(settings.degradation))
        if isinstance(source := self._given, Source):
            labels = source.target, source.structures, source.landmarks, source.class_names
            self._inputs += input_files(source.path, *labels)
        else:
            # One that is named by its path is read only once the output has proved to be free.
            _ = self._stored_settings
            _warn_of_another_setup(source, spec.setup)

    @cached_property
    def patient(self) -> Patient:
        """The patient as it is rendered."""
        patient = self._opened() if self._tumor is None else self._tumor.into(self._opened())
        is_at_stand = self._spec.imager_name in CHEST_STANDS and patient.is_isocenter_default
        return at_stand(patient, self._spec.views) if is_at_stand else patient

    @property
    def label_names(self) -> tuple[str, ...]:
        """Those of the channels of `labels`: "target" if there is one, and then the structures."""
        return self._renderer.label_names

    @property
    def landmark_names(self) -> tuple[str, ...]:
        """In the order in which frames have the landmarks."""
        return self._renderer.landmark_names

    @cached_property
    def _batch_frames(self) -> int:
        weight = max(len(self.patient.structures) // _CLASSES_IN_A_FULL_BATCH, 1)
        return max(1, _BATCH_PIXELS // (len(self.tubes) * int(np.prod(self._spec.views.shape)) * weight))

    def _opened(self) -> Patient:
        if isinstance(self._given, Patient):
            return self._given.replace(structures=self._given.storable_structures)
        return replace(self._given, setup=self._spec.setup, still=self._fps is None)()

    @cached_property
    def views(self) -> Views:
        """One for each frame and tube, with the tube varying fastest."""
        given, views, recording = self._given, self._spec.views, self._spec.setup
        is_placed = isinstance(given, Source) and (given.isocenter_mm is not None or len(views) == 1)
        if is_placed or not isinstance(recording, Recording):
            return views
        # The table may have moved between the frames, in directions that depend on how the patient lies.
        moved = recording.views(self.patient, self._spec.settings["kv_offset_deg"])
        moved = moved[np.arange(len(views)) % len(moved)]
        return moved if moved.shape == views.shape else moved.resized(views.shape)

    @property
    def setup(self) -> Setup:
        """The patient's isocentre and position."""
        return self._renderer.setup

    def _posed(self, places: Any) -> Views:
        """These of `views`, as the unmoved patient sees them."""
        views, poses = self.views[places], self._spec.poses
        return views if poses is None else views.posed(poses[places], self.patient)

    def __len__(self) -> int:
        return len(self._spec.views) // len(self.tubes)

    def __iter__(self) -> Iterator[Frame]:
        return map(self.__getitem__, range(len(self)))

    @overload
    def __getitem__(self, frame: int) -> Frame: ...
    @overload
    def __getitem__(self, frame: slice) -> list[Frame]: ...
    def __getitem__(self, frame: int | slice) -> Frame | list[Frame]:
        """A frame, or a slice's list of them. They are rendered in batches, so in order is fastest."""
        if isinstance(frame, slice):
            return [self[number] for number in range(len(self))[frame]]
        if not -len(self) <= whole("a frame's number", frame, -(2**62), 2**62) < len(self):
            raise IndexError(f"there is no frame {frame} among these {len(self):,}")
        number = int(frame) % len(self)
        first, count = number - number % self._batch_frames, len(self.tubes)
        if self._last_batch is None or self._last_batch[0] != first:
            batch = self._batch(first, by_class=self._by_class)
            self._last_batch = first, batch.layers | batch.metadata
        made, start = self._last_batch[1], (number - first) * count
        names = made.keys() & {one.name for one in fields(Frame)}
        arrays = {name: made[name][start : start + count].copy() for name in names}
        shared = {
            name: arrays[name][0]
            for name in ("target_mm", "landmarks_mm", "pose", "time_s")
            if name in arrays
        }
        return Frame(self.views[number * count : (number + 1) * count], **arrays | shared, setup=self.setup)

    def save(
        self,
        path: PathName,
        *,
        layer: str | None = None,
        format: str | None = None,
        identity: PathName | None = None,
        overwrite: bool = False,
        inputs: PathName | Iterable[PathName] = (),
        progress: Progress | None = None,
    ) -> RenderSummary:
        """Renders every frame, and writes what the command writes. Nothing appears until all is written.

        Args:
            path: A folder, or one .npz, .tif, .mha, .nii, .nii.gz or .dcm file.
            layer: What a TIFF, MHA, NIfTI or DICOM file holds: image, degraded, label, thickness,
                line_integral, counts, labels, thicknesses or attenuations. By default what the imager
                would record.
            format: Of a folder: "png", "dicom" for RT Images, or "rtk" for a stack and its geometry.
            identity: The DICOM CT whose patient and study DICOM output is to name. By default it names none.
            overwrite: Whether to replace earlier output.
            inputs: Files that must never be replaced, beside those that these frames were given by path.
            progress: Is given the batches and a description, and yields the batches.

        Returns:
            What was written, with counts of the views that need a look.
        """
        started_s, output = time.perf_counter(), expanded(path)
        if with_counts := str(layer).casefold() == "counts":
            self._chain.flat_panel()
        inputs, progress = [inputs] if isinstance(inputs, str | PathLike) else inputs, progress or unreported
        kept, ct = [*self._inputs, *map(expanded, inputs)], None if identity is None else existing(identity)
        destination = Destination(output, self._spec.views, layer, overwrite, kept, self._fps, format, ct)
        if self._colour and destination.files != "png" and not destination.is_archive:
            raise InputError("colour frames go into a folder of PNG files or an NPZ file")
        by_class = str(layer).casefold() == "attenuations" or (self._by_class and destination.is_archive)
        if self._by_class and not by_class:
            raise InputError(
                "`by_class` needs an NPZ file, or `layer='attenuations'` and a TIFF, MHA or NIfTI"
            )
        destination.views = self.views
        summary = RenderSummary(output, self._stored_settings | {"counts": with_counts}, (*self._spec.notes,))
        firsts = progress(range(0, len(self), self._batch_frames), "Rendering")
        batches = (summary._count(self._batch(first, with_counts, by_class)) for first in firsts)
        destination.save(batches, summary.settings, self._signal_mm())
        summary.seconds = time.perf_counter() - started_s
        return summary

    @property
    def _placed(self) -> Patient:
        position = self._spec.views.position
        return self.patient if position is None else self.patient.replace(position=position)

    @cached_property
    def _class_renderer(self) -> Renderer:
        if not self.label_names:
            raise InputError("there is no attenuations layer without `target` or `structures`")
        settings, backend = self._chain.settings, self._chain.backend
        shared: dict[str, Any] = {"energy_kev": settings.energy_kev, "antialias": bool(settings.antialias)}
        return Renderer(self._placed, settings.method, backend, **shared, by_class=True)

    @cached_property
    def _renderer(self) -> Renderer:
        renderer = self._chain.settings.renderer(self._placed, self._chain.backend)
        # All views are judged together, since one batch of them may well be blank.
        if not renderer.sees_patient(self._posed(slice(None))):
            isocenter = point_text(self.patient.isocenter)
            moves = (
                "`shift_mm`" if self._spec.poses is None else "`pose=`, which turns about the origin of LPS,"
            )
            raise InputError(f"no ray meets the patient; check {moves} and the isocentre, {isocenter}")
        return renderer

    @cached_property
    def _stored_settings(self) -> dict[str, Any]:
        settings, views, setup = self._chain.settings, self.views, self._renderer.setup
        # These keep the names and the order that they have been released with.
        names = [one.name for one in fields(settings)]
        own = {name.replace("degradation", "degrade"): getattr(settings, name) for name in names}
        own |= {"degrade": settings.degradation_name, "colour": self._colour, "counts": False}
        own["extend"] = own.pop("extend")
        stored = {
            "version": drrsim.__version__,
            "backend": self._chain.backend.describe(),
            "views": len(views),
            "shape": views.shape,
            "parallel": views.parallel,
            "field_radius_px": views.field_radius_px,
            "isocenter_mm": setup.isocenter.tolist(),
            "position": setup.position,
            "structures": list(self.patient.structures),
        }
        if self.landmark_names:
            stored["landmarks"] = list(self.landmark_names)
        if self._tumor:
            stored["inserted_tumor"] = self._tumor.arguments
        return self._described(stored | self._spec.settings | {"imager": self._spec.imager_name} | own)

    def _described(self, settings: dict[str, Any]) -> dict[str, Any]:
        # A CT that is no phase of a 4D-CT is named "0", or "ct" if it was saved beside one.
        name, is_chosen = self.patient.phase_names[0], isinstance(self._given, Source) and self._given.phase
        return settings | {"phase": None if name == "ct" or (name == "0" and not is_chosen) else name}

    def _signal_mm(self) -> Floats | None:
        return None

    def _batch(self, first: int, with_counts: bool = False, by_class: bool = False) -> HostFrames:
        batch = self._render(slice(first, min(first + self._batch_frames, len(self))), with_counts, by_class)
        if self._colour:
            batch.layers["colour"] = colourise(batch.layers[batch.picture_layer])
        return batch

    def _render(self, frames: slice, with_counts: bool, by_class: bool) -> HostFrames:
        places = np.arange(frames.start * len(self.tubes), frames.stop * len(self.tubes))
        return self._images(places, None, None, with_counts, by_class)

    def _images(
        self,
        places: NDArray[np.int64],
        displacements: Sequence[Volume] | None,
        windows: Mapping[str, Window] | None = None,
        with_counts: bool = False,
        by_class: bool = False,
    ) -> HostFrames:
        """Of these of `views`."""
        views, numbers = self._posed(places), places // len(self.tubes)
        batch = self._chain.render(self._renderer, views, numbers, displacements, windows, with_counts)
        if by_class:
            attenuations = self._class_renderer.project_by_class(views, displacements)
            batch.layers["attenuations"] = self._chain.backend.to_numpy(attenuations)
        batch.metadata.update({name: values[places] for name, values in self._spec.metadata.items()})
        poses = self._spec.poses
        return (
            batch if poses is None else batch.moved(poses[places], self.views[places], self._renderer.setup)
        )


def _warn_of_another_setup(patient: Patient, plan: StatedSetup | None) -> None:
    """A `Patient` has been set up by its owner, so neither a plan nor a recording changes it."""
    if plan is not None and plan.position not in (None, "", patient.position):
        remark = f"the patient lies {patient.position}, but these views were for one who lay {plan.position}"
        warnings.warn(f"{remark}; to take that, load with `setup=`", Notice, stacklevel=1)
    if isinstance(plan, Plan) and plan.isocenter_mm is not None:
        gap_mm = np.linalg.norm(plan.isocenter_mm - patient.isocenter)
        if gap_mm > _SAME_ISOCENTER_MM:
            remark = f"the beams meet at the patient's isocentre, {gap_mm:.1f} mm from the plan's"
            warnings.warn(f"{remark}; to take the plan's, load with `setup=plan`", Notice, stacklevel=1)


def render(
    patient: AnyPatient,
    *,
    imager: PathName | Imager | None = None,
    tubes: ArrayLike | None = None,
    size_px: ArrayLike | None = None,
    gantry: ArrayLike | None = None,
    couch: ArrayLike | None = None,
    pitch: ArrayLike | None = None,
    roll: ArrayLike | None = None,
    lao: ArrayLike | None = None,
    cranial: ArrayLike | None = None,
    rao: ArrayLike | None = None,
    caudal: ArrayLike | None = None,
    shift_mm: ArrayLike | None = None,
    pose: AnyPose = None,
    insert_tumor: AnyTumor = None,
    by_class: bool = False,
    plan: Plan | None = None,
    arc_step_deg: float | None = None,
    like: PathName | Recording | None = None,
    kv_offset_deg: float | None = None,
    backend: str | Backend = "auto",
    device: object = None,
    threads: int | None = None,
    **settings: Any,
) -> Radiographs:
    """Radiographs and labels at every combination of some angles, along a plan's beams, or like RT Images.

    For arrays that stay on a GPU, use a `Renderer`.

    Args:
        patient: A `Patient`, or a path or a name such as "phantom", which is read when it is first needed.
        imager: A preset's name, an `Imager`, or a YAML file that describes one. By default "orthogonal".
        tubes: The numbers of the imager's tubes to use.
        size_px: The (rows, columns) into which the panel is divided, or one number for both.
        gantry: One angle or several, in degrees. It varies slowest.
        couch: Likewise.
        pitch: Likewise.
        roll: Likewise.
        lao: Likewise, for a C-arm: from the patient's front towards their left.
        cranial: Likewise: towards their head.
        rao: In place of a negative `lao`.
        caudal: In place of a negative `cranial`.
        shift_mm: `[3]`: the table's shift.
        pose: A rigid `[4, 4]` or one for each frame, or their file. The point p appears at pose · p, in LPS.
            Where the angles give a single frame, there is one for each pose.
        insert_tumor: True, or a dict of arguments for `drrsim.phantoms.insert_tumor`. It becomes the target.
        by_class: Whether frames have `attenuations` too.
        plan: From `drrsim.io.read_plan`. Its beams give the angles. Load a `Patient` with `setup=plan`.
        arc_step_deg: Between the views of a plan's arc. By default 2.
        like: RT Images, whose headers give the views.
        kv_offset_deg: From the gantry angle that the plan or the images state to the kV source's.
        backend: "cpu", "cuda", "cupy", or "auto" for the fastest present.
        device: Which GPU, such as "cuda:1".
        threads: Limits the CPU.
        **settings: Those of `RenderSettings`, such as `degradation` and `seed`.

    Returns:
        A `Frame` for each pose, with `save(path)`.

    Example:
        >>> summary = drrsim.render("phantom", imager="synctrax", couch=range(0, 360, 90)).save("couch.npz")
    """
    angles = {"gantry": gantry, "couch": couch, "pitch": pitch, "roll": roll}
    angles |= {"lao": lao, "rao": rao, "cranial": cranial, "caudal": caudal}
    if like is not None:
        others = {"imager": imager, "tubes": tubes, "plan": plan, "arc_step_deg": arc_step_deg}
        remark = "does not go with `like`, whose header gives the view"
        refuse_unused(remark, **angles, **others, shift_mm=shift_mm)
        recording = like if isinstance(like, Recording) else read_frames(like)
        spec = recorded_views(recording, size_px, kv_offset_deg)
    elif plan is not None:
        refuse_unused("does not go with a plan, whose beams give the angles", **angles)
        chosen = ChosenImager.of(imager, tubes, size_px)
        spec = planned_views(chosen, plan, shift_mm, kv_offset_deg, arc_step_deg)
    else:
        refuse_unused("needs `plan` or `beams`", arc_step_deg=arc_step_deg, kv_offset_deg=kv_offset_deg)
        spec = posed_views(ChosenImager.of(imager, tubes, size_px), angles, shift_mm)
    rendering, runs_on = RenderSettings(**settings), select_backend(backend, device, threads)
    return Radiographs(patient, spec.with_pose(pose), rendering, runs_on, insert_tumor, by_class)
