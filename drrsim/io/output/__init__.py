"""Saving rendered views, as a folder or as one file."""

from drrsim.io.output.batch import Batch
from drrsim.io.output.destination import Destination

__all__ = ["Batch", "Destination"]
