"""Making a fork wait until no other thread is making samples.

A child has only the thread that forked. A lock that another thread held would stay locked in it for ever,
and making a sample takes many: the sampler's, a breathing patient's, and those of `cached_property`, imports
and Numba's compiler. A cache could be half updated too.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from threading import Condition, get_ident

from drrsim.errors import BackendError

# Only a patient's function that itself waits for the fork should take this long.
_LONGEST_WAIT_S = 300.0


class _Gate:
    def __init__(self) -> None:
        self._changed = Condition()
        self._working: list[int] = []
        self._forking: set[int] = set()
        self._is_stranded = False

    @contextmanager
    def delaying_forks(self) -> Iterator[None]:
        """Other threads' forks wait for the end of this block."""
        if self._is_stranded:
            raise BackendError("this process was forked while a loader was at work; start it by spawn")
        thread = get_ident()
        with self._changed:
            self._changed.wait_for(lambda: not self._forking or thread in self._working)
            self._working.append(thread)
        try:
            yield
        finally:
            with self._changed:
                self._working.remove(thread)
                self._changed.notify_all()

    def before_fork(self) -> None:
        with self._changed:
            # A patient's function may fork too, and must not wait for itself or for another that does.
            self._forking.add(get_ident())
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._forking.issuperset(self._working), _LONGEST_WAIT_S)

    def after_fork_in_parent(self) -> None:
        with self._changed:
            self._forking.discard(get_ident())
            self._changed.notify_all()

    def after_fork_in_child(self) -> None:
        own = [thread for thread in self._working if thread == get_ident()]
        self._is_stranded |= own != self._working
        self._changed, self._working, self._forking = Condition(), own, set()


# These take locks of their own before a fork, which the work may need. The hook registered last runs first.
for _module in ("concurrent.futures.thread", "filelock", "logging"):
    import_module(_module)
_GATE = _Gate()
os.register_at_fork(
    before=_GATE.before_fork,
    after_in_parent=_GATE.after_fork_in_parent,
    after_in_child=_GATE.after_fork_in_child,
)
delaying_forks = _GATE.delaying_forks
