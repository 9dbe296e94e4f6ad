"""A folder of views, with a table and a contact sheet. No image is held for longer than its batch."""

import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drrsim.arguments import Floats
from drrsim.geometry import Views
from drrsim.io.output import rtk
from drrsim.io.output.batch import LAYERS, Batch
from drrsim.io.output.contact_sheet import ContactSheet
from drrsim.io.output.encoding import write_png, write_rows
from drrsim.io.output.formats import PICTURE_LAYERS, Png, tube_folder
from drrsim.io.output.sequence import ANIMATION_NAME, SHEET_NAME, TRAJECTORY_NAME, SequenceOverview
from drrsim.io.output.tiles import tube_numbers

_LAYER = rf"(?:{'|'.join({*PICTURE_LAYERS, *LAYERS})}|structure\d+)"
_FRAME_FILE = re.compile(r"(\d{4,})\.(?:png|dcm)")
_VIEW_FILE = re.compile(f"{_LAYER}_{_FRAME_FILE.pattern}")
_PARTS = {
    "target_px": ("target_column", "target_row"),
    **{name: (f"{name}_white", f"{name}_black") for name in ("window", "degraded_window")},
}


def earlier_files(folder: Path, views: Views, fps: float | None, is_for_rtk: bool) -> list[Path]:
    """Those that earlier output's table accounts for, or whose names the new output may need."""
    table = folder / "views.csv"
    text = table.read_bytes() if table.is_file() else b""
    # The table of a sequence starts with the columns view, frame, time_s, signal_mm and tube.
    was_sequence = text.startswith(b"view,frame,")
    view_count, frame_counts = 0 if was_sequence else text.count(b"\n") - 1, dict[int, int]()
    for row in re.finditer(rb"\n\d+,(\d{1,9}),[^,]+,[^,]+,(\d{1,9}),", text if was_sequence else b""):
        frame_counts[int(row[2])] = int(row[1]) + 1
    if fps is None:
        view_count = max(view_count, len(views))
    else:
        tubes = tube_numbers(views)
        frame_counts |= {tube: max(frame_counts.get(tube, 0), len(views) // len(tubes)) for tube in tubes}

    names = [SHEET_NAME, table.name, "settings.json", *(ANIMATION_NAME, TRAJECTORY_NAME) * bool(frame_counts)]
    names += (rtk.STACK_NAME, rtk.GEOMETRY_NAME) * (is_for_rtk or _was_for_rtk(folder))
    files = [*(folder / name for name in names), *_numbered(folder, _VIEW_FILE, view_count)]
    for tube, count in frame_counts.items():
        for subfolder in folder.glob(tube_folder("*", tube)):
            if re.fullmatch(tube_folder(_LAYER, tube), subfolder.name):
                files += _numbered(subfolder, _FRAME_FILE, count)
    return [file for file in files if file.is_file()]


def _was_for_rtk(folder: Path) -> bool:
    settings = folder / "settings.json"
    return settings.is_file() and b'"files": "rtk"' in settings.read_bytes()


def write_folder(
    batches: Iterable[Batch],
    files: Png,
    views: Views,
    folder: Path,
    settings_json: str,
    fps: float | None,
    signal_mm: Floats | None,
) -> None:
    (folder / "settings.json").write_text(settings_json)
    overview = (
        ContactSheet(views) if fps is None or signal_mm is None else SequenceOverview(views, fps, signal_mm)
    )
    first = 0
    with (folder / "views.csv").open("w", newline="") as table, ThreadPoolExecutor(1) as helper:
        for batch in batches:
            written = helper.submit(files.add, batch, first)
            write_rows(table, {"view": first + np.arange(len(batch)), **dict(_columns(batch))}, first == 0)
            overview.add(batch, first)
            written.result()
            first += len(batch)
    files.finish()
    if isinstance(overview, ContactSheet):
        write_png(np.asarray(overview.picture), folder / SHEET_NAME)
    else:
        overview.save(folder)


def _numbered(folder: Path, pattern: re.Pattern[str], count: int) -> list[Path]:
    matches = ((file, pattern.fullmatch(file.name)) for file in sorted(folder.glob("*")))
    return [file for file, match in matches if match and int(match[1]) < count]


def _columns(batch: Batch) -> Iterator[tuple[str, NDArray[Any]]]:
    for name, values in batch.facts.items():
        if values.ndim == 1:
            yield name, values
        elif values.ndim == 2:
            parts = _PARTS.get(name) or [name.replace("_mm", f"_{axis}_mm") for axis in "xyz"]
            yield from zip(parts, np.transpose(values), strict=True)
