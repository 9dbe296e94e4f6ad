"""Breathing: motion models, the signals that drive them, and random deformations."""

from drrsim.motion import signals
from drrsim.motion.model import MotionModel
from drrsim.motion.signals import Signal

__all__ = ["MotionModel", "Signal", "signals"]
