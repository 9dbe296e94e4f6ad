"""Keeping what C++ libraries print off the terminal."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import RLock

_STDERR = 2
# Two threads at once would restore each other's redirection.
_REDIRECTING = RLock()


@contextmanager
def silenced_stderr() -> Iterator[None]:
    """ITK's readers write to the descriptor itself, past `sys.stderr` and ITK's own warning switch."""
    with _REDIRECTING, Path(os.devnull).open("wb") as sink:
        original = os.dup(_STDERR)
        try:
            os.dup2(sink.fileno(), _STDERR)
            yield
        finally:
            os.dup2(original, _STDERR)
            os.close(original)
