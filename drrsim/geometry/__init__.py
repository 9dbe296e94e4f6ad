"""Imagers, their poses around a patient, and the maps between points and pixels."""

from drrsim.geometry.cameras import (
    DiffdrrCamera,
    NanodrrCamera,
    from_diffdrr,
    from_nanodrr,
    to_diffdrr,
    to_nanodrr,
)
from drrsim.geometry.imager import Imager
from drrsim.geometry.poses import pose_parameters, rigid_pose
from drrsim.geometry.transforms import PATIENT_POSITIONS, Placement, Setup
from drrsim.geometry.views import Views

__all__ = [
    "PATIENT_POSITIONS",
    "DiffdrrCamera",
    "Imager",
    "NanodrrCamera",
    "Placement",
    "Setup",
    "Views",
    "from_diffdrr",
    "from_nanodrr",
    "pose_parameters",
    "rigid_pose",
    "to_diffdrr",
    "to_nanodrr",
]
