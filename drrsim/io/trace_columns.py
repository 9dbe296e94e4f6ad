"""What each column of a trace holds, from its heading or from the user's `columns`."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from drrsim.arguments import Floats
from drrsim.errors import InputError
from drrsim.io.tables import Table
from drrsim.io.units import MILLIMETRES, SECONDS, UNITS, heading_units, is_negated, noted_units, words

# The LPS axis and its sign. The target descends as a surrogate rises with the breath.
AXES = {
    "left": (0, 1),
    "right": (0, -1),
    "posterior": (1, 1),
    "anterior": (1, -1),
    "superior": (2, 1),
    "inferior": (2, -1),
    "inhale": (2, -1),
}
_ROLES = {name: name for name in ("frame", "time", *AXES)} | {
    "t": "time",
    "timestamp": "time",
    "si": "superior",
}
_PADDING_WORDS = {
    *("target", "tumor", "tumour", "elapsed", "stamp", "number"),
    *("position", "pos", "displacement", "offset"),
}
# They name an axis across the body, but not which way it points.
_UNSIGNED_AXIS_WORDS = {"x", "y", "lr", "rl", "ml", "ap", "pa", "lat", "lateral", "vrt", "vertical", *AXES}
_NOT_A_BREATH = re.compile("phase|frame|count|index|sample|flag|valid|angle|gate|beam|time", re.I)
_LEAST_SHARE_EACH_WAY = 0.2
_LONGEST_STEP_S = 0.99
_EXAMPLE = '"time,left,superior,anterior"'


class Column(NamedTuple):
    place: int
    role: str
    unit: float | None  # in seconds or millimetres, where it is stated


class UnnamedColumnsError(InputError):
    """The headings do not say what the columns hold. The message advises `columns`."""


def find_columns(table: Table, names: list[str] | None) -> list[Column]:
    """The columns to read: one position or three, and at most one time and one frame number."""
    header = _header(table)
    if names is not None:
        columns = _named(table, names)
    elif header:
        columns = _from_header(table, header)
    elif is_for_robot_phantom(table):
        columns = _named(table, ["time_s", "left", "superior", "anterior"])
    else:
        raise _unnamed(table, f"has {len(table.numeric)} columns of numbers, and no heading for each", [])
    return [column._replace(unit=column.unit or _stated_unit(table, header, column)) for column in columns]


def is_for_robot_phantom(table: Table) -> bool:
    """Calypso traces as published for a six-axis phantom: only seven columns, at 5 Hz from time 0."""
    if table.numeric != list(range(7)) or any(table.preamble):
        return False
    first_s = table.read([0])[0][:3, 0]
    return np.allclose(first_s, 0.2 * np.arange(len(first_s)))


def check_steps_are_seconds(path: Path, times: Floats) -> None:
    """Times with no unit are seconds. Steps too long for that are of some other unit, or count frames."""
    if len(times) > 1 and (step := float(np.median(np.diff(times)))) >= _LONGEST_STEP_S:
        raise unknown_time_unit(path, f"its times rise in steps of {step:g}")


def unknown_time_unit(path: Path, evidence: str) -> InputError:
    return InputError(
        f"{path} gives no unit of time, and {evidence}; name that column time_s, time_ms, time_us or "
        "time_min, or frame if it counts frames"
    )


def _is_from_marker_camera(table: Table, header: list[str]) -> bool:
    """The chest markers of Krilavicius et al., whose camera counts 60 frames in 1,000 ms."""
    if header != ["Frame", "Timestamp", "x", "y", "z"]:
        return False
    frame_steps, time_steps = np.diff(table.read([0, 1])[0], axis=0).T
    return bool(np.isclose(np.nanmedian(time_steps / frame_steps), 1000 / 60, rtol=0.02))


def _units(role: str) -> dict[str, float]:
    return SECONDS if role == "time" else MILLIMETRES


def _column(place: int, name: str) -> Column | None:
    if is_negated(name):
        return None
    spelt = words(name)
    # Only as the last word is "in" the inch.
    spelt = [word for word in spelt[:-1] if word != "in"] + spelt[-1:]
    spelt = [word for word in dict.fromkeys(spelt) if word not in _PADDING_WORDS]
    if len(spelt) == 1 and spelt[0] in SECONDS and len(spelt[0]) > 3:
        spelt.insert(0, "time")
    if not spelt or (role := _ROLES.get(spelt[0])) is None or len(spelt) > 2:
        return None
    unit = _units(role).get(spelt[-1])
    return Column(place, role, unit) if unit or len(spelt) == 1 else None


def _is_complete(columns: list[Column]) -> bool:
    roles = [column.role for column in columns]
    axes = sorted(AXES[role][0] for role in roles if role in AXES)
    return len(set(roles)) == len(roles) and (axes == [2] or (axes == [0, 1, 2] and "inhale" not in roles))


def _header(table: Table) -> list[str]:
    """The last row of words as wide as the numbers, joined with a row of units below it."""
    rows = [row for row in table.preamble if table.could_be_header(row)]
    if len(rows) > 1 and _is_row_of_units(rows[-1]):
        units = [cell.strip("()[]- ") for cell in rows[-1]] + [""] * len(rows[-2])
        return [f"{name} ({unit})" if unit else name for name, unit in zip(rows[-2], units, strict=False)]
    return rows[-1] if rows else []


def _is_row_of_units(row: list[str]) -> bool:
    cells = [words(cell) for cell in row]
    has_names = any(len(cell) > 1 or _ROLES.keys() & cell for cell in cells)
    return not has_names and any(UNITS.keys() & cell for cell in cells)


def _named(table: Table, names: list[str]) -> list[Column]:
    columns = []
    for place, name in enumerate(names):
        if (column := _column(place, name)) and heading_units(name) <= UNITS.keys():
            columns.append(column)
        elif name.strip() != "-":
            raise InputError(
                f"unknown name {name!r} in columns; choose from time, frame, {', '.join(AXES)}, "
                "and - to skip one. A name may end in its unit, as time_ms and superior_cm do"
            )
    if not _is_complete(columns):
        raise InputError(
            "columns must name one of superior, inferior and inhale, or all three axes, "
            f"and nothing twice, as {_EXAMPLE} does"
        )
    if columns[-1].place >= table.widest:
        raise InputError(f"columns has {len(names)} names, but {table.path} has {table.width} columns")
    return columns


def _from_header(table: Table, header: list[str]) -> list[Column]:
    known = [column for place, name in enumerate(header) if (column := _column(place, name))]
    padded = {column for column in known if _PADDING_WORDS & set(words(header[column.place]))}
    bare_roles = {column.role for column in known if column not in padded}
    columns = [column for column in known if column not in padded or column.role not in bare_roles]
    used = {column.place for column in known}
    others = [word for place in table.numeric if place not in used for word in words(header[place])]
    has_one_axis = sum(column.role in AXES for column in columns) == 1
    if (has_one_axis and _UNSIGNED_AXIS_WORDS & set(others)) or not _is_complete(columns):
        headings = ", ".join(header)[:120]
        raise _unnamed(table, f"has no heading that gives the motion's direction: {headings!r}", known)
    # `_stated_unit` looks at the whole heading, which may scale its unit.
    return [column._replace(unit=None) for column in columns]


def _stated_unit(table: Table, header: list[str], column: Column) -> float | None:
    """From the column's heading. A unit that cannot be used, or stands elsewhere in the file, is refused."""
    if column.role == "frame":
        return None
    units, heading = _units(column.role), header[column.place] if column.place < len(header) else ""
    examples = (
        ("time_s", "time_ms") if column.role == "time" else (f"{column.role}_{u}" for u in ("cm", "mm"))
    )
    advice = f"give its unit, as in {' or '.join(examples)}"
    if stated := heading_units(heading):
        if len(stated) == 1 and (unit := units.get(min(stated))):
            return unit
        # A belt or spirometer has a unit of its own, and is sized afterwards.
        if column.role == "inhale" and not UNITS.keys() & words(" ".join(stated)):
            return None
        raise InputError(f"the unit of {heading[:60]!r} in {table.path} cannot be used; {advice}")
    if column.role == "time" and _is_from_marker_camera(table, header):
        return SECONDS["ms"]
    noted = noted_units(table.notes)
    doubtful = {unit for unit in noted if units.get(unit, 1) != 1}
    if column.role != "inhale" and not noted & units.keys():
        # A unit of another kind, or in another column's heading, is not this column's.
        foreign = (UNITS.keys() - units.keys()) | {*words(" ".join(header))}
        doubtful |= {unit for unit in noted if words(unit)[-1] not in foreign}
    if doubtful:
        raise InputError(
            f"{table.path} mentions {min(doubtful)[:30]!r}, but not over column {column.place + 1}; {advice}"
        )
    return None


def _unnamed(table: Table, cause: str, known: list[Column]) -> InputError:
    if known and set(table.numeric) <= {column.place for column in known if column.role not in AXES}:
        return InputError(f"{table.path} has no column of positions that are numbers")
    if names := _only_reading(table, known):
        advice = (
            f'columns="{names.format("superior")}" for a target that rises as it moves towards the head, '
            f'"{names.format("inhale")}" for a marker or belt that rises at inhale'
        )
    else:
        advice = (
            "columns= (--columns) takes time_s or time_ms; frame; superior, inferior, left, right, anterior "
            "or posterior for a value that rises that way; inhale for one that rises at inhale; and - to skip"
        )
    return UnnamedColumnsError(f"{table.path} {cause}. Name the columns in order: {advice}")


def _only_reading(table: Table, known: list[Column]) -> str | None:
    """`columns` with {} for the breath, if headings give the time and only one column can be the breath."""
    header, names = _header(table), {column.place: column.role for column in known if column.role not in AXES}
    free = [at for at in table.numeric if at not in names and known and not _NOT_A_BREATH.search(header[at])]
    if [*names.values()].count("time") != 1 or len(free) != 1:
        return None
    # A counter only rises. A phase or a gate crosses its whole range in one step.
    values = table.read(free)[0][:, 0]
    values = values[np.isfinite(values)]
    steps = np.diff(values)
    rises, falls = (steps > 0).sum(), (steps < 0).sum()
    if (
        min(rises, falls) <= _LEAST_SHARE_EACH_WAY * (rises + falls)
        or np.abs(steps).max() > np.ptp(values) / 2
    ):
        return None
    names[free[0]] = "{}"
    return ",".join(names.get(place, "-") for place in range(max(names) + 1))
