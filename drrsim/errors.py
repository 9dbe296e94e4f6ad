"""Errors that users can act on. The command line prints each as one line."""

from importlib.util import find_spec


class DrrsimError(Exception):
    """The base of every error that drrsim raises on purpose."""


class InputError(DrrsimError, ValueError):
    """A file or argument that cannot be used. The message names the cause."""


class BackendError(DrrsimError, RuntimeError):
    """A backend that this machine or process cannot run. The message names what is missing."""


class Notice(UserWarning):
    """Something that drrsim has done unasked, and that its user should know."""


def require_extra(extra: str, user: str, *modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise BackendError(f"{user} needs {' and '.join(missing)}; run: pip install 'drrsim[{extra}]'")
