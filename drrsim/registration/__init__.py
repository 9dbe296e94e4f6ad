"""Matching X-rays to a CT: the patient's pose, and their state of breathing."""

from drrsim.registration.breathing import MotionFit, fit_motion
from drrsim.registration.results import CouchMove, Registration
from drrsim.registration.rigid import register

__all__ = ["CouchMove", "MotionFit", "Registration", "fit_motion", "register"]
