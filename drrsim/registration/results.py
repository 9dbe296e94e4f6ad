"""What a match says to the clinic: the pose, the couch move that undoes it, and how sure that is."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from drrsim.arguments import Floats
from drrsim.engine.deformation import Displacement
from drrsim.geometry import Setup, Views, pose_parameters, rigid_pose
from drrsim.geometry.transforms import moved_points_mm, shortest_deg
from drrsim.io.atomic import new_files, staged_files
from drrsim.io.paths import PathName
from drrsim.registration.frames import Shots
from drrsim.registration.levels import Pyramid
from drrsim.registration.matching import Match
from drrsim.registration.solver import RIGID
from drrsim.viz.overlays import overlay_sheet

if TYPE_CHECKING:
    from PIL import Image

# Beams that lie within this of one line leave the depth along it hardly seen.
_ONE_BEAM_DEG = 10
_MOST_UNCERTAINTY_MM = 3
_MOST_SHOWN_VIEWS = 4


class CouchMove(NamedTuple):
    """A move of the table in IEC 61217 terms, to add to its readings.

    Attributes:
        lateral_mm: Along X, to the right when facing the gantry.
        longitudinal_mm: Along Y, towards the gantry.
        vertical_mm: Along Z, upwards.
        couch_deg: The turn about the vertical through the isocentre.
        pitch_deg: About X.
        roll_deg: About Y.

    Example:
        >>> move, views = drrsim.registration.CouchMove(1, 2, 3, 0, 0.5, 0), drrsim.Imager.linac().views()
        >>> move.applied(views).poses["shift_mm"].tolist()
        [[1.0, 2.0, 3.0]]
    """

    lateral_mm: float
    longitudinal_mm: float
    vertical_mm: float
    couch_deg: float
    pitch_deg: float
    roll_deg: float

    @property
    def shift_mm(self) -> Floats:
        """The first three, as `Imager.views` takes them."""
        return np.array(self[:3], float)

    def applied(self, views: Views) -> Views:
        """Move the table.

        Args:
            views: Those in which the frames were taken.

        Returns:
            The views after the move. They see the displaced patient as `views` see the planned one.
        """
        return views.turned(0, self.couch_deg, self.pitch_deg, self.roll_deg).shifted(self.shift_mm)


@dataclass(frozen=True, eq=False)
class Registration:
    """What `drrsim.register` finds. Unless it is `found`, the figures are those of the best failed try.

    Attributes:
        found: Whether the match is to be trusted.
        reason: Why it is not, or None.
        pose: `[4, 4]`: the CT's point p lies at pose · p, in LPS. `Renderer.project` takes it.
        shift_mm: `[3]`: how far that has moved the isocentre's tissue, in LPS.
        rotation_deg: `[3]`: its turn, as a rotation vector in LPS.
        correction: The `CouchMove` that undoes it, from the table's place in the first view.
        uncertainty: The standard error of each part of `correction`, as a `CouchMove`.
        uncertainty_mm: The standard error of the isocentre's tissue, along its worst direction.
        unseen_direction: With one view, or views along one line, that line's unit vector `[3]` in LPS. Only
            the magnification shows a shift along it, and in a parallel beam nothing does. Otherwise None.
        similarity: The mean correlation of small patches, allowing for the frames' noise: from 0 to 1.
        view_similarities: The same for each view.

    Example:
        >>> patient, views = drrsim.phantoms.thorax(spacing_mm=4), drrsim.Imager.linac().views([0, 90])
        >>> renderer = drrsim.Renderer(patient)
        >>> images = renderer.project(views, pose=drrsim.geometry.rigid_pose((0, 0, 8)))
        >>> round(drrsim.register(renderer, images, views).correction.longitudinal_mm, 1)
        -8.0
    """

    found: bool
    reason: str | None
    pose: Floats
    shift_mm: Floats
    rotation_deg: Floats
    correction: CouchMove
    uncertainty: CouchMove
    uncertainty_mm: float
    unseen_direction: Floats | None
    similarity: float
    view_similarities: tuple[float, ...]
    _draw: Callable[[], "Image.Image"] = field(repr=False)
    _inputs: Sequence[Path] = field(repr=False)

    @cached_property
    def overlay(self) -> "Image.Image":
        """A Pillow picture of each frame, alone and in magenta under its DRR in green, before and after."""
        return self._draw()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_draw": self.overlay.copy}

    def summary(self) -> dict[str, Any]:
        """Give the figures as JSON takes them.

        Returns:
            The attributes by name. `pose` is left out unless it is found, and `best_pose` then holds the try.
        """
        figures = {name: _plain(getattr(self, name)) for name in self._summarised}
        return {
            "best_pose" if name == "pose" and not self.found else name: one for name, one in figures.items()
        }

    @property
    def _summarised(self) -> list[str]:
        return [one.name for one in fields(self) if one.repr]

    def save(self, path: PathName, *, overwrite: bool = False) -> None:
        """Write `summary` as JSON, which `pose=` takes as a file, and `overlay` beside it as a PNG.

        Args:
            path: It must end in `.json`.
            overwrite: Whether earlier files may be replaced.
        """
        with staged_files(result_files(path, overwrite), self._inputs) as (figures, picture):
            figures.write_text(json.dumps(self.summary(), indent=2) + "\n")
            self.overlay.save(picture)


def result_files(path: PathName, overwrite: bool) -> list[Path]:
    return new_files(path, (".json",), [".png"], overwrite)


def _plain(value: Any) -> Any:
    return value._asdict() if isinstance(value, CouchMove) else np.asarray(value).tolist()


def described(
    match: Match,
    reason: str | None,
    shots: Shots,
    pyramid: Pyramid,
    first_pose: Floats,
    displacement: Displacement | None = None,
) -> dict[str, Any]:
    """The attributes of a `Registration`."""
    pose, setup, nudge = match.pose, shots.setup, 1e-3
    steps = np.vstack([np.zeros(RIGID), nudge * np.eye(RIGID)])
    poses = pose @ rigid_pose(steps[:, :3], steps[:, 3:], match.model.center_mm)
    moves, (shifts_mm, rotations_deg) = (
        _undoing(poses, shots.views[:1], setup),
        pose_parameters(poses, setup.isocenter),
    )

    def spread(values: Floats) -> Floats:
        slopes = (values[1:] - values[0]) / nudge
        return slopes.T @ match.covariance[:RIGID, :RIGID] @ slopes

    sources_mm, beams = shots.views.vectors_lps(setup)[:, 0], pyramid.beams
    if not shots.views.parallel:
        beams = moved_points_mm(pose[None], match.model.center_mm) - sources_mm
        beams /= np.linalg.norm(beams, axis=1, keepdims=True)
    # A view may miss the patient, or the region.
    seeing = np.unique(match.level.patches.places[0][np.isfinite(match.fit.likeness.correlations[0])])
    beams = beams[seeing] if seeing.size else beams
    line = np.linalg.svd(beams, full_matrices=False)[2][0]
    is_one_line = np.abs(beams @ line).min() > np.cos(np.radians(_ONE_BEAM_DEG / 2))
    uncertainty_mm = float(np.sqrt(np.linalg.eigvalsh(spread(shifts_mm))[-1].clip(0)))
    if reason is None and not is_one_line and uncertainty_mm > _MOST_UNCERTAINTY_MM:
        reason = f"the frames leave the position uncertain by {uncertainty_mm:.0f} mm"
    similarities = tuple(map(match.similarity, range(len(shots.views))))

    def draw() -> "Image.Image":
        level, count = pyramid.levels[-1], len(shots.views)
        shown = np.unique(np.linspace(0, count - 1, _MOST_SHOWN_VIEWS).round().astype(int))
        level = level.within(pyramid.shadow(level, pose[None]))
        renderer, views = level.renderer, level.views[shown]
        drrs = renderer.project(views, pose=first_pose), renderer.project(views, displacement, pose=pose)
        before, after = map(renderer.backend.to_numpy, drrs)
        verdict = "matched" if reason is None else "NOT FOUND"
        captions = [(f"view {view}", f"{verdict}, similarity {similarities[view]:.2f}") for view in shown]
        return overlay_sheet(level.frames[shown], before, after, captions)

    return {
        "found": reason is None,
        "reason": reason,
        "pose": pose,
        "shift_mm": shifts_mm[0],
        "rotation_deg": rotations_deg[0],
        "correction": CouchMove(*moves[0].tolist()),
        "uncertainty": CouchMove(*np.sqrt(spread(moves).diagonal().clip(0)).tolist()),
        "uncertainty_mm": uncertainty_mm,
        "unseen_direction": line * np.sign(line @ beams[0]) if is_one_line else None,
        "similarity": match.similarity(),
        "view_similarities": similarities,
        "_draw": draw,
        "_inputs": [path.absolute() for path in shots.inputs],
    }


def _undoing(poses: Floats, view: Views, setup: Setup) -> Floats:
    """`[K, 6]`, as `CouchMove`."""
    before, after = view.poses, view[[0] * len(poses)].posed(np.linalg.inv(poses), setup).poses
    turns_deg = [shortest_deg(after[name] - before[name]) for name in ("couch_deg", "pitch_deg", "roll_deg")]
    return np.column_stack([after["shift_mm"] - before["shift_mm"], *turns_deg])
