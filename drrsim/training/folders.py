"""The files of a run, apart from whatever else a user keeps in its folder."""

import shutil
from pathlib import Path

from drrsim.errors import InputError
from drrsim.tracking.run import ADAPTER, BEFORE, CHECKPOINT, CURVES, CURVES_PICTURE, DESCRIPTION, WEIGHTS, Run

RUN_FILES = (WEIGHTS, ADAPTER, CHECKPOINT, f".{CHECKPOINT}", CURVES, CURVES_PICTURE, DESCRIPTION)


def refuse_taken(folder: Path) -> None:
    for name in RUN_FILES:
        if (folder / name).exists():
            raise InputError(f"{folder / name} exists; pass --overwrite to replace it")


def copy_run(source: Path, folder: Path) -> None:
    """What tracking needs of it."""
    folder.mkdir(parents=True, exist_ok=True)
    if Run.read(source).has_before:
        copy_run(source / BEFORE, folder / BEFORE)
    for name in (WEIGHTS, DESCRIPTION):
        shutil.copyfile(source / name, folder / name)


def clear_run(folder: Path) -> None:
    for name in RUN_FILES:
        (folder / name).unlink(missing_ok=True)
    if (folder / BEFORE / DESCRIPTION).exists():
        clear_run(folder / BEFORE)
