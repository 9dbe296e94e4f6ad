"""The plan and the beams that the user means."""

from pathlib import Path

from drrsim.errors import InputError
from drrsim.io.dicom.files import scan
from drrsim.io.dicom.plans import StoredBeam, StoredPlan, distinct
from drrsim.io.plans import Plan

HOW_TO_CHOOSE = "choose beams that share one with beams= (--beams)"


def chosen_plan(root: Path, names: list[str] | None, label: str | None) -> Plan:
    contents = scan(root)
    if not contents.plans:
        contents.refuse_damaged("RTPLAN")
        raise InputError(f"{root} holds no RTPLAN, only {', '.join(sorted(contents.modalities))}")
    if label is None:
        contents.refuse_damaged("RTPLAN", known_only=True)
    stored = _find_plan(contents.plans, label)
    if names and any(beam.name.casefold() == ",".join(names).strip().casefold() for beam in stored.beams):
        names = [",".join(names)]
    beams = stored.treating if names is None else [_find_beam(stored, name) for name in names]
    if not beams:
        raise InputError(f"the plan {stored.file} has no external beams" if names is None else "name a beam")
    isocenters_mm = distinct(point for beam in beams for point in beam.isocenters_mm)
    if len(isocenters_mm) > 1:
        raise InputError(f"the beams have {len(isocenters_mm)} isocentres; {HOW_TO_CHOOSE}: {placed(beams)}")
    if len(positions := {beam.position for beam in beams} - {None}) > 1:
        listed = ", ".join(f"{beam} {beam.position}" for beam in beams)
        raise InputError(f"the beams have {len(positions)} patient positions; {HOW_TO_CHOOSE}: {listed}")
    return Plan(
        stored.file,
        isocenters_mm[0] if isocenters_mm else None,
        next(iter(positions), None),
        stored.frame_of_reference(contents.structures),
        stored.label,
        tuple(beam.read() for beam in dict.fromkeys(beams)),
    )


def placed(beams: list[StoredBeam]) -> str:
    """Each with its isocentre. A beam during which the table travels has many."""
    return ", ".join(
        f"{beam} at ({x:g}, {y:g}, {z:g}){' and moving' * (len(beam.isocenters_mm) > 1)}"
        for beam in beams
        for x, y, z in beam.isocenters_mm[:1]
    )


def _find_plan(plans: list[StoredPlan], label: str | None) -> StoredPlan:
    wanted = str(label).strip().casefold()
    matches = [
        plan for plan in plans if label is None or wanted in (plan.label.casefold(), plan.file.casefold())
    ]
    if len(matches) != 1:
        fault = f"there are {len(matches)} plans" if matches else f"there is no plan or file {label!r}"
        listed = ", ".join(f"{plan.label!r} in {plan.file}" for plan in matches or plans)
        raise InputError(f"{fault}; choose one by its label or its file (--plan): {listed}")
    return matches[0]


def _find_beam(plan: StoredPlan, name: str) -> StoredBeam:
    """Clinics often name a beam by another number than its own, so '#2' always means the number."""
    wanted = name.strip().casefold()
    matches = [
        beam for beam in plan.beams if wanted in (beam.name.casefold(), str(beam.number), f"#{beam.number}")
    ]
    if len(matches) != 1:
        fault = (
            f"beam {name!r} may mean several; write '#N' for a number"
            if matches
            else f"there is no beam {name!r}"
        )
        raise InputError(f"{fault}: choose from {', '.join(map(str, matches or plan.beams))}")
    return matches[0]
