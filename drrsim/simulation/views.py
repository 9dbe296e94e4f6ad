"""Where views come from: an imager at given angles, a plan's beams, or recorded images."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from drrsim.arguments import Floats, finite
from drrsim.errors import InputError, refuse_unused
from drrsim.geometry import Imager, Views
from drrsim.geometry.imager import preset_name
from drrsim.geometry.transforms import rigid_poses
from drrsim.io.frames import Recording
from drrsim.io.paths import PathName, expanded
from drrsim.io.plans import USUAL_STEP_DEG, Plan
from drrsim.io.poses import read_poses
from drrsim.io.scans import StatedSetup

_OFFSET_NOTE = "The kV source stands {:+g}° from the {}; `kv_offset_deg` changes that."
Angles = dict[str, ArrayLike | None]
AnyPose = ArrayLike | PathName | None


@dataclass(frozen=True)
class ChosenImager:
    imager: Imager
    name: str
    """A preset's, or "custom". A file's name is not stored."""
    usual_tubes: tuple[int, ...]
    inputs: tuple[Path, ...] = ()

    @classmethod
    def of(
        cls, given: PathName | Imager | None, tubes: ArrayLike | None = None, size_px: ArrayLike | None = None
    ) -> "ChosenImager":
        """From a preset's name, an imager, or a file, whose name has a suffix or a slash."""
        given = "orthogonal" if given is None else given
        if isinstance(given, Imager):
            chosen = cls(given if tubes is None else given.with_tubes(tubes), "custom", given.tubes)
        elif isinstance(given, str) and not {*given} & {*"./"}:
            chosen = cls(Imager.preset(given, tubes), preset_name(given), Imager.preset(given).tubes)
        else:
            from drrsim.config.recipe import read_imager

            recipe = read_imager(given)
            imager = cls.of(recipe.build_imager(), tubes).imager
            chosen = cls(imager, "custom", recipe.imager.usual_tubes, (expanded(given),))
        return chosen if size_px is None else replace(chosen, imager=chosen.imager.resized(_sides(size_px)))


@dataclass(frozen=True)
class ViewSpec:
    """Views with the tube varying fastest, and what the output says about where they came from."""

    views: Views
    imager_name: str
    usual_tubes: tuple[int, ...]
    inputs: tuple[Path, ...] = ()
    setup: StatedSetup | None = None
    notes: Sequence[str] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Floats] = field(default_factory=dict)
    """A value for each view."""
    poses: Floats | None = None
    """The patient's in each view, `[N, 4, 4]`."""

    @classmethod
    def of(cls, chosen: ChosenImager, views: Views, **rest: Any) -> "ViewSpec":
        return cls(views, chosen.name, chosen.usual_tubes, chosen.inputs, **rest)

    def with_pose(self, pose: AnyPose, may_repeat: bool = True) -> "ViewSpec":
        """One for all frames, or one for each. If it `may_repeat`, a single frame is taken in each."""
        if pose is None:
            return self
        files = (expanded(pose),) if isinstance(pose, str | PathLike) else ()
        poses = read_poses(*files) if files else finite("`pose=`", pose)
        count = len(poses) if poses.ndim == 3 and len(poses) else 1
        tubes = len(np.unique(self.views.poses["tube"]))
        frames = len(self.views) // tubes
        if count not in (1, frames) and not (may_repeat and frames == 1):
            raise InputError(
                f"`pose=` holds {count:,} poses for {frames:,} frames; give one, or one for each"
            )
        frames = max(count, frames)
        places = np.arange(frames * tubes) % len(self.views)
        return replace(
            self,
            views=self.views[places],
            inputs=(*self.inputs, *files),
            settings=self.settings | {"posed": True},
            metadata={name: values[places] for name, values in self.metadata.items()},
            poses=rigid_poses(poses, frames).repeat(tubes, axis=0),
        )


def posed_views(
    chosen: ChosenImager, angles: Angles, shift_mm: ArrayLike | None, turn_deg: Floats | None = None
) -> ViewSpec:
    """Every combination of the angles. With `turn_deg` there is one, whose gantry turns by each of those."""
    shape = None if turn_deg is None else ()
    given = {name: finite(f"`{name}`", one, shape) for name, one in angles.items() if one is not None}
    grids = dict(zip(given, np.meshgrid(*given.values(), indexing="ij", sparse=True), strict=True))
    if turn_deg is not None:
        grids["gantry"] = grids.get("gantry", 0) + turn_deg
    return ViewSpec.of(chosen, chosen.imager.views(**grids, shift_mm=_shift_mm(shift_mm)))


def planned_views(
    chosen: ChosenImager,
    plan: Plan,
    shift_mm: ArrayLike | None,
    kv_offset_deg: float | None,
    step_deg: float | None = None,
    time_s: Floats | None = None,
) -> ViewSpec:
    """Along each beam. With `time_s` there is one beam, which takes all that time at a steady speed."""
    if not isinstance(plan, Plan):
        raise InputError(f"a plan comes from drrsim.io.read_plan, and is no {type(plan).__name__}")
    imager, beams, metadata = chosen.imager, ", ".join(map(str, plan.beams)), {}
    if time_s is None:
        parts = plan.views_by_beam(imager, USUAL_STEP_DEG if step_deg is None else step_deg, kv_offset_deg)
        views = Views.joined([views for _, views in parts])
        metadata["beam"] = np.concatenate([np.full(len(views), beam.number) for beam, views in parts])
    elif len(plan.beams) > 1:
        raise InputError(f"a sequence follows one beam; choose with `beams=`: {beams}")
    else:
        beam, shares = plan.beams[0], (time_s - time_s[0]) / (np.ptp(time_s) or 1)
        views = beam.views(imager, beam.angles_after(shares * beam.travel_deg), kv_offset_deg)

    offset_deg = imager.kv_offset_deg if kv_offset_deg is None else float(kv_offset_deg)
    notes = [f"The beams of {plan.label!r} are {beams}."]
    if not imager.on_gantry:
        refuse_unused("is for an imager on the gantry", kv_offset_deg=kv_offset_deg)
        notes.append("This imager is fixed in the room, so only their couch angles count.")
    else:
        notes.append(_OFFSET_NOTE.format(offset_deg, "treatment beam"))
        if any(beam.is_setup for beam in plan.beams):
            notes.append("A setup field is seen from its own angle, with no offset.")
    if plan.isocenter_mm is None:
        notes.append("These beams state no isocentre.")
    settings = {"beams": [beam.number for beam in plan.beams], "kv_offset_deg": offset_deg}
    views = views.shifted(_shift_mm(shift_mm))
    return ViewSpec.of(chosen, views, setup=plan, notes=notes, settings=settings, metadata=metadata)


def recorded_views(recording: Recording, size_px: ArrayLike | None, kv_offset_deg: float | None) -> ViewSpec:
    offset_deg = float(finite("`kv_offset_deg`", kv_offset_deg or 0, ()))
    views = recording.views(None, offset_deg)
    views = views if size_px is None else views.resized(_sides(size_px))
    notes = [_OFFSET_NOTE.format(offset_deg, "image's gantry angle")]
    if recording.isocenter_mm is None:
        notes.append(
            "The image states no isocentre. This is its beam's, if the plan is here; `isocenter` "
            "gives another."
        )
    tubes, files = (int(views.poses["tube"][0]),), tuple(entry.path for entry in recording.entries)
    return ViewSpec(views, "recorded", tubes, files, recording, notes, {"kv_offset_deg": offset_deg})


def _shift_mm(given: ArrayLike | None) -> Floats:
    return finite("`shift_mm`", (0, 0, 0) if given is None else given, (3,))


def _sides(size_px: ArrayLike) -> Any:
    return np.repeat(size_px, 2) if np.ndim(size_px) == 0 else size_px
