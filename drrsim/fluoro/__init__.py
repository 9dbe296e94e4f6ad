"""Turning clean radiographs into fluoroscopy."""

from drrsim.fluoro.colour import colourise, corr_c2g
from drrsim.fluoro.degradation import Degradation, NoiseMap

__all__ = ["Degradation", "NoiseMap", "colourise", "corr_c2g"]
