"""Output that appears whole or not at all."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from drrsim.errors import InputError

_OUR_MANUFACTURER, _HEADER_BYTES = b"\x08\0\x70\0LO\x06\0drrsim", 2048


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    with _scratch_beside(path.parent) as scratch:
        yield scratch / path.name
        path.parent.mkdir(parents=True, exist_ok=True)
        (scratch / path.name).replace(path)


@contextmanager
def staged_folder(path: Path, stale: Sequence[Path]) -> Iterator[Path]:
    """What is written to the yielded folder takes the place of the `stale` files in `path`."""
    with _scratch_beside(path) as scratch:
        # The scratch folder itself is private to its owner, which the result must not inherit.
        draft = scratch / "draft"
        draft.mkdir()
        yield draft
        if path.exists():
            retired = [(file, scratch / str(number)) for number, file in enumerate(stale)]
            _move_all([*retired, *_merging(draft, path)])
            for folder in {file.parent for file in stale} - {path}:
                if not folder.is_symlink() and not any(folder.iterdir()):
                    folder.rmdir()
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(path)


def is_foreign_dicom(path: Path) -> bool:
    """A clinic's file, which no output may replace."""
    if path.suffix.lower() != ".dcm":
        return False
    with path.open("rb") as file:
        return _OUR_MANUFACTURER not in file.read(_HEADER_BYTES)


def refuse_foreign_dicom(paths: Iterable[Path]) -> None:
    for path in filter(is_foreign_dicom, paths):
        raise InputError(f"{path} is a DICOM file that drrsim did not write, so it is never replaced")


def nearest_folder(path: Path) -> Path:
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, so it cannot hold the output")
    return nearest


@contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    """On the same file system as `path`, so that moving the result there is a rename."""
    with TemporaryDirectory(prefix=".drrsim-unfinished-", dir=nearest_folder(path)) as scratch:
        yield Path(scratch)


def _merging(draft: Path, path: Path) -> Iterator[tuple[Path, Path]]:
    """A subfolder that is there already may hold other files, so it is filled and not replaced."""
    for entry in draft.iterdir():
        if entry.is_dir() and (path / entry.name).is_dir():
            yield from _merging(entry, path / entry.name)
        else:
            yield entry, path / entry.name


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Moves everything back if it fails or is interrupted."""
    started = []
    try:
        for source, destination in moves:
            started.append((source, destination))
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(started):
            if not source.exists():
                destination.rename(source)
        raise
