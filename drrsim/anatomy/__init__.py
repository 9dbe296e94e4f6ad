"""Volumes, patients and their structures."""

from drrsim.anatomy.patient import Patient
from drrsim.anatomy.volume import Volume

__all__ = ["Patient", "Volume"]
