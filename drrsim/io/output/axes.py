"""The patient's axes, as plots and messages name them."""

from collections.abc import Iterable

# With matplotlib's C0, C1 and C2, which its plots take in this order unasked.
AXIS_COLOURS = {"left": "#1f77b4", "posterior": "#ff7f0e", "superior": "#2ca02c"}
AXES = tuple(AXIS_COLOURS)


def along_axes(values_mm: Iterable[float]) -> str:
    return "{:z.1f} mm left, {:z.1f} posterior and {:z.1f} superior".format(*values_mm)
