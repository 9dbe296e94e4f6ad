"""The renderer and the backends that run its kernels."""

from drrsim.engine.frames import Frames
from drrsim.engine.renderer import METHODS, Renderer

__all__ = ["METHODS", "Frames", "Renderer"]
