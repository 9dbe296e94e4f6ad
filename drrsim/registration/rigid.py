"""`register`: where the patient lies, from X-rays and the CT."""

from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from drrsim.anatomy import Patient, Volume
from drrsim.arguments import Floats, finite, within
from drrsim.engine import Renderer
from drrsim.errors import InputError, refuse_unused
from drrsim.geometry import Imager, Views
from drrsim.geometry.transforms import rigid_poses
from drrsim.io.atomic import reserved
from drrsim.io.paths import PathName, expanded
from drrsim.io.poses import read_poses
from drrsim.recorded.session import Profiles, Tables
from drrsim.registration.frames import Shots, open_shots
from drrsim.registration.levels import LEAST_SIDE_PX, Pyramid
from drrsim.registration.matching import NEAR_MM, UNCONVERGED, Match, Matcher, Region
from drrsim.registration.regions import region_of
from drrsim.registration.results import Registration, described, result_files
from drrsim.registration.similarity import Images

FAR_MM, FAR_DEG = 100.0, 30.0
_MOST_SEARCH_MM = 500
_MOST_RETRIED_VIEWS = 4
# A near match that is no better than this is tried against the wide search too.
_GOOD_SIMILARITY = 0.55
_MISTAKES: dict[str, Callable[[Images], Images]] = {
    "inverted: floats must rise with the attenuation, and whole numbers with the dose; for files, change "
    "the profile's polarity": np.negative,
    "mirrored left to right": lambda images: images[:, :, ::-1],
    "upside down": lambda images: images[:, ::-1],
    "in the reverse order of their views": lambda images: images[::-1],
}


def register(
    renderer: Renderer | Patient,
    images: Any,
    views: Views | None = None,
    pose: ArrayLike | PathName | Registration | None = None,
    *,
    region: str | Volume | None = None,
    margin_mm: float | None = None,
    rotations: bool = True,
    search_mm: float | None = None,
    search_deg: float | None = None,
    frame: ArrayLike | None = None,
    imager: PathName | Imager | None = None,
    tubes: ArrayLike | None = None,
    gantry_deg: ArrayLike | None = None,
    couch_deg: ArrayLike | None = None,
    geometry: Tables | None = None,
    fps: float | None = None,
    kv_offset_deg: float | None = None,
    header_isocenter: bool = True,
    profile: Profiles | None = None,
    output: PathName | None = None,
    overwrite: bool = False,
) -> Registration:
    """Find the patient's rigid pose from one X-ray or several, and the couch move that undoes it.

    Args:
        renderer: A `Renderer`, or a `Patient`. Keep a renderer to match the same patient again quickly.
        images: `[N, H, W]` of NumPy, torch or CuPy. Floats are line integrals, up to any gain and offset, and
            NaN where hidden. Whole numbers are frames with air bright. It may also be what `render` or
            `simulate` returns or saves, a `Session`, or a path or a `Recording` for each tube or view.
        views: Those of an array. All else has its own.
        pose: A first guess, as a rigid `[4, 4]`, its file, or an earlier result.
        region: What to match on in the end: "spine", "target", a structure's name, or a mask. One that is
            under 80 mm across gives only the shift, and the whole frames give the rotation.
        margin_mm: How far beyond the region's shadow pixels still count. By default 5.
        rotations: False fits only a shift, for a couch that cannot turn.
        search_mm: How far to search along each axis, up to 500, if there is no good match within 25 mm. By
            default it is 100 with no `pose`, and there is no further search with one.
        search_deg: The same about each axis. By default 30 with no `pose`. 180 tries every rotation.
        frame: The time steps or poses to use, of a sequence or of files. By default the first, or eight if
            the imager moves.
        imager: A preset's name, an `Imager` or its file, for files that state no geometry.
        tubes: The numbers of that imager's tubes.
        gantry_deg: The gantry angle of files that state none. With one tube, each path may have its own.
        couch_deg: Likewise.
        geometry: A CSV of each recorded frame's time and angles, or one for each path.
        fps: The frames per second, if neither the files nor `geometry` hold times.
        kv_offset_deg: The angle from a stated gantry angle to the kV source's.
        header_isocenter: Whether an RT Image's isocentre is a point of the CT. Otherwise it is ignored.
        profile: How the files store the dose, or one for each path.
        output: A JSON file to save the result to, with the overlay beside it. It is checked first.
        overwrite: Whether `output` may replace earlier files.

    Returns:
        The `pose`, its `correction` and `uncertainty`, and an `overlay`. Look at `found` before using them.

    Example:
        >>> patient, views = drrsim.phantoms.thorax(spacing_mm=4), drrsim.Imager.linac().views([0, 90])
        >>> pose = drrsim.geometry.rigid_pose((10, -5, 15), (3, 0, -2), patient.isocenter)
        >>> result = drrsim.register(patient, drrsim.Renderer(patient).render(views, pose=pose).image, views)
        >>> result.found, result.shift_mm.round().tolist()
        (True, [10.0, -5.0, 15.0])
    """
    files = [] if output is None else result_files(output, overwrite)
    if not isinstance(renderer, Renderer | Patient):
        raise InputError(f"`register` takes a Renderer or a Patient, not {type(renderer).__name__}")
    first_pose, reach = first_guess(pose), search_reach(pose, search_mm, search_deg, rotations)
    if not rotations and not np.allclose(first_pose[:3, :3], np.eye(3), atol=1e-4):
        raise InputError("`rotations=False` fits only a shift, and `pose=` has a rotation")
    if region is None:
        refuse_unused("needs `region=`", margin_mm=margin_mm)
    own = renderer if isinstance(renderer, Renderer) else Renderer(renderer)
    recorded: dict[str, Any] = {
        "imager": imager,
        "tubes": tubes,
        "gantry_deg": gantry_deg,
        "couch_deg": couch_deg,
        "geometry": geometry,
        "fps": fps,
    }
    recorded |= {"kv_offset_deg": kv_offset_deg, "header_isocenter": header_isocenter, "profile": profile}
    shots = open_shots(images, views, own.setup, frame, **recorded)
    shots = shots._replace(inputs=[*shots.inputs, *pose_files(pose)])
    with reserved(files, shots.inputs):
        pixels = None if region is None else region_of(own, region, 5 if margin_mm is None else margin_mm)
        pyramid = pyramid_of(own, shots, first_pose)
        matcher = Matcher(pyramid, bool(rotations))
        match = matcher.cross_checked(best_match(matcher, first_pose, reach, pixels))
        reason = explained(match, own, shots, first_pose)
        result = Registration(**described(match, reason, shots, pyramid, first_pose))
        if output is not None:
            result.save(output, overwrite=overwrite)
    return result


def pose_files(pose: object) -> list[Path]:
    return [expanded(pose)] if isinstance(pose, str | PathLike) else []


def first_guess(pose: ArrayLike | PathName | Registration | None) -> Floats:
    if isinstance(pose, Registration):
        pose = pose.pose
    given = (
        np.eye(4)
        if pose is None
        else read_poses(pose)
        if isinstance(pose, str | PathLike)
        else finite("`pose=`", pose)
    )
    first = rigid_poses(given, 1)[0].copy()
    # One that was printed is not quite rigid.
    left, _, right = np.linalg.svd(first[:3, :3])
    first[:3, :3], first[3] = left @ right, (0, 0, 0, 1)
    return first


def search_reach(
    pose: object, search_mm: float | None, search_deg: float | None, rotations: bool
) -> tuple[float, float]:
    if not rotations:
        refuse_unused("does not go with `rotations=False`", search_deg=search_deg)
    usual_mm, usual_deg = (FAR_MM, FAR_DEG * bool(rotations)) if pose is None else (NEAR_MM, 0)
    return (
        within("`search_mm=`", usual_mm if search_mm is None else search_mm, 0, _MOST_SEARCH_MM),
        within("`search_deg=`", usual_deg if search_deg is None else search_deg, 0, 180),
    )


def pyramid_of(renderer: Renderer, shots: Shots, pose: Floats) -> Pyramid:
    if min(shots.views.shape) < LEAST_SIDE_PX:
        raise InputError(f"frames need at least {LEAST_SIDE_PX} pixels a side to be matched")
    return Pyramid(renderer, shots.images, shots.views_in(renderer.setup), renderer.matter_corners_mm, pose)


def best_match(matcher: Matcher, pose: Floats, reach: tuple[float, float], region: Region | None) -> Match:
    def matches() -> Iterator[Match]:
        near = matcher.whole(pose, min(NEAR_MM, reach[0]), 0)
        yield near if region is None else matcher.part(near, region)
        if reach[0] > NEAR_MM or reach[1]:
            far = matcher.whole(pose, *reach)
            yield far if region is None else matcher.part(far, region)

    tried = []
    for match in matches():
        if match.fault is None and match.similarity() >= _GOOD_SIMILARITY:
            return match
        tried.append(match)
    return max(tried, key=Match.similarity)


def explained(match: Match, renderer: Renderer, shots: Shots, pose: Floats) -> str | None:
    """The match's fault, or a usual mistake that explains it."""
    blank = np.flatnonzero(
        ~(np.fmax.reduce(shots.images, axis=(1, 2)) > np.fmin.reduce(shots.images, axis=(1, 2)))
    )
    if blank.size:
        return "the frames are blank" if blank.size == len(shots.views) else f"view {blank[0]} is blank"
    if match.fault in (None, UNCONVERGED) or match.discord_mm:
        return match.fault
    few = np.unique(np.linspace(0, len(shots.views) - 1, _MOST_RETRIED_VIEWS).round().astype(int))
    for mistake, undo in [*_MISTAKES.items()][: len(_MISTAKES) - (len(shots.views) == 1)]:
        pyramid = pyramid_of(
            renderer, shots._replace(images=undo(shots.images)[few], views=shots.views[few]), pose
        )
        other = Matcher(pyramid, True).whole(pose, NEAR_MM, 0)
        if other.fault is None and other.similarity() > match.similarity() + 0.2:
            return f"the frames seem {mistake}"
    return match.fault
