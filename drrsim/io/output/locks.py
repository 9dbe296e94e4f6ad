"""Lock files, which tell a second writer that an output is being written.

The system releases them when their process dies, and filelock closes them in a forked child.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from drrsim.errors import InputError

LOCK_PREFIX = ".drrsim-lock-"


class InUse(InputError):
    """Another process or thread is writing the same output."""


@contextmanager
def holding(lock_file: Path, output: Path, wait_s: float) -> Iterator[None]:
    """Holds `lock_file` and then removes it. If it stays taken for `wait_s`, `InUse` names `output`."""
    try:
        lock, owner_pid = _acquired(lock_file, wait_s), os.getpid()
    except Timeout:
        raise InUse(
            f"another drrsim process is writing {output}; wait until it ends, or choose another output"
        ) from None
    except PermissionError:
        if not lock_file.exists():
            raise
        raise InUse(f"another user has locked {output}; if they have stopped, delete {lock_file}") from None
    try:
        yield
    finally:
        if os.getpid() == owner_pid:
            try:
                # Before the release, or this could remove the next writer's lock.
                lock_file.unlink(missing_ok=True)
            finally:
                lock.release()


def _acquired(lock_file: Path, wait_s: float) -> BaseFileLock:
    lock: BaseFileLock = FileLock(lock_file)
    try:
        lock.acquire(wait_s)
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        # Some network file systems have no locks. This kind is a file that names its living process.
        lock = SoftFileLock(f"{lock_file}.owner")
        lock.acquire(wait_s)
    return lock
