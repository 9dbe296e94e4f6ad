"""The CT, structure, isocentre and position that belong together in a DICOM folder tree."""

from functools import cache, partial
from pathlib import Path

from drrsim.anatomy import Volume
from drrsim.anatomy.contours import fill_contours
from drrsim.arguments import Floats
from drrsim.errors import InputError
from drrsim.geometry import PATIENT_POSITIONS
from drrsim.io.bounds import lies_inside
from drrsim.io.dicom.choice import (
    choose_ct,
    named_by_phase,
    pick_structure,
    structures_on_phases,
    why_unplaced,
)
from drrsim.io.dicom.files import Contents, scan
from drrsim.io.dicom.phase_sets import PhaseSet, find_phase_sets
from drrsim.io.dicom.pixels import read_hounsfield
from drrsim.io.dicom.plans import distinct
from drrsim.io.dicom.series import Series, group_series
from drrsim.io.dicom.stack import Stack, place_slices
from drrsim.io.dicom.structures import Structure, find_structures, unknown_structure
from drrsim.io.hounsfield import check_hounsfield
from drrsim.io.scans import Phase, Scan

_GIVE_ISOCENTER = "give isocenter=(x, y, z) (--isocenter)"


def open_dicom(
    root: Path, target: str | None, choice: int | str | None, phase: object | None, needs_target: bool
) -> Scan:
    """Without `needs_target`, a structure that is not there leaves the phases with no masks."""
    contents = scan(root)
    candidates = group_series(contents.slices)
    if not candidates:
        contents.refuse_damaged("CT")
        raise InputError(
            f"{root} holds no CT series, only {', '.join(sorted(contents.modalities)) or 'damaged files'}"
        )
    sets = find_phase_sets(candidates)
    named = []
    if target is not None:
        contents.refuse_damaged_structures()
        named = find_structures(contents.structures, target)
        named = named or named_by_phase(contents.structures, target, candidates, sets)
        if not named and needs_target:
            raise unknown_structure(contents.structures, target)
    chosen = choose_ct(candidates, sets, named, choice, phase is not None)
    if isinstance(chosen, PhaseSet):
        members, opened = chosen.series, scan_of_phases(contents, chosen)
        placed = structures_on_phases(named, chosen, candidates) if named else {}
        opened.stands_alone = bool(placed)
        if named and not placed:
            if phase is None:
                raise InputError(
                    f"{why_unplaced(named[0], candidates)}; to place it on a phase, {opened.how_to_choose}"
                )
            placed = {members[opened.phases.index(opened.find(phase))]: named}
    else:
        members, opened = [chosen], Scan([_phase(contents, "0", chosen)])
        placed = {chosen: named} if named else {}

    def mask(one: Phase, series: Series) -> Volume:
        return _fill(pick_structure(placed[series], series, candidates), one.grid(), series)

    for one, series in zip(opened.phases, members, strict=True):
        one.mask = partial(mask, one, series) if series in placed else None
    opened.position = partial(_position, members[0])
    opened.isocenter = partial(_plan_isocenter, contents, members[0], candidates)
    return opened


def scan_of_phases(contents: Contents, phases: PhaseSet) -> Scan:
    gap, numbers = phases.naming.gap, ", ".join(str(series.number) for series in phases.series)
    members = map(partial(_phase, contents), phases.naming.names, phases.series)
    return Scan(list(members), gap and f"{gap}, among the series {numbers}")


def _phase(contents: Contents, name: str, series: Series) -> Phase:
    @cache
    def stack() -> Stack:
        contents.refuse_damaged("CT", {item.path.parent for item in series.slices})
        return place_slices(series.slices)

    def read() -> Volume:
        placed, scanned = stack(), read_hounsfield(series.slices)
        check_hounsfield(scanned, f"the CT in {series.slices[0].path.parent}")
        return placed.volume(scanned)

    return Phase(name, lambda: stack().grid, read)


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
