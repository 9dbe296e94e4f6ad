"""The units that a table states, in a column's heading or in its notes."""

import re
from collections.abc import Iterable

SECONDS = (
    dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0)
    | dict.fromkeys(["ms", "msec", "millisecond", "milliseconds"], 1e-3)
    | dict.fromkeys(["us", "μs", "usec", "microsecond", "microseconds"], 1e-6)
    | dict.fromkeys(["ns", "nanosecond", "nanoseconds"], 1e-9)
    | dict.fromkeys(["min", "minute", "minutes"], 60.0)
)
MILLIMETRES = (
    {"mm": 1.0, "cm": 10.0, "m": 1000.0, "um": 1e-3, "μm": 1e-3}
    | dict.fromkeys(["in", "inch", "inches"], 25.4)
    | {
        prefix + spelling: size_mm
        for prefix, size_mm in {"micro": 1e-3, "milli": 1.0, "centi": 10.0, "": 1000.0}.items()
        for spelling in ("metre", "metres", "meter", "meters")
    }
)
DEGREES = dict.fromkeys(["deg", "degree", "degrees"], 1.0)
UNITS = SECONDS | MILLIMETRES | DEGREES
# These are never read, but show that the numbers are not in a unit that is.
_FOREIGN = {
    "px",
    "pixel",
    "pixels",
    "voxel",
    "voxels",
    "rad",
    "mrad",
    "radian",
    "radians",
    "ticks",
    "dm",
    "nm",
}
# These are also ordinary words and initials, so they count only where a unit would stand.
_SHORT = {"s", "m", "in", "min", "us", "dm", "nm"}
_BRACKETS = re.compile(r"[(\[]\s*(?:in\s+)?([^)\]]+?)\s*[)\]]", re.I)
# A word with any number before it, as in 0.1 mm.
_TERM = re.compile(r"(?:(?<![^\W_])\d[\d.,/]* ?)?[^\W\d_]+")
# A factor or a share at a heading's end. The x of "marker x1" is an axis.
_SCALE = re.compile(r"(?:[*×] ?-?\d|/ ?10|[ _]x ?(?:10|0[.,]))[\d.,]*$|%$", re.I)
# Between the words of timeSec, posCM and zcm.
_JOINT = re.compile(r"(?<=[a-z])(?=[A-Z][a-z]|(?:[CMU]M|MS)\b)|(?<=\b[xyzXYZ])(?=[cm]m\b)")
_AFTER_LABEL = re.compile(r"(?<![a-z])units?\b[^:=,;\t|]*[:=,;\t|](.*)")


def words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", _folded(text))


def heading_units(heading: str) -> set[str]:
    """All that stands where a unit would, known or not: {"cm"} for "z (cm)", {"0.1mm"} for "z_0.1mm"."""
    terms = _TERM.findall(_folded(_BRACKETS.sub(" ", heading)))
    last = terms[-1:] if len(terms) > 1 else []
    return {
        *(text.casefold() for text in _BRACKETS.findall(heading)),
        *(text.strip(" _") for text in _SCALE.findall(heading)),
        *(term for term in terms if _is_unit(term) and (term in last or term not in _SHORT)),
    }


def is_negated(heading: str) -> bool:
    """As "-superior" is, which `words` would take for "superior"."""
    return bool(re.match(r"\s*[-\N{MINUS SIGN}]\s*[^\W\d_]", heading))


def noted_units(lines: Iterable[str]) -> set[str]:
    """The units in titles and comments, as in "Positions in cm", and whatever follows "Units:"."""
    found: set[str] = set()
    for line in map(_folded, lines):
        if labelled := _AFTER_LABEL.search(line):
            found.update(_TERM.findall(re.sub(r"\bin (?=\w)", "", labelled[1])))
        # A quantity, as in "40 ms a sample", is not a column's unit.
        found.update(term for term in _TERM.findall(line) if term in (UNITS.keys() | _FOREIGN) - _SHORT)
        found.update(_SHORT.intersection(re.findall(r"(?:\bin |[(\[_])([a-z]+)\b(?! [a-z])", line)))
    return found


def _is_unit(term: str) -> bool:
    return words(term)[-1] in UNITS.keys() | _FOREIGN


def _folded(text: str) -> str:
    return _JOINT.sub(" ", text).casefold()
