"""Measured breathing, from a text file."""

import re
from pathlib import Path

import numpy as np

from drrsim.arguments import Floats, positive
from drrsim.errors import InputError
from drrsim.io.lost_markers import LOST_MARKER, is_lost
from drrsim.io.paths import PathName, existing, reading
from drrsim.io.tables import Table
from drrsim.io.trace_columns import (
    AXES,
    check_steps_are_seconds,
    find_columns,
    is_for_robot_phantom,
    unknown_time_unit,
)
from drrsim.motion import Signal

# A step is a gap beyond 3.5 usual steps, kept within these bounds; but never at 1.5 usual steps or fewer.
_GAP_BOUNDS_S = (0.25, 0.5)
_BREATH_PERIODS_S = (0.5, 60)
_MOST_RETIMED_SHARE = 0.01
_SHORTEST_LOOP_S = 30


def read_trace(
    path: PathName,
    *,
    columns: str | None = None,
    rate_hz: float | None = None,
    max_gap_s: float | None = None,
    one_loop: bool | None = None,
    centered: bool = True,
) -> Signal:
    """The trace in a CSV or text file, with its time starting at 0.

    `columns` names the file's columns in order, where its header does not: "time,left,superior,anterior", or
    "-,time_ms,inhale". `rate_hz` times a file that has no time column. `max_gap_s` bridges missing rows and
    cells up to that long. `one_loop` ends the trace where it starts to repeat itself exactly, which is the
    default for Calypso traces. Times and positions with no stated unit are seconds and mm.
    """
    path = existing(path)
    if not isinstance(columns, str | None):
        raise InputError(f'columns must be one string, such as "time,superior", not {columns!r}')
    names = None if columns is None else re.split("[,;]", columns)
    if max_gap_s is not None:
        max_gap_s = float(positive("max_gap_s", max_gap_s, ()))
    with reading(path):
        table = Table(path, has_one_column=names is not None and len(names) == 1)
        found = {column.role: column for column in find_columns(table, names)}
        if ("time" in found) == (rate_hz is not None):
            raise InputError(
                f"{path} has a time column, so leave out rate_hz, or skip that column with - in columns"
                if "time" in found
                else f"{path} has no time column; name it in columns, or give rate_hz"
            )
        values, lines = table.read([column.place for column in found.values()])
    count = _rows_before_footer(table, values, lines)
    by_role = dict(zip(found, values[:count].T, strict=True))

    axes = sorted(found.keys() & AXES.keys(), key=AXES.__getitem__)
    position_mm = np.column_stack([by_role[role] * AXES[role][1] * (found[role].unit or 1) for role in axes])
    lost = is_lost(position_mm)
    position_mm[lost] = np.nan
    clock = by_role.get("time", by_role.get("frame", np.arange(count, dtype=np.float64)))
    if "time" in found and "frame" in found:
        clock = _retimed(clock, by_role["frame"])

    is_whole = np.isfinite(clock) & np.isfinite(position_mm).all(axis=1)
    if not is_whole.all() and (max_gap_s is None or not is_whole.any()):
        row = np.argmin(is_whole)
        cause = LOST_MARKER if lost[row] else "a time or position is missing or is not a number"
        raise InputError(f"{table.quote(lines[row])} is a gap: {cause}. Mend it, or bridge it with max_gap_s")
    clock, position_mm = clock[is_whole] - clock[is_whole][0], position_mm[is_whole]
    lines = np.compress(is_whole, lines).tolist()
    for row in np.flatnonzero(np.diff(clock) <= 0)[:1]:
        raise InputError(
            f"time does not advance: {table.quote(lines[row + 1])} is no later than line {lines[row]}"
        )

    unit_s = found["time"].unit if rate_hz is None else 1 / float(positive("rate_hz", rate_hz, ()))
    if unit_s is None:
        check_steps_are_seconds(path, clock)
    time_s = clock * (unit_s or 1)
    _refuse_gaps(path, time_s, lines, max_gap_s)
    if one_loop is None:
        one_loop = is_for_robot_phantom(table)
    count = _loop_rows(time_s, position_mm) if one_loop else len(time_s)
    position_mm = position_mm[:count] - (position_mm[0] if centered else 0)
    try:
        signal = Signal(time_s[:count], position_mm if len(axes) == 3 else position_mm[:, 0])
    except InputError as error:
        raise InputError(f"cannot use {path}: {error}") from None
    if unit_s is None:
        _check_pace(path, signal)
    return signal.centered() if centered else signal


def _rows_before_footer(table: Table, values: Floats, lines: list[int]) -> int:
    """Notes, totals and rows of zeros may follow the samples."""
    for row in range(len(lines) - 1, 0, -1):
        is_note = np.isnan(values[row]).any() and table.starts_with_word(lines[row])
        is_padding = values.shape[1] > 1 and not values[row].any()
        if not (is_note or is_padding):
            return row + 1
    return 1


def _retimed(times: Floats, frames: Floats) -> Floats:
    """Mends the odd time that falls back, where the frame numbers and the times around it agree."""
    is_stray = np.r_[False, times[1:] <= np.maximum.accumulate(times)[:-1]]
    if not 0 < is_stray.mean() <= _MOST_RETIMED_SHARE or not (np.diff(frames) > 0).all():
        return times
    mended = np.interp(frames, frames[~is_stray], times[~is_stray])
    pace = np.diff(mended) / np.diff(frames)
    return mended if np.allclose(pace[is_stray[1:]], np.median(pace), rtol=0.1) else times


def _check_pace(path: Path, signal: Signal) -> None:
    """Breaths are found on a neutral clock: on a wrong one they could pass for noise."""
    neutral_s = np.arange(len(signal)) / 5
    turns_s = np.interp(Signal(neutral_s, signal.superior_mm).turns_s, neutral_s, signal.time_s)
    if len(turns_s) > 4:
        period_s = 2 * np.median(np.diff(turns_s))
        if not _BREATH_PERIODS_S[0] <= period_s <= _BREATH_PERIODS_S[1]:
            raise unknown_time_unit(path, f"as seconds its times would make a breath last {period_s:.2g} s")


def _refuse_gaps(path: Path, time_s: Floats, lines: list[int], max_gap_s: float | None) -> None:
    if len(time_s) < 2:
        return
    steps_s = np.diff(time_s)
    usual_s = float(np.quantile(steps_s, 0.5, method="lower"))
    longest_s = max(max_gap_s or np.clip(3.5 * usual_s, *_GAP_BOUNDS_S), 1.5 * usual_s)
    for row in np.flatnonzero(steps_s.round(6) > round(longest_s, 6))[:1]:
        raise InputError(
            f"{path} has a gap of {steps_s[row]:.3g} s between lines {lines[row]} and {lines[row + 1]}, "
            f"{time_s[row]:g} s from its start, where steps are usually {usual_s:.3g} s. "
            "Cut the file there, or bridge the gap with max_gap_s"
        )


def _loop_rows(time_s: Floats, position_mm: Floats) -> int:
    """The rows before a recording starts over. Breathing that merely has a period stays whole."""
    opening = position_mm[: np.searchsorted(time_s, _SHORTEST_LOOP_S)]
    rows = position_mm.tobytes().find(opening.tobytes(), 1) // position_mm[0].nbytes
    is_loop = rows >= len(opening) and np.array_equal(position_mm[rows:], position_mm[:-rows])
    return rows if is_loop else len(time_s)
