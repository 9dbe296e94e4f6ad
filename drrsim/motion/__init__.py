"""Breathing: motion models, the signals that drive them, and random deformations."""

from drrsim.motion import signals
from drrsim.motion.alignment import align, rigid_transform
from drrsim.motion.assessment import assess
from drrsim.motion.breathing import Breathing
from drrsim.motion.building import build
from drrsim.motion.model import MotionModel
from drrsim.motion.registration import register
from drrsim.motion.signals import Signal
from drrsim.motion.single_ct import single_ct_model

__all__ = [
    "Breathing",
    "MotionModel",
    "Signal",
    "align",
    "assess",
    "build",
    "register",
    "rigid_transform",
    "signals",
    "single_ct_model",
]
