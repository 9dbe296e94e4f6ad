"""Networks, at their papers' sizes unless options shrink them. This package needs torch."""

from importlib.util import find_spec

from drrsim.errors import BackendError

if find_spec("torch") is None:
    raise BackendError("drrsim.models needs torch, which is not installed")

from drrsim.models.catalogue import NAMES, build
from drrsim.models.published import load_restormer

__all__ = ["NAMES", "build", "load_restormer"]
