"""Built-in patients."""

from drrsim.phantoms.chest import thorax

__all__ = ["thorax"]
