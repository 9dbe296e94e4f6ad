"""Which row of a machine's log belongs to each recorded frame."""

import numpy as np

from drrsim.arguments import Floats
from drrsim.errors import InputError
from drrsim.io.frame_tables import read_frame_table
from drrsim.io.paths import PathName
from drrsim.io.recordings import Recording
from drrsim.recorded.timing import counts_of

Table = dict[str, Floats]


def rows_of(path: PathName, recording: Recording, tube: int) -> Table:
    """A row for each frame. Where there are more, the column `frame` picks those that were kept."""
    table = read_frame_table(path)
    if "tube" in table:
        is_own = table["tube"] == tube
        table = {name: values[is_own] for name, values in table.items()}
    if "frame" in table:
        table = _picked(table, np.argsort(table["frame"]).tolist())
    count, frames = len(next(iter(table.values()))), table.get("frame")
    if frames is not None:
        row_of = {number: row for row, number in enumerate(frames.tolist())}
        if len(row_of) < count:
            raise InputError(f"{path} has a frame twice; a column 'tube' tells the tubes' rows apart")
        numbers = recording.file_numbers
        if numbers is not None and np.isin(numbers, frames).all():
            return _picked(table, [row_of[number] for number in numbers.tolist()])
    if count != len(recording):
        raise InputError(
            f"{path} has {count:,} rows for the {len(recording):,} frames of {recording.file}; give a row "
            "for each, or a column 'frame' with the numbers in the files' names"
        )
    if frames is not None and (counted := counts_of(recording)) is not None:
        # The two may start from different numbers, but must have the same gaps.
        leads = frames - counted
        for frame in np.flatnonzero(leads != leads[0])[:1]:
            raise InputError(
                f"the column 'frame' of {path} and the files' numbers part at {recording.name(frame)}"
            )
    return table


def _picked(table: Table, rows: list[int]) -> Table:
    return {name: values[rows] for name, values in table.items()}
