"""Frames that a machine has recorded: their times and views, their markers, and a network's input."""

from typing import TYPE_CHECKING

from drrsim.lazy import deferred_imports, lazy_getattr

if TYPE_CHECKING:
    from drrsim.recorded.calibration import calibrate
    from drrsim.recorded.markers import follow_marker, painted_out
    from drrsim.recorded.session import Session

__all__ = ["Session", "calibrate", "follow_marker", "painted_out"]
# Markers need much of SciPy, which takes a second to load.
__getattr__ = lazy_getattr(
    __name__, {name: home.removeprefix("recorded.") for name, home in deferred_imports(__file__).items()}
)
