"""Breathing: motion models, the signals that drive them, and random deformations."""

from drrsim.motion.model import MotionModel

__all__ = ["MotionModel"]
