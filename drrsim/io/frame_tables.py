"""A table of each recorded frame's time and angles."""

import re

import numpy as np

from drrsim.arguments import Floats
from drrsim.errors import InputError
from drrsim.io.paths import PathName, existing, reading
from drrsim.io.tables import Table

_TIME_UNITS = {"time_s": 1, "time_sec": 1, "time_ms": 1e-3}
_ANGLES = ("gantry", "couch", "pitch", "roll")
_OTHERS = ("frame", "tube", "panel_u_mm", "panel_v_mm")


def read_frame_table(path: PathName) -> dict[str, Floats]:
    """Those that it has of `time_s`, `gantry_deg` and the other angles, and the columns in `_OTHERS`."""
    path = existing(path)
    names = {**dict.fromkeys(_TIME_UNITS, "time_s"), **{name: name for name in _OTHERS}}
    for angle in _ANGLES:
        names |= {f"{angle}{word}{unit}": f"{angle}_deg" for word in ("", "_angle") for unit in ("", "_deg")}
    with reading(path):
        table = Table(path)
        headings = table.headings_with({*names, "time"})
        if "time" in headings:
            raise InputError(f"the time in {path} has no unit; head it time_s or time_ms")
        # Beside a gantry's angle, another may be the collimator's. Alone, it may be the gantry's.
        has_gantry = any(names.get(one) == "gantry_deg" for one in headings)
        marks = re.compile("|".join([f"^({'|'.join(_ANGLES)}|time)", *["angle|_deg$"] * (not has_gantry)]))
        if doubtful := [one for one in headings if marks.search(one) and one not in names]:
            raise InputError(
                f"{path} has a column {doubtful[0]!r}; write time_s, time_ms, gantry_deg or couch_deg"
            )
        places = [place for place, heading in enumerate(headings) if heading in names]
        found = [names[headings[place]] for place in places]
        if not found or len({*found}) < len(found):
            raise InputError(f"{path} needs one heading for each of its columns, such as time_s,gantry_deg")
        values, lines = table.read(places)
    for row in np.flatnonzero(np.isnan(values).any(axis=1))[:1]:
        raise InputError(f"{table.quote(lines[row])} lacks a number")
    values *= [_TIME_UNITS.get(headings[place], 1) for place in places]
    return dict(zip(found, values.T, strict=True))
