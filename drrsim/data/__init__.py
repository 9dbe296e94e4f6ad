"""Training samples, made as they are needed or written to disk."""

from importlib import import_module
from typing import TYPE_CHECKING

from drrsim.data.batches import require_torch
from drrsim.data.cohort import Cohort
from drrsim.data.loader import Loader
from drrsim.data.recipes import Recipe
from drrsim.data.recipes.profile import Profile
from drrsim.data.stored.generation import generate

if TYPE_CHECKING:
    from drrsim.data.dataset import Dataset
    from drrsim.data.stored.reading import Shards

__all__ = ["Cohort", "Dataset", "Loader", "Profile", "Recipe", "Shards", "generate"]

# These are torch's datasets, and the rest neither needs torch nor waits for it to load.
_HOMES = {"Dataset": "dataset", "Shards": "stored.reading"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'drrsim.data' has no attribute {name!r}")
    require_torch(name)
    return getattr(import_module(f"drrsim.data.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
