"""Training samples, made as they are needed. This package needs torch."""

from importlib.util import find_spec

from drrsim.errors import BackendError

if find_spec("torch") is None:
    raise BackendError("drrsim.data needs torch, which is not installed")

from drrsim.data.dataset import Dataset
from drrsim.data.loader import Loader
from drrsim.data.recipe import Recipe

__all__ = ["Dataset", "Loader", "Recipe"]
