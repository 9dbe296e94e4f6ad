"""Telling the user what is kept when Ctrl-C, a signal or a full disk stops a long job."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def note_what_is_kept(error: BaseException, kept: str, purpose: str) -> None:
    """Gives such a stop a note, which a traceback shows and the command line prints. `kept` is sentences."""
    if isinstance(error, OSError) and error.errno in _FULL_DISK:
        error.__notes__ = [f"{kept} Make room, and run this again {purpose}."]
    elif isinstance(error, KeyboardInterrupt | SystemExit):
        error.__notes__ = [f"{kept} Run this again {purpose}."]


@contextmanager
def resumable(describe_kept: Callable[[], str]) -> Iterator[None]:
    """For a job that goes on where it stopped. Its note replaces that of a job within it."""
    try:
        yield
    except BaseException as error:
        note_what_is_kept(error, describe_kept(), "to resume")
        raise
