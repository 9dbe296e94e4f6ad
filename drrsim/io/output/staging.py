"""Output that has one writer at a time, and appears whole or not at all. Every writer goes through here."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, takewhile
from pathlib import Path
from threading import get_ident

from drrsim.errors import InputError
from drrsim.io.output import replacing
from drrsim.io.output.locks import LOCK_PREFIX, InUse, holding
from drrsim.io.paths import NewFile, writing

SCRATCH_PREFIX = ".drrsim-unfinished-"
# The key of the lock and the scratch that lie inside a folder. Those beside an output have its name's.
_INSIDE, _KEY_DIGITS = "folder", 16
# Long enough to outlast `remove_litter`'s look at a lock.
_WAIT_S = 0.1
_OUR_MANUFACTURER, _HEADER_BYTES = b"\x08\0\x70\0LO\x06\0drrsim", 2048

_claims: set[tuple[int, int, Path]] = set()
"""The process, the thread and the output of each lock that is held."""


@contextmanager
def locked(path: Path, name: Path | None = None) -> Iterator[None]:
    """Makes this thread the only writer of a file or folder, or raises `InUse` with `name` or the path.

    `staged_file` and `staged_folder` lock by themselves. Put this round slow work that comes before them:

        with locked(folder):
            result = slow_work()
            with staged_folder(folder, find_earlier) as draft: ...
    """
    with _claimed(_real_file(path) if path.is_file() else path.resolve(), name or path):
        yield


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yields a path to write, which then replaces `path`. What `new_file` refuses is refused again."""
    real = _real_file(path)
    with writing(path), _claimed(real, path), _scratch(real) as draft:
        refuse_if_taken = path.refuse_if_taken if isinstance(path, NewFile) else lambda: None
        refuse_if_taken()
        yield draft / path.name
        refuse_if_taken()
        (draft / path.name).replace(real)


@contextmanager
def staged_folder(path: Path, find_earlier: Callable[[], Sequence[Path]]) -> Iterator[Path]:
    """Yields an empty folder, whose contents then replace the earlier output in `path`. Other files stay.

    `find_earlier` lists that output's files, or refuses. It is called once no other writer can change them.
    """
    real = path.resolve()
    with writing(path), _claimed(real, path):
        stale = [file.relative_to(path) for file in find_earlier()]
        with _scratch(real) as draft:
            yield draft
            remove_litter(real)
            replacing.replace(real, draft.parent, stale, LOCK_PREFIX + _INSIDE)


def remove_litter(folder: Path) -> None:
    """Removes the locks and the drafts that killed writers left in `folder`."""
    # A signal that interrupts a writer's own clean-up leaves a draft without a lock.
    litter = (folder.glob(prefix + "[0-9a-f]" * _KEY_DIGITS) for prefix in (LOCK_PREFIX, SCRATCH_PREFIX))
    for key in {path.name[-_KEY_DIGITS:] for path in chain(*litter)}:
        scratch = folder / f"{SCRATCH_PREFIX}{key}"
        with suppress(InUse, OSError), holding(folder / f"{LOCK_PREFIX}{key}", folder, 0):
            if not replacing.needs_recovery(scratch):
                shutil.rmtree(scratch, ignore_errors=True)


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


def _real_file(path: Path) -> Path:
    """A link to a file is itself replaced, so it is not followed."""
    return Path(path).parent.resolve() / path.name


def _key(path: Path) -> str:
    """Of one length, since a name may be as long as the file system allows."""
    return hashlib.sha256(os.fsencode(path.name)).hexdigest()[:_KEY_DIGITS]


@contextmanager
def _claimed(real: Path, name: Path) -> Iterator[None]:
    """Also mends what a killed writer of this output left."""
    if (claim := (os.getpid(), get_ident(), real)) in _claims:
        yield
        return
    with ExitStack() as stack:
        with writing(name):
            stack.enter_context(_parents_made(real))
            # One lock lies beside the output, which may not exist yet. A folder has another inside it, for
            # writers that cannot write to its parent, or that have it mounted elsewhere.
            for home, key in ((real.parent, _key(real)), (real, _INSIDE))[os.path.ismount(real) :]:
                if home.is_dir() and not home.is_symlink() and os.access(home, os.W_OK):
                    stack.enter_context(holding(home / f"{LOCK_PREFIX}{key}", name, _WAIT_S))
                    replacing.recover(real, home / f"{SCRATCH_PREFIX}{key}")
        stack.callback(_claims.discard, claim)
        _claims.add(claim)
        yield


@contextmanager
def _parents_made(path: Path) -> Iterator[None]:
    """Those that are still empty afterwards are removed again."""
    nearest_folder(path.parent)
    missing = list(takewhile(lambda parent: not parent.exists(), path.parents))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        with suppress(OSError):
            for parent in missing:
                parent.rmdir()


@contextmanager
def _scratch(real: Path) -> Iterator[Path]:
    """Yields an empty draft, from which a rename reaches `real`."""
    beside, inside = real.parent / f"{SCRATCH_PREFIX}{_key(real)}", real / f"{SCRATCH_PREFIX}{_INSIDE}"
    scratch, owner_pid = inside if real.is_dir() and not real.is_symlink() else beside, os.getpid()
    try:
        # Private, since it may lie beside a private folder.
        scratch.mkdir(0o700)
        # It cannot move out of a mount point, or into a parent that is read-only.
        with suppress(OSError):
            scratch = scratch.rename(beside)
        (scratch / replacing.DRAFT).mkdir()
        yield scratch / replacing.DRAFT
    finally:
        if os.getpid() == owner_pid:
            for place in (inside, beside):
                replacing.recover(real, place)
