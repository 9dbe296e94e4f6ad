"""The series or 4D-CT that the user means, and the structure on each of its phases."""

import re

from drrsim.errors import InputError
from drrsim.io.dicom.phase_sets import PhaseSet
from drrsim.io.dicom.series import HOW_TO_CHOOSE, Series, find_series, listed
from drrsim.io.dicom.structures import Structure
from drrsim.io.phase_names import numbers_in
from drrsim.io.scans import chosen_set


def named_by_phase(
    structures: list[Structure], name: str, candidates: list[Series], sets: list[PhaseSet]
) -> list[Structure]:
    """Tumor_c00, Tumor_c10 … for Tumor, provided that each number is the phase it was drawn on."""
    suffixed = re.compile(rf"{re.escape(name.strip())}[\W_]*(?:c|t|p|ph|phase)?[\W_]*(\d+) *%?", re.I)
    numbers = {series: series.percentages for series in candidates}
    for one in sets:
        numbers |= dict(zip(one.series, map(numbers_in, one.naming.names), strict=True))
    family = []
    for item in structures:
        if (match := suffixed.fullmatch(item.name)) and (drawn_on := item.drawn_on(candidates)):
            if len(drawn_on) > 1 or float(match[1]) not in numbers[drawn_on[0]]:
                return []
            family.append(item)
    return family


def choose_ct(
    candidates: list[Series],
    sets: list[PhaseSet],
    named: list[Structure],
    choice: int | str | None,
    wants_phase: bool,
) -> Series | PhaseSet:
    """Without a choice: the only one, or the one that the target was drawn on."""
    if named:
        _check_frame(named, candidates)
    if choice is not None:
        index = chosen_set(choice, len(sets))
        return find_series(candidates, choice) if index is None else sets[index]
    options = f"{HOW_TO_CHOOSE}: {listed(candidates)}"
    if sets:
        options += f"; or a whole 4D-CT: {', '.join(map(str, sets))}"
    drawn_on = [series for item in named for series in item.drawn_on(candidates)]
    implied = list(dict.fromkeys(one for series in drawn_on or candidates for one in _wholes(series, sets)))
    if wants_phase and sets:
        implied = [one for one in implied if isinstance(one, PhaseSet)] or list(sets)
    if len(implied) == 1 and isinstance(implied[0], PhaseSet):
        return implied[0]
    if named and not drawn_on:
        raise InputError(
            f"{named[0].name!r} was drawn on a series that is not here; to use it on another, {options}"
        )
    if len(implied) > 1 or isinstance(series := implied[0], PhaseSet):
        raise InputError(f"there are {len(candidates)} CT series; {options}")
    has_phases = sum(other.frame_of_reference == series.frame_of_reference for other in candidates) > 1
    if series.is_composite and has_phases:
        raise InputError(
            f"{named[0].name!r} was drawn on {series.description!r}, an average or MIP, not a phase; "
            f"{options}"
        )
    return series


def _wholes(series: Series, sets: list[PhaseSet]) -> list[Series | PhaseSet]:
    """The 4D-CTs that it is a phase, an average or a MIP of, or else itself."""
    in_frame = [one for one in sets if one.series[0].frame_of_reference == series.frame_of_reference]
    return [one for one in in_frame if series.is_composite or series in one.series] or [series]


def pick_structure(named: list[Structure], series: Series, candidates: list[Series]) -> Structure:
    _check_frame(named, [series])
    in_frame = [item for item in named if item.shares_frame_with(series)]
    matches = [item for item in in_frame if series in item.drawn_on(candidates)] or in_frame
    if len(matches) > 1:
        names = ", ".join(repr(item.full_name) for item in matches)
        raise InputError(f"{len(matches)} structures are called {matches[0].name!r}; give one of {names}")
    if not matches[0].contours:
        raise InputError(f"the structure {matches[0].name!r} is empty: it has no closed contours")
    return matches[0]


def structures_on_phases(
    named: list[Structure], phases: PhaseSet, candidates: list[Series]
) -> dict[Series, list[Structure]]:
    """Those that refer to one phase alone. A planning system leaves empty copies on the other phases."""
    _check_frame(named, phases.series)
    placed: dict[Series, list[Structure]] = {}
    for item in [item for item in named if item.items] or named:
        drawn_on = item.drawn_on(candidates)
        if len(drawn_on) == 1 and drawn_on[0] in phases.series:
            placed.setdefault(drawn_on[0], []).append(item)
    return placed


def why_unplaced(structure: Structure, candidates: list[Series]) -> str:
    match structure.drawn_on(candidates):
        case []:
            cause = "was drawn on a series that is not here"
        case [series]:
            kind = "an average or MIP, not a phase" if series.is_composite else "not on a phase of this 4D-CT"
            cause = f"was drawn on {series.description!r}, {kind}"
        case _:
            cause = "does not say which phase it was drawn on"
    return f"{structure.name!r} {cause}"


def _check_frame(named: list[Structure], candidates: list[Series]) -> None:
    if not any(structure.shares_frame_with(series) for structure in named for series in candidates):
        raise InputError(f"{named[0].name!r} in {named[0].path} is of another frame of reference than the CT")
