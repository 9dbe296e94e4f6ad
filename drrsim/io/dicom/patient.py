"""The CT, structure, isocentre and position that belong together in a DICOM folder tree."""

from functools import cache, partial
from pathlib import Path

from drrsim.anatomy import Volume
from drrsim.anatomy.contours import fill_contours
from drrsim.anatomy.hounsfield import check_hounsfield
from drrsim.anatomy.structure_names import NameFromFile
from drrsim.arguments import Floats
from drrsim.errors import InputError
from drrsim.geometry import PATIENT_POSITIONS
from drrsim.io.dicom.beams import placed as placed_beams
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
from drrsim.io.scans import Phase, Scan
from drrsim.io.setups import GIVE_ISOCENTER, StatedSetup, supported


def open_dicom(
    root: Path,
    target: str | None,
    others: list[str],
    choice: int | str | None,
    phase: object | None,
    needs_target: bool,
) -> Scan:
    """Without `needs_target`, a structure that is not there leaves the phases with no masks.

    `others` are the further structures that will be asked for. With no target, they choose the CT.
    """
    contents = scan(root)
    candidates = group_series(contents.slices)
    if not candidates:
        contents.refuse_damaged("CT")
        raise InputError(
            f"{root} holds no CT series, only {', '.join(sorted(contents.modalities)) or 'damaged files'}"
        )
    sets = find_phase_sets(candidates)

    def called(name: str, is_needed: bool = True) -> list[Structure]:
        contents.refuse_damaged_structures()
        found = find_structures(contents.structures, name)
        found = found or named_by_phase(contents.structures, name, candidates, sets)
        if not found and is_needed:
            raise unknown_structure(contents.structures, name)
        return found

    named = [] if target is None else called(target, needs_target)
    choosing = called(others[0]) if others and not named else named
    chosen = choose_ct(candidates, sets, choosing, choice, phase is not None)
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

    def structure(name: str, one: Phase) -> tuple[str, Volume]:
        series = members[opened.phases.index(one)]
        item = pick_structure(called(name), series, candidates)
        drawn_on = item.drawn_on(candidates)
        # As for the target, only the user moves contours between scans, and nobody between phases.
        is_on_a_phase = len(drawn_on) == 1 and drawn_on[0] in members
        is_placed = (phase if len(members) > 1 else choice) is not None and not is_on_a_phase
        if drawn_on != [series] and not is_placed:
            advice = (
                opened.how_to_choose if len(members) > 1 else "to use it on this CT, give series= (--series)"
            )
            cause = why_unplaced(item, candidates)
            if is_on_a_phase:
                own = opened.phases[members.index(drawn_on[0])]
                cause = f"{item.name!r} was drawn on phase {own.name}, and the CT is phase {one.name}"
            raise InputError(f"{cause}; {advice}")
        if name.casefold() == item.name.casefold():
            name = item.name
        elif name.casefold() == item.full_name.casefold():
            name = NameFromFile(name)
        return name, _fill(item, one.grid(), series)

    opened.structure, opened.frame_of_reference = structure, members[0].frame_of_reference
    for one, series in zip(opened.phases, members, strict=True):
        one.mask = partial(mask, one, series) if series in placed else None
    for plan in contents.plans:
        frame = plan.frame_of_reference(contents.structures)
        for beam in plan.beams:
            if len(beam.isocenters_mm) == 1:
                opened.beams[plan.uid, beam.number] = StatedSetup(
                    plan.file, beam.isocenters_mm[0], beam.position, frame
                )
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
    if not series.position:
        known = ", ".join(PATIENT_POSITIONS)
        raise InputError(f"the CT has no PatientPosition; give position= (--position), one of {known}")
    return supported(series.position)


def _plan_isocenter(
    contents: Contents, series: Series, candidates: list[Series], grid: Volume
) -> Floats | None:
    for damage in contents.damage:
        if damage.modality == "RTPLAN":
            raise InputError(f"{damage.message}; remove it, or {GIVE_ISOCENTER}")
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
                    f"remove it, or {GIVE_ISOCENTER}"
                )
        return None
    isocenters_mm = distinct(point for plan in plans for point in plan.isocenters_mm)
    if len(isocenters_mm) > 1:
        places = "; ".join(f"in {plan.label!r}, {placed_beams(plan.treating)}" for plan in plans)
        raise InputError(
            f"there are {len(isocenters_mm)} plan isocentres; {GIVE_ISOCENTER}, or choose beams with "
            f"setup=read_plan(...) (--plan, --beams): {places}"
        )
    return StatedSetup(plans[0].file, isocenters_mm[0], None, "").isocenter_in(grid, None)
