"""What each column of a trace holds, from its heading or from the user's `columns`."""

import re
from typing import NamedTuple

import numpy as np

from drrsim.errors import InputError
from drrsim.io.tables import Table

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
_SECONDS = (
    dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0)
    | dict.fromkeys(["ms", "msec", "millisecond", "milliseconds"], 1e-3)
    | {"us": 1e-6, "μs": 1e-6, "min": 60.0, "minutes": 60.0}
)
_MILLIMETRES = {"mm": 1.0, "cm": 10.0, "m": 1000.0}
_UNITS = _SECONDS | _MILLIMETRES
_POSITION_WORDS = {"position", "pos", "displacement", "offset"}
_PADDING_WORDS = {"target", "tumor", "tumour", "elapsed", "stamp", "number", "in", *_POSITION_WORDS}
# They name an axis across the body, but not which way it points.
_UNSIGNED_AXIS_WORDS = {"x", "y", "lr", "rl", "ml", "ap", "pa", "lat", "lateral", "vrt", "vertical", *AXES}
_EXAMPLE = '"time,left,superior,anterior"'


class Column(NamedTuple):
    place: int
    role: str
    unit: float | None  # in seconds or millimetres, where it is stated


def find_columns(table: Table, names: list[str] | None) -> list[Column]:
    """The columns to read: one position or three, and at most one time and one frame number."""
    header = _header(table)
    if names is not None:
        columns = _named(table, names)
    elif header:
        columns = _from_header(table, header)
    else:
        columns = _by_convention(table)
    return [column._replace(unit=column.unit or _stated_unit(table, header, column)) for column in columns]


def is_for_robot_phantom(table: Table) -> bool:
    """Calypso traces as published for a six-axis phantom: no header, seven columns, and 5 Hz from time 0."""
    if table.numeric != list(range(7)) or _header(table):
        return False
    first_s = table.read([0])[0][:3, 0]
    return np.allclose(first_s, 0.2 * np.arange(len(first_s)))


def _words(heading: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", heading).casefold())


def _units(role: str) -> dict[str, float]:
    return _SECONDS if role == "time" else _MILLIMETRES


def _column(place: int, name: str) -> Column | None:
    words = [word for word in dict.fromkeys(_words(name)) if word not in _PADDING_WORDS]
    if len(words) == 1 and words[0] in _SECONDS and len(words[0]) > 3:
        words.insert(0, "time")
    if not words or (role := _ROLES.get(words[0])) is None or len(words) > 2:
        return None
    unit = _units(role).get(words[-1])
    return Column(place, role, unit) if unit or len(words) == 1 else None


def _is_complete(columns: list[Column]) -> bool:
    roles = [column.role for column in columns]
    axes = sorted(AXES[role][0] for role in roles if role in AXES)
    return len(set(roles)) == len(roles) and (axes == [2] or (axes == [0, 1, 2] and "inhale" not in roles))


def _header(table: Table) -> list[str]:
    """The last row of words as wide as the numbers, joined with a row of units below it."""
    rows = [row for row in table.preamble if table.could_be_header(row)]
    if len(rows) > 1 and all(word in _UNITS for word in _words(" ".join(rows[-1]))):
        return [" ".join(pair) for pair in zip(rows[-2], rows[-1] + [""] * len(rows[-2]), strict=False)]
    return rows[-1] if rows else []


def _named(table: Table, names: list[str]) -> list[Column]:
    columns = []
    for place, name in enumerate(names):
        if column := _column(place, name):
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
    padded = {column for column in known if _PADDING_WORDS & set(_words(header[column.place]))}
    bare_roles = {column.role for column in known if column not in padded}
    columns = [column for column in known if column not in padded or column.role not in bare_roles]
    used = {column.place for column in known}
    others = {place: set(_words(header[place])) for place in table.numeric if place not in used}
    positions = [column for column in columns if column.role in AXES]
    if not positions and len(others) == 1:
        [(place, words)] = others.items()
        if words & _POSITION_WORDS and words <= {*_PADDING_WORDS, *_MILLIMETRES}:
            columns.append(Column(place, "superior", None))
    drops_axes = len(positions) == 1 and any(words & _UNSIGNED_AXIS_WORDS for words in others.values())
    if drops_axes or not _is_complete(columns):
        headings = ", ".join(header)[:120]
        raise _ambiguous(table, f"has no heading that gives the motion's direction: {headings!r}", known)
    return columns


def _by_convention(table: Table) -> list[Column]:
    if not {*_ROLES, *_UNITS} & _preamble_words(table):
        if len(table.numeric) == 2:
            return [Column(table.numeric[0], "time", None), Column(table.numeric[1], "superior", None)]
        if is_for_robot_phantom(table):
            return _named(table, ["time_s", "left", "superior", "anterior"])
    raise _ambiguous(table, f"has {len(table.numeric)} columns of numbers, and no heading for each", [])


def _preamble_words(table: Table) -> set[str]:
    """Single letters are left out: in a title they are seldom names or units."""
    return {word for row in table.preamble for word in _words(" ".join(row)) if len(word) > 1}


def _stated_unit(table: Table, header: list[str], column: Column) -> float | None:
    words = _words(header[column.place]) if column.place < len(header) else []
    if words and words[-1] in _units(column.role):
        return _units(column.role)[words[-1]]
    if column.role in AXES and "cm" in _preamble_words(table):
        raise InputError(
            f"{table.path} mentions cm, but not over column {column.place + 1}; give its unit in columns, "
            f"as {column.role}_cm or {column.role}_mm"
        )
    return None


def _ambiguous(table: Table, cause: str, known: list[Column]) -> InputError:
    """Suggests `columns` for this file, with the column that moves most as the breath."""
    if known and set(table.numeric) <= {column.place for column in known if column.role not in AXES}:
        return InputError(f"{table.path} has no column of positions that are numbers")
    names = {column.place: column.role for column in known if column.role not in AXES}
    if "time" not in names.values() and len(free := [at for at in table.numeric if at not in names]) > 1:
        names[free[0]] = "time"
    free = [place for place in table.numeric if place not in names][:3] or [table.width]
    values = table.read(free)[0]
    place = free[int(np.argmax(np.nan_to_num(np.nanmedian(np.abs(np.diff(values, axis=0)), axis=0))))]
    before = "".join(names.get(at, "-") + "," for at in range(place))
    after = "".join("," + names.get(at, "-") for at in range(place + 1, max([place, *names]) + 1))
    return InputError(
        f'{table.path} {cause}. Name the columns in order: columns="{before}superior{after}" for a target, '
        f'"{before}inhale{after}" for a marker or belt that rises at inhale'
        + (f", or three directions, such as {_EXAMPLE}" if len(free) == 3 else "")
    )
