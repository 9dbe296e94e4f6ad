"""Turning clean radiographs into fluoroscopy."""

from drrsim.fluoro.colour import colourise, corr_c2g
from drrsim.fluoro.degradation import Degradation, NoiseMap
from drrsim.fluoro.flat_panel import FlatPanel

__all__ = ["Degradation", "FlatPanel", "NoiseMap", "colourise", "corr_c2g"]
