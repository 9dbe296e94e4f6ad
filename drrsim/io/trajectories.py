"""A target's positions against time, as CSV. A frame with no position has empty cells."""

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from drrsim.arguments import Floats
from drrsim.errors import InputError
from drrsim.io.lost_markers import LOST_MARKER, is_lost
from drrsim.io.paths import PathName, existing, reading
from drrsim.io.tables import Table
from drrsim.io.trace_columns import AXES, UnnamedColumnsError, check_steps_are_seconds, find_columns

BEAM_COLUMNS = ("beam_l", "beam_p", "beam_s")
_OTHER_COLUMNS = re.compile(r"tube\d+_(column|row)|pixel_mm|beam_[lps]")


class Positions(NamedTuple):
    time_s: Floats
    position_mm: Floats
    """`[N, 3]` in LPS, with NaN where there is none."""
    others: Mapping[str, Floats] = MappingProxyType({})
    """Further columns, by their headings."""


def read_positions(path: PathName, *, forecast: bool = False) -> Positions:
    """Unlike `read_trace`, it keeps the clock, the origin and the gaps as they are.

    `forecast` reads the forecasts that `drrsim track` has written, at the times that they are for.
    """
    path = existing(path)
    with reading(path):
        table = Table(path)
        unnamed = InputError(f"{path} needs the columns time_s, left_mm, posterior_mm and superior_mm")
        try:
            columns = find_columns(table, _forecast_names(table) if forecast else None)
        except UnnamedColumnsError:
            raise unnamed from None
        found = {column.role: column for column in columns}
        axes = sorted(found.keys() & AXES.keys(), key=AXES.__getitem__)
        if "time" not in found or len(axes) != 3:
            raise unnamed
        headings = table.headings_with(("time_s",)) * (not forecast)
        others = {name: place for place, name in enumerate(headings) if _OTHER_COLUMNS.fullmatch(name)}
        places = [*(found[role].place for role in ("time", *axes)), *others.values()]
        cells, lines = table.read(places, strict=True)
    values = cells[:, :4]
    values *= [found["time"].unit or 1, *(AXES[role][1] * (found[role].unit or 1) for role in axes)]
    time_s, position_mm = values[:, 0], values[:, 1:]
    for row in np.flatnonzero(~(np.diff(time_s, prepend=-np.inf) > 0))[:1]:
        raise InputError(f"{table.quote(lines[row])} has no time, or none later than the line before")
    for row in np.flatnonzero(np.isnan(position_mm).any(axis=1) & ~np.isnan(position_mm).all(axis=1))[:1]:
        raise InputError(f"{table.quote(lines[row])} has only a part of a position")
    for row in np.flatnonzero(is_lost(position_mm))[:1]:
        raise InputError(f"{table.quote(lines[row])} is no position: {LOST_MARKER}. Leave those cells empty")
    if found["time"].unit is None:
        check_steps_are_seconds(path, time_s)
    return Positions(time_s, position_mm, dict(zip(others, cells[:, 4:].T, strict=True)))


def _forecast_names(table: Table) -> list[str]:
    headings = table.headings_with(("forecast_time_s",))
    if not headings:
        raise InputError(f"{table.path} holds no forecasts; write them with drrsim track --latency-ms")
    wanted = {f"forecast_{name}": name for name in ("time_s", "left_mm", "posterior_mm", "superior_mm")}
    return [
        wanted.get(heading, "-") for heading in headings[: headings.index("forecast_time_s") + len(wanted)]
    ]


def pixel_columns(tubes: Sequence[int], pixels: Floats, pixel_mm: float) -> dict[str, Floats]:
    """From `[N, tubes, 2]`, and the size of a pixel at the isocentre."""
    names = [f"tube{tube}_{axis}" for tube in tubes for axis in ("column", "row")]
    return dict(zip(names, pixels.reshape(len(pixels), -1).T, strict=True)) | {
        "pixel_mm": np.full(len(pixels), pixel_mm)
    }


def depth_columns(beams: Floats, depth_sd_mm: Floats) -> dict[str, Floats]:
    return dict(zip(BEAM_COLUMNS, beams.T, strict=True)) | {"estimated_depth_sd_mm": depth_sd_mm}


def write_track(path: Path, positions: Positions, reasons: Sequence[str | None]) -> None:
    others = positions.others
    numbers = np.column_stack([positions.position_mm, *others.values()])
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(
            ["frame", "time_s", "found", "left_mm", "posterior_mm", "superior_mm", *others, "reason"]
        )
        for frame, (time_s, row, reason) in enumerate(zip(positions.time_s, numbers, reasons, strict=True)):
            cells = (f"{number:.4f}" if np.isfinite(number) else "" for number in row)
            table.writerow(
                [frame, np.format_float_positional(time_s, 9, trim="-"), int(reason is None), *cells, reason]
            )
