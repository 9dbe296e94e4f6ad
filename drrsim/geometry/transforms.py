"""The IEC 61217 frames and the rotations between them.

The *table frame* is the fixed frame at couch angle, pitch, roll and shift zero, carried along with
the patient. Views are stored in it, so they do not depend on any one patient.
"""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from drrsim.arguments import Floats, one_of

X, Y, Z = range(3)

# From LPS to the table frame.
PATIENT_POSITIONS: dict[str, Floats] = {
    "HFS": np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]]),
    "HFP": np.array([[-1.0, 0, 0], [0, 0, 1], [0, 1, 0]]),
    "FFS": np.array([[-1.0, 0, 0], [0, 0, -1], [0, -1, 0]]),
    "FFP": np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]]),
}


class Placement(Protocol):
    """How a patient lies on the table. A `Patient` is one."""

    @property
    def isocenter(self) -> Floats: ...

    @property
    def position(self) -> str: ...


class Setup(NamedTuple):
    """A placement on its own, for when no patient is at hand."""

    isocenter: Floats
    position: str = "HFS"


def rotation(axis: int, angle_deg: ArrayLike) -> Floats:
    """Right-handed active rotations about one axis, `[..., 3, 3]`."""
    angle_rad = np.radians(np.mod(angle_deg, 360.0))
    # Rounding makes right angles exact, which keeps such views on the ray caster's fastest path.
    cos, sin = np.round(np.cos(angle_rad), 15), np.round(np.sin(angle_rad), 15)
    first, second = (axis + 1) % 3, (axis + 2) % 3
    matrix = np.zeros((*np.shape(angle_rad), 3, 3))
    matrix[..., axis, axis] = 1
    matrix[..., first, first] = matrix[..., second, second] = cos
    matrix[..., second, first] = sin
    matrix[..., first, second] = -sin
    return matrix


def table_tilt(pitch_deg: ArrayLike, roll_deg: ArrayLike) -> Floats:
    return rotation(X, pitch_deg) @ rotation(Y, roll_deg)


def lps_from_table(placement: Placement) -> Floats:
    """The 4×4 map from the table frame to patient coordinates."""
    matrix = np.eye(4)
    matrix[:3, :3] = PATIENT_POSITIONS[one_of("patient position", placement.position, PATIENT_POSITIONS)].T
    matrix[:3, 3] = placement.isocenter
    return matrix
