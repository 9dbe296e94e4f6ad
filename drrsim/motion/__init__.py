"""Breathing: motion models, the signals that drive them, and random deformations."""

from drrsim.motion import signals
from drrsim.motion.model import MotionModel
from drrsim.motion.signals import Signal
from drrsim.motion.single_ct import single_ct_model

__all__ = ["MotionModel", "Signal", "signals", "single_ct_model"]
