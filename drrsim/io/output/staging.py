"""Output that appears whole or not at all, and that replaces nothing unasked."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from drrsim.errors import InputError


def check_file_is_free(path: Path, overwrite: bool) -> None:
    _nearest_folder(path.parent)
    if path.is_dir():
        raise InputError(f"{path} is a folder, but its name asks for one file")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists; pass --overwrite to replace it")


def check_folder_is_free(path: Path, own_files: re.Pattern[str], overwrite: bool) -> None:
    """Other files may share the folder, and are never touched."""
    _nearest_folder(path)
    if not overwrite and (earlier := _matching(path, own_files)):
        raise InputError(
            f"{path} already holds {earlier[0].name}; pass --overwrite to replace the earlier render"
        )


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    with _scratch_beside(path.parent) as scratch:
        yield scratch / path.name
        path.parent.mkdir(parents=True, exist_ok=True)
        (scratch / path.name).replace(path)


@contextmanager
def staged_folder(path: Path, own_files: re.Pattern[str]) -> Iterator[Path]:
    """What is written to the yielded folder replaces all of `own_files` in `path`."""
    with _scratch_beside(path) as scratch:
        # The scratch folder itself is private to its owner, which the result must not inherit.
        draft = scratch / "draft"
        draft.mkdir()
        yield draft
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(path)
            return
        for stale in _matching(path, own_files):
            stale.unlink()
        for file in list(draft.iterdir()):
            file.rename(path / file.name)


@contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    """On the same file system as `path`, so that moving the result there is a rename."""
    with TemporaryDirectory(prefix=".drrsim-unfinished-", dir=_nearest_folder(path)) as scratch:
        yield Path(scratch)


def _nearest_folder(path: Path) -> Path:
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, so it cannot hold the output")
    return nearest


def _matching(folder: Path, names: re.Pattern[str]) -> list[Path]:
    return sorted(file for file in folder.glob("*") if names.fullmatch(file.name))
