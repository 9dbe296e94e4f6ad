"""Imagers, their poses around a patient, and the maps between points and pixels."""

from drrsim.geometry.imager import Imager
from drrsim.geometry.transforms import PATIENT_POSITIONS, Placement, Setup
from drrsim.geometry.views import Views

__all__ = ["PATIENT_POSITIONS", "Imager", "Placement", "Setup", "Views"]
