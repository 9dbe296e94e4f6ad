"""Whether a CT's slices are close enough together to stand for the anatomy between them."""

from drrsim.errors import InputError

LEAST_SLICES = 3
# The thickest slices that scanners make, and the rounding of their positions.
_LONGEST_STEP_MM = 10
_ROUNDING_MM = 0.2


def check_step(slices: str, step_mm: float, pixel_mm: float) -> None:
    """`slices` names those that lie `step_mm` apart. A grid that is coarse on all axes was made so."""
    longest_mm = max(_LONGEST_STEP_MM, 2 * pixel_mm)
    if step_mm > longest_mm + _ROUNDING_MM:
        raise InputError(
            f"{slices} are {step_mm:.3g} mm apart, and anatomy cannot be interpolated over more than "
            f"{longest_mm:.3g} mm; are slices missing?"
        )
