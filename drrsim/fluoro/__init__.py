"""Turning clean radiographs into fluoroscopy."""

from drrsim.fluoro.degradation import Degradation, NoiseMap

__all__ = ["Degradation", "NoiseMap"]
