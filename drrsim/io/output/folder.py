"""A folder of PNG files, with a table and a contact sheet. Its memory does not grow with the views."""

import csv
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drrsim.geometry import Views
from drrsim.io.output.batch import Batch
from drrsim.io.output.contact_sheet import ContactSheet, write_png

_OWN_FILES = re.compile(
    r"(?:image|degraded|label)_(\d{4,})\.png|contact_sheet\.png|views\.csv|settings\.json"
)
_PARTS = {"target_px": ("target_column", "target_row"), "window": ("window_white", "window_black")}


def earlier_files(folder: Path, new_views: int) -> list[Path]:
    """Those that an earlier render's table accounts for, or whose names the new render may need."""
    table = folder / "views.csv"
    views = max(new_views, table.read_bytes().count(b"\n") - 1 if table.is_file() else 0)
    matches = ((file, _OWN_FILES.fullmatch(file.name)) for file in sorted(folder.glob("*")))
    return [file for file, match in matches if match and int(match[1] or 0) < views and file.is_file()]


def write_folder(batches: Iterable[Batch], views: Views, folder: Path, settings_json: str) -> None:
    (folder / "settings.json").write_text(settings_json)
    sheet = ContactSheet(views)
    digits = max(4, len(str(len(views) - 1)))
    first = 0
    with (folder / "views.csv").open("w", newline="") as table, ThreadPoolExecutor() as encoders:
        rows = csv.writer(table)
        for batch in batches:
            files = {
                folder / f"{name}_{first + index:0{digits}}.png": image
                for name in ("image", "degraded", "label")
                for index, image in enumerate(batch.layers.get(name, ()))
            }
            encoded = encoders.map(write_png, files.values(), files)
            columns = dict(_columns(batch))
            if first == 0:
                rows.writerow(["view", *columns])
            for index, values in enumerate(zip(*columns.values(), strict=True), first):
                # Adding zero turns −0 into 0.
                rows.writerow([index, *(f"{value + 0:.9g}" for value in values)])
            sheet.add(batch, first)
            list(encoded)
            first += len(batch)
    sheet.save(folder / "contact_sheet.png")


def _columns(batch: Batch) -> Iterator[tuple[str, NDArray[Any]]]:
    for name, values in batch.facts.items():
        if values.ndim == 1:
            yield name, values
        elif values.ndim == 2:
            parts = _PARTS.get(name) or [name.replace("_mm", f"_{axis}_mm") for axis in "xyz"]
            yield from zip(parts, np.transpose(values), strict=True)
