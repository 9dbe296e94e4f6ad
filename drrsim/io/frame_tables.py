"""A table of each recorded frame's time and angles."""

import re

import numpy as np

from drrsim.arguments import Floats
from drrsim.errors import InputError
from drrsim.io.paths import PathName, existing, reading
from drrsim.io.tables import Table, spelt_as_names
from drrsim.io.units import DEGREES, MILLIMETRES, SECONDS, UNITS, heading_units, is_negated, noted_units

# For each heading, the name that it is read under and the factor to that name's unit.
_HEADINGS = (
    {f"time_{unit}": ("time_s", size_s) for unit, size_s in SECONDS.items()}
    | {
        f"{angle}{word}{unit}": (f"{angle}_deg", 1.0)
        for angle in ("gantry", "couch", "pitch", "roll")
        for word in ("", "_angle")
        for unit in ("", *(f"_{name}" for name in DEGREES))
    }
    | {name: (name, 1.0) for name in ("frame", "tube", "panel_u_mm", "panel_v_mm")}
)
# What has no bearing on when a frame was taken, or from where.
_SKIPPED = re.compile(
    r"(notes?|comments?|remarks?|collimator)(_.*)?|file(_?name)?|date|(tube_)?(kvp?|mas?|voltage|current)(_kv|_ma)?|mu"
)
# What drrsim's own views.csv derives from the angles.
_DERIVED = re.compile(r"view|beam|(signal|target|window|truncated|source|detector|column_step|row_step)_.*")
_SHIFTS = ("shift_x_mm", "shift_y_mm", "shift_z_mm")
_ADVICE = (
    "head it time_s, time_ms, gantry_deg, couch_deg, pitch_deg, roll_deg, panel_u_mm, panel_v_mm, frame or "
    "tube, or start its heading with note_ to have it skipped"
)


def read_frame_table(path: PathName) -> dict[str, Floats]:
    """Those that it has of `time_s`, `gantry_deg` and the other angles, the panel's sag, `frame` and `tube`.

    Each is `[rows]`. Unknown columns of numbers are refused, since one may be an angle by another name.
    """
    path = existing(path)
    with reading(path):
        table = Table(path)
        headings = table.headings_with({*_HEADINGS, "time"})
        if "time" in headings:
            raise InputError(f"the time in {path} has no unit; head it time_s or time_ms")
        places = [place for place, heading in enumerate(headings) if heading in _HEADINGS]
        found = dict(_HEADINGS[headings[place]] for place in places)
        if not found or len(found) < len(places):
            raise InputError(f"{path} needs one heading for each of its columns, such as time_s,gantry_deg")
        _refuse_unread(table, headings)
        _refuse_contradictions(table, headings, places)
        values, lines = table.read(places)
    for row in np.flatnonzero(np.isnan(values).any(axis=1))[:1]:
        raise InputError(f"{table.quote(lines[row])} lacks a number")
    return dict(zip(found, (values * [*found.values()]).T, strict=True))


def _refuse_unread(table: Table, headings: list[str]) -> None:
    is_own = {"view", "row_step_z_mm"} <= {*headings}
    for place, heading in enumerate(headings):
        if not heading or heading in _HEADINGS or _SKIPPED.fullmatch(heading):
            continue
        if is_own and (
            _DERIVED.fullmatch(heading) or (heading in _SHIFTS and not table.read([place])[0].any())
        ):
            continue
        if table.has_digits(place):
            raise InputError(f"{table.path} has an unknown column {heading[:60]!r}; {_ADVICE}")
    for place in table.numeric:
        is_headed = place < len(headings) and headings[place]
        # pandas numbers its rows in a first column that has no heading.
        if not is_headed and (place or (np.diff(table.read([0])[0][:, 0]) != 1).any()):
            raise InputError(
                f"column {place + 1} of {table.path} has numbers and no heading. Has a comma in a number "
                f"split it in two? If not, {_ADVICE}"
            )
    bare = [
        name for name in headings if _HEADINGS.get(name, ("",))[0].endswith("_deg") and "_deg" not in name
    ]
    if bare and (others := noted_units(table.notes) - UNITS.keys()):
        raise InputError(
            f"{table.path} mentions {min(others)[:30]!r}, and its column {bare[0]!r} has no unit; give "
            f"angles in degrees, under headings such as {_HEADINGS[bare[0]][0]}"
        )


def _refuse_contradictions(table: Table, headings: list[str], places: list[int]) -> None:
    """A sign before a heading, or what stands between it and the numbers: another unit, or a damaged row."""
    top = [*map(spelt_as_names, table.preamble)].index(headings)
    for place in places:
        heading, (name, size) = table.preamble[top][place], _HEADINGS[headings[place]]
        if is_negated(heading):
            raise InputError(f"{table.path} has a column {heading[:60]!r}; put the sign on its numbers")
        units = {"s": SECONDS, "mm": MILLIMETRES, "deg": DEGREES | {"°": 1.0}}.get(name.rpartition("_")[2])
        for line, row in enumerate(table.preamble[top + 1 :], top + 2):
            cell = row[place].strip("()[]- ") if place < len(row) else ""
            # Several words describe the column, and one is its unit.
            stated = heading_units(row[place]) if " " in cell else {cell.casefold()} - {""}
            if units and not table.is_comment(line) and any(units.get(unit) != size for unit in stated):
                raise InputError(
                    f"{table.quote(line)} has {cell[:30]!r} under {heading[:60]!r}, which is neither a "
                    "number nor that heading's unit"
                )
