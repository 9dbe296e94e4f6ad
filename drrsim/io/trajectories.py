"""A target's positions against time, as CSV. A frame with no position has empty cells."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from drrsim.arguments import Floats
from drrsim.errors import InputError
from drrsim.io.paths import PathName, existing, reading
from drrsim.io.tables import Table
from drrsim.io.trace_columns import AXES, find_columns


class Positions(NamedTuple):
    time_s: Floats
    position_mm: Floats
    """`[N, 3]` in LPS, with NaN where there is none."""


def read_positions(path: PathName, *, forecast: bool = False) -> Positions:
    """Unlike `read_trace`, it keeps the clock, the origin and the gaps as they are.

    `forecast` reads the forecasts that `drrsim track` has written, at the times that they are for.
    """
    path = existing(path)
    with reading(path):
        table = Table(path)
        found = {
            column.role: column
            for column in find_columns(table, _forecast_names(table) if forecast else None)
        }
        axes = sorted(found.keys() & AXES.keys(), key=AXES.__getitem__)
        if "time" not in found or len(axes) != 3:
            raise InputError(f"{path} needs the columns time_s, left_mm, posterior_mm and superior_mm")
        values, lines = table.read([found[role].place for role in ("time", *axes)])
    values *= [found["time"].unit or 1, *(AXES[role][1] * (found[role].unit or 1) for role in axes)]
    time_s, position_mm = values[:, 0], values[:, 1:]
    for row in np.flatnonzero(~(np.diff(time_s, prepend=-np.inf) > 0))[:1]:
        raise InputError(f"{table.quote(lines[row])} has no time, or none later than the line before")
    for row in np.flatnonzero(np.isnan(position_mm).any(axis=1) & ~np.isnan(position_mm).all(axis=1))[:1]:
        raise InputError(f"{table.quote(lines[row])} has only a part of a position")
    return Positions(time_s, position_mm)


def _forecast_names(table: Table) -> list[str]:
    rows = ([re.sub(r"\W+", "_", cell.casefold()).strip("_") for cell in row] for row in table.preamble)
    headings = next((row for row in rows if "forecast_time_s" in row), None)
    if headings is None:
        raise InputError(f"{table.path} holds no forecasts; write them with drrsim track --latency-ms")
    wanted = {f"forecast_{name}": name for name in ("time_s", "left_mm", "posterior_mm", "superior_mm")}
    return [
        wanted.get(heading, "-") for heading in headings[: headings.index("forecast_time_s") + len(wanted)]
    ]


def write_track(
    path: Path, positions: Positions, others: dict[str, Floats], reasons: Sequence[str | None]
) -> None:
    numbers = np.column_stack([positions.position_mm, *others.values()])
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(
            ["frame", "time_s", "found", "left_mm", "posterior_mm", "superior_mm", *others, "reason"]
        )
        for frame, (time_s, row, reason) in enumerate(zip(positions.time_s, numbers, reasons, strict=True)):
            cells = (f"{number:.4f}" if np.isfinite(number) else "" for number in row)
            table.writerow([frame, f"{time_s:.9g}", int(reason is None), *cells, reason])
