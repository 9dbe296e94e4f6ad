"""The CT, structure, isocentre and position that belong together in a DICOM folder tree."""

from pathlib import Path

from numpy.typing import ArrayLike

from drrsim.anatomy import Volume
from drrsim.anatomy.contours import fill_contours
from drrsim.arguments import Floats
from drrsim.errors import InputError
from drrsim.geometry import PATIENT_POSITIONS
from drrsim.io.bounds import lies_inside
from drrsim.io.dicom.files import Contents, scan
from drrsim.io.dicom.pixels import read_hounsfield
from drrsim.io.dicom.plans import distinct
from drrsim.io.dicom.series import HOW_TO_CHOOSE, Series, find_series, group_series, listed
from drrsim.io.dicom.stack import place_slices
from drrsim.io.dicom.structures import Structure, find_structures
from drrsim.io.hounsfield import check_hounsfield

_GIVE_ISOCENTER = "give isocenter=(x, y, z) (--isocenter)"


def read_patient(
    root: Path,
    target: str | None,
    choice: int | str | None,
    isocenter: ArrayLike | None,
    position: str | None,
) -> tuple[Volume, Volume | None, ArrayLike | None, str]:
    """The arguments of a Patient. All that the headers can refuse is refused before pixels are read."""
    contents = scan(root)
    candidates = group_series(contents.slices)
    if not candidates:
        contents.refuse_damaged("CT")
        raise InputError(
            f"{root} holds no CT series, only {', '.join(sorted(contents.modalities)) or 'damaged files'}"
        )
    named = []
    if target is not None:
        contents.refuse_damaged_structures()
        named = find_structures(contents.structures, target)
        _check_frame(named, candidates)
    series = _imply_series(candidates, named) if choice is None else find_series(candidates, choice)
    structure = _pick_structure(named, series, candidates) if named else None
    contents.refuse_damaged("CT", {item.path.parent for item in series.slices})
    stack = place_slices(series.slices)
    position = _position(series) if position is None else position
    isocenter = _plan_isocenter(contents, series, candidates, stack.grid) if isocenter is None else isocenter

    scanned = read_hounsfield(series.slices)
    check_hounsfield(scanned, f"the CT in {root}")
    ct = stack.volume(scanned)
    return ct, None if structure is None else _fill(structure, ct, series), isocenter, position


def _check_frame(named: list[Structure], candidates: list[Series]) -> None:
    if not any(structure.shares_frame_with(series) for structure in named for series in candidates):
        raise InputError(f"{named[0].name!r} in {named[0].path} is of another frame of reference than the CT")


def _imply_series(candidates: list[Series], named: list[Structure]) -> Series:
    """The series meant when none was chosen: the only one, or the one the target was drawn on."""
    options = f"{HOW_TO_CHOOSE}: {listed(candidates)}"
    drawn_on = list(dict.fromkeys(series for item in named for series in item.drawn_on(candidates)))
    if named and not drawn_on:
        raise InputError(
            f"{named[0].name!r} was drawn on a series that is not here; to use it on another, {options}"
        )
    implied = drawn_on or candidates
    if len(implied) > 1:
        raise InputError(f"there are {len(candidates)} CT series; {options}")
    series = implied[0]
    has_phases = sum(other.frame_of_reference == series.frame_of_reference for other in candidates) > 1
    if series.is_composite and has_phases:
        raise InputError(
            f"{named[0].name!r} was drawn on {series.description!r}, an average or MIP, not a phase; "
            f"{options}"
        )
    return series


def _pick_structure(named: list[Structure], series: Series, candidates: list[Series]) -> Structure:
    _check_frame(named, [series])
    in_frame = [item for item in named if item.shares_frame_with(series)]
    matches = [item for item in in_frame if series in item.drawn_on(candidates)] or in_frame
    if len(matches) > 1:
        names = ", ".join(repr(item.full_name) for item in matches)
        raise InputError(f"{len(matches)} structures are called {matches[0].name!r}; give one of {names}")
    if not matches[0].contours:
        raise InputError(f"the structure {matches[0].name!r} is empty: it has no closed contours")
    return matches[0]


def _fill(structure: Structure, ct: Volume, series: Series) -> Volume:
    try:
        mask = fill_contours(structure.contours, ct, series.origins_mm)
    except InputError as error:
        raise InputError(f"cannot fill {structure.name!r}: {error}") from None
    if not any(plane.any() for plane in mask.array):
        raise InputError(f"the structure {structure.name!r} is empty: it encloses nothing inside the CT")
    return mask


def _position(series: Series) -> str:
    known = ", ".join(PATIENT_POSITIONS)
    if not series.position:
        raise InputError(f"the CT has no PatientPosition; give position= (--position), one of {known}")
    if series.position not in PATIENT_POSITIONS:
        kind = " (decubitus)" if series.position.endswith(("DL", "DR")) else ""
        raise InputError(f"the patient position {series.position}{kind} is not supported, only {known}")
    return series.position


def _plan_isocenter(
    contents: Contents, series: Series, candidates: list[Series], grid: Volume
) -> Floats | None:
    for damage in contents.damage:
        if damage.modality == "RTPLAN":
            raise InputError(f"{damage.message}; remove it, or {_GIVE_ISOCENTER}")
    frames = [
        (plan, plan.frame_of_reference(contents.structures)) for plan in contents.plans if plan.isocenters_mm
    ]
    plans = [plan for plan, frame in frames if frame == series.frame_of_reference]
    if not plans:
        # A plan for another CT in the tree is no fault.
        for plan, frame in frames:
            if all(frame != other.frame_of_reference for other in candidates):
                raise InputError(
                    f"the plan {plan.file} is not of the CT's frame of reference; "
                    f"remove it, or {_GIVE_ISOCENTER}"
                )
        return None
    isocenters_mm = distinct(point for plan in plans for point in plan.isocenters_mm)
    if len(isocenters_mm) > 1:
        places = ", ".join(
            f"({x:g}, {y:g}, {z:g}) in {plan.label!r}" for plan in plans for x, y, z in plan.isocenters_mm
        )
        raise InputError(f"there are {len(isocenters_mm)} plan isocentres; {_GIVE_ISOCENTER}: {places}")
    if not lies_inside(isocenters_mm[0], grid):
        x, y, z = isocenters_mm[0]
        raise InputError(
            f"the isocentre of {plans[0].file}, ({x:g}, {y:g}, {z:g}), lies outside the CT; {_GIVE_ISOCENTER}"
        )
    return isocenters_mm[0]
