"""Replacing a folder's earlier output by a finished draft, so that a kill leaves one of them whole.

A stand-in for the folder is made of hard links to the draft and to the user's own files. One system call
exchanges the two. The real folder is then updated out of sight, and a second exchange brings it back, so it
keeps its owner, its permissions and the shells that are in it.

Where no stand-in can be made, the files move one by one, and a journal lets `recover` undo that.
"""

import ctypes
import errno
import json
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from drrsim.errors import InputError
from drrsim.io.output.locks import LOCK_PREFIX

# What a scratch folder holds.
DRAFT, _RETIRED, _SPARE, _ASIDE = "new", "old", "spare", "aside"
_JOURNAL, _INVENTORY = "moves.json", "inventory.json"
# A folder with more files of the user's than this, such as a home folder, is not worth a stand-in.
_MOST_USER_FILES = 20_000
# These list the other files, so that without them no reader takes half a folder for a whole one.
_INDEX_SUFFIXES = (".csv", ".json")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2

Inventory = dict[str, int]
"""The inode of each file, and 0 for each subfolder, by its path within the folder."""


@dataclass(frozen=True)
class _Moves:
    """Paths within the folder: those that leave it, and those that come from the draft."""

    leaving: list[str]
    arriving: list[str]

    def do(self, folder: Path, scratch: Path) -> None:
        (scratch / _RETIRED).mkdir()
        for source, destination in self._pairs(folder, scratch):
            source.rename(destination)

    def undo(self, folder: Path, scratch: Path) -> None:
        for source, destination in reversed(self._pairs(folder, scratch)):
            if os.path.lexists(destination) and not os.path.lexists(source):
                source.parent.mkdir(parents=True, exist_ok=True)
                destination.rename(source)

    def remove_emptied(self, folder: Path) -> None:
        subfolders = {parent for name in self.leaving for parent in Path(name).parents[:-1]}
        for subfolder in sorted(subfolders, reverse=True):
            with suppress(OSError):
                (folder / subfolder).rmdir()

    def _pairs(self, folder: Path, scratch: Path) -> list[tuple[Path, Path]]:
        retired = [(folder / name, scratch / _RETIRED / str(at)) for at, name in enumerate(self.leaving)]
        return retired + [(scratch / DRAFT / name, folder / name) for name in self.arriving]


def replace(folder: Path, scratch: Path, stale: Sequence[Path], own_lock: str) -> None:
    """The draft in `scratch` takes the place of the files `stale`, which are relative to `folder`.

    Both folders are absolute. The caller holds the lock, whose name in `folder` is `own_lock`, and calls
    `recover` afterwards, whether or not this succeeds.
    """
    if not folder.exists():
        (scratch / DRAFT).rename(folder)
        return
    leaving = [str(name) for name in dict.fromkeys(stale) if os.path.lexists(folder / name)]
    arriving = list(_arrivals(scratch / DRAFT, folder))
    for name in sorted({*arriving} - {*leaving}):
        if os.path.lexists(folder / name):
            raise InputError(f"{folder / name} is in the way, and is no part of the earlier output")
    moves = _Moves(sorted(leaving, key=_is_index, reverse=True), sorted(arriving, key=_is_index))
    if scratch.parent == folder or not _stand_in_took_over(folder, scratch, moves, own_lock):
        _record(scratch / _JOURNAL, vars(moves))
        moves.do(folder, scratch)
        (scratch / _JOURNAL).unlink()
        moves.remove_emptied(folder)
        return
    try:
        moves.do(scratch / _SPARE, scratch)
    except BaseException:
        moves.undo(scratch / _SPARE, scratch)
        _exchange(folder, scratch)
        raise
    moves.remove_emptied(scratch / _SPARE)
    _exchange(folder, scratch)


def recover(folder: Path, scratch: Path) -> None:
    """Makes `folder` whole, wherever `replace` stopped, and removes `scratch`."""
    if not scratch.exists():
        return
    _drop_spare(folder, scratch)
    if (journal := scratch / _JOURNAL).exists():
        if folder.exists():
            _Moves(**json.loads(journal.read_bytes())).undo(folder, scratch)
        journal.unlink()
    # A network file system keeps a file for as long as someone has it open.
    shutil.rmtree(scratch, ignore_errors=True)


def needs_recovery(scratch: Path) -> bool:
    """Whether it may hold more than a draft."""
    return (scratch / _JOURNAL).exists() or (scratch / _INVENTORY).exists()


def _is_index(name: str) -> bool:
    return name.endswith(_INDEX_SUFFIXES)


def _arrivals(draft: Path, folder: Path, within: str = "") -> Iterator[str]:
    """A subfolder that is there already may hold other files, so it is filled and not replaced."""
    for entry in (draft / within).iterdir():
        if entry.is_dir() and (folder / within / entry.name).is_dir():
            yield from _arrivals(draft, folder, f"{within}{entry.name}/")
        else:
            yield within + entry.name


def _entries(folder: Path, within: str = "") -> Iterator[tuple[str, int]]:
    """The items of an `Inventory`, each subfolder before its contents. Symbolic links count as files."""
    with os.scandir(folder / within) as listing:
        entries = list(listing)
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield within + entry.name, 0
            yield from _entries(folder, f"{within}{entry.name}/")
        else:
            yield within + entry.name, entry.stat(follow_symlinks=False).st_ino


def _stand_in_took_over(folder: Path, scratch: Path, moves: _Moves, own_lock: str) -> bool:
    """If so, the folder's name shows the new output, and the real folder lies in `scratch` as the spare."""
    leaving, spare, old = {*moves.leaving}, scratch / _SPARE, Inventory()
    try:
        for name, inode in _entries(folder):
            old[name] = inode
            has_another_writer = LOCK_PREFIX in name and not name.startswith(own_lock)
            is_read_only = not inode and not os.access(folder / name, os.W_OK)
            if has_another_writer or is_read_only or len(old) > len(leaving) + _MOST_USER_FILES:
                return False
        # The walk follows no symbolic link, so it has not seen what lies behind one.
        if not leaving <= old.keys():
            return False
        new = dict(_entries(scratch / DRAFT))
        spare.mkdir()
        _link_all(folder, {name: old[name] for name in old if name not in leaving}, spare)
        shutil.copymode(folder, spare)
        _link_all(scratch / DRAFT, new, spare)
        moves.remove_emptied(spare)
        _record(scratch / _INVENTORY, [*old.items(), *new.items()])
        _exchange(folder, scratch)
    except OSError:
        _drop_spare(folder, scratch)
        return False
    return True


def _link_all(source: Path, inventory: Inventory, copy: Path) -> None:
    for name, inode in inventory.items():
        if inode:
            os.link(source / name, copy / name, follow_symlinks=False)
            if (copy / name).lstat().st_ino != inode:
                raise OSError(f"{name} has changed, or the file system only imitates hard links")
        elif (copy / name).is_symlink():
            raise OSError(f"{name} leads out of the folder")
        elif not (copy / name).exists():
            (copy / name).mkdir()
            shutil.copymode(source / name, copy / name)


def _exchange(folder: Path, scratch: Path) -> None:
    """The folder and the spare change names."""
    spare, aside = scratch / _SPARE, scratch / _ASIDE
    if not _exchanged_atomically(folder, spare):
        folder.rename(aside)
        spare.rename(folder)
        aside.rename(spare)


def _exchanged_atomically(one: Path, other: Path) -> bool:
    """False where the system or the file system has no such call, as NFS has not."""
    rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if rename is None:
        return False
    sys.audit("os.rename", one, other, -1, -1)
    if not rename(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE):
        return True
    if (number := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
        return False
    raise OSError(number, os.strerror(number), str(one))


def _drop_spare(folder: Path, scratch: Path) -> None:
    """The spare is the stand-in or the real folder. What someone has put there meanwhile goes to `folder`."""
    spare, aside, inventory = scratch / _SPARE, scratch / _ASIDE, scratch / _INVENTORY
    if aside.exists():
        try:
            aside.rename(folder if spare.exists() else spare)
        except OSError:
            raise InputError(
                f"an interrupted command left the earlier {folder} in {aside}; move it"
            ) from None
    if inventory.exists() and spare.exists():
        known = {*map(tuple, json.loads(inventory.read_bytes()))}
        for name, inode in reversed(list(_entries(spare))):
            if (name, inode) not in known:
                _rescue(spare, folder, name, known)
            elif inode:
                (spare / name).unlink()
            else:
                (spare / name).rmdir()
        spare.rmdir()
    inventory.unlink(missing_ok=True)


def _rescue(spare: Path, folder: Path, name: str, known: set[tuple[str, int]]) -> None:
    source, destination = spare / name, folder / name
    destination.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir() and not source.is_symlink():
        destination.mkdir(exist_ok=True)
        source.rmdir()
        return
    while os.path.lexists(destination) and (name, destination.lstat().st_ino) not in known:
        destination = destination.with_name(f"{destination.name}.recovered")
    source.replace(destination)


def _record(path: Path, content: object) -> None:
    draft = path.with_suffix(".part")
    draft.write_text(json.dumps(content))
    draft.rename(path)
