"""The IEC 61217 frames, the rotations between them, and projection matrices.

The *table frame* is the fixed frame at couch angle, pitch, roll and shift zero, carried along with the
patient. Views are stored in it, so they do not depend on any one patient.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from drrsim.arguments import Floats, finite, one_of
from drrsim.errors import InputError

X, Y, Z = range(3)
# Enough for a rotation that was printed to four decimals.
_RIGID_TOLERANCE = 3e-4

# From LPS to the table frame.
PATIENT_POSITIONS: dict[str, Floats] = {
    "HFS": np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]]),
    "HFP": np.array([[-1.0, 0, 0], [0, 0, 1], [0, 1, 0]]),
    "FFS": np.array([[-1.0, 0, 0], [0, 0, -1], [0, -1, 0]]),
    "FFP": np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]]),
}

# With matplotlib's C0, C1 and C2, which its plots take in this order unasked.
AXIS_COLOURS = {"left": "#1f77b4", "posterior": "#ff7f0e", "superior": "#2ca02c"}
AXES = tuple(AXIS_COLOURS)


class Placement(Protocol):
    """How a patient lies on the table. A `Patient` and a `Setup` are both placements.

    Example:
        >>> patient = drrsim.phantoms.thorax(spacing_mm=8)
        >>> setup = drrsim.geometry.Setup(patient.isocenter, patient.position)
        >>> views = drrsim.Imager.linac().views()
        >>> np.array_equal(views.matrices(patient), views.matrices(setup))
        True
    """

    @property
    def isocenter(self) -> Floats:
        """The point that lies at the machine's isocentre before any table shift, `[3]` in mm LPS."""

    @property
    def position(self) -> str:
        """One of "HFS", "HFP", "FFS" and "FFP"."""


class Setup(NamedTuple):
    """An isocentre and a position, which stand in for a patient wherever only geometry is needed.

    Attributes:
        isocenter: `[3]` in mm LPS.
        position: "HFS", "HFP", "FFS" or "FFP".

    Example:
        >>> setup = drrsim.geometry.Setup(np.array([10.0, 20.0, 30.0]))
        >>> drrsim.Imager.linac().views().project(setup.isocenter, setup).round(3).tolist()
        [[127.5, 127.5]]
    """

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


def shortest_deg(angles_deg: Floats) -> Floats:
    """The same angles, from −180 up to 180."""
    return (angles_deg + 180) % 360 - 180


def table_tilt(pitch_deg: ArrayLike, roll_deg: ArrayLike) -> Floats:
    return rotation(X, pitch_deg) @ rotation(Y, roll_deg)


def table_angles_deg(turns: Floats) -> tuple[Floats, Floats, Floats]:
    """The couch angle, pitch and roll that make up rotations `[..., 3, 3]` of the fixed frame."""
    roll_deg = np.degrees(np.arctan2(-turns[..., Z, X], turns[..., Z, Z]))
    rest = turns @ rotation(Y, -roll_deg)
    couch_rad, pitch_rad = (
        np.arctan2(rest[..., Y, X], rest[..., X, X]),
        np.arctan2(rest[..., Z, Y], rest[..., Z, Z]),
    )
    return np.degrees(couch_rad), np.degrees(pitch_rad), roll_deg


def rigid_poses(pose: ArrayLike, count: int) -> Floats:
    """`[count, 4, 4]` from one pose, or from one for each view. Whatever is not rigid is refused."""
    poses = finite("`pose=`", pose)
    if poses.shape not in ((4, 4), (1, 4, 4), (count, 4, 4)):
        raise InputError(
            f"`pose=` must be [4, 4], or [{count}, 4, 4] for these views, not {list(poses.shape)}"
        )
    turns = poses[..., :3, :3]
    if abs(poses[..., 3, :] - (0, 0, 0, 1)).max() > _RIGID_TOLERANCE:
        raise InputError("the last row of `pose=` must be 0, 0, 0, 1; is it transposed?")
    if abs(turns @ turns.mT - np.eye(3)).max() > _RIGID_TOLERANCE or (np.linalg.det(turns) < 0).any():
        raise InputError(
            "`pose=` must be rigid, but it scales, shears or mirrors, or is rounded to under four decimals"
        )
    return np.broadcast_to(poses, (count, 4, 4))


def moved_points_mm(poses: Floats, points_mm: Floats) -> Floats:
    """Points `[N, ..., 3]`, each under its own of the poses `[N, 4, 4]`."""
    moved_mm = points_mm.reshape(len(poses), -1, 3) @ poses[:, :3, :3].mT + poses[:, None, :3, 3]
    return moved_mm.reshape(points_mm.shape)


def lps_from_table(placement: Placement) -> Floats:
    """The 4×4 map from the table frame to patient coordinates."""
    matrix = np.eye(4)
    matrix[:3, :3] = PATIENT_POSITIONS[one_of("patient position", placement.position, PATIENT_POSITIONS)].T
    matrix[:3, 3] = placement.isocenter
    return matrix


class PatientMatrices(np.ndarray[Any, np.dtype[np.float64]]):
    """Maps `[N, 3, 4]` from LPS, marked so that `Imager.from_matrices` can tell them from the fixed frame's.

    Choosing some of them, copying and pickling keep `lps_from_table`. Any arithmetic gives a plain array.
    """

    lps_from_table: Floats | None = None

    @classmethod
    def of(cls, matrices: Floats, lps_from_table: Floats | None) -> Floats:
        marked = matrices.view(cls)
        marked.lps_from_table = lps_from_table
        return marked

    def __getitem__(self, index: Any) -> Any:
        chosen = np.asarray(self)[index]
        are_whole = self.ndim == 3 and not isinstance(index, tuple) and chosen.shape[-2:] == (3, 4)
        is_marked = are_whole and self.lps_from_table is not None
        return self.of(chosen, self.lps_from_table) if is_marked else chosen

    def copy(self, order: Any = "C") -> Any:
        return self.of(np.array(self, order=order), self.lps_from_table)

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Any:
        return self.copy()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self.of, (np.asarray(self), self.lps_from_table)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False, /) -> Any:
        return array[()] if return_scalar else np.asarray(array)


def along_axes(values_mm: Iterable[float]) -> str:
    return "{:z.1f} mm left, {:z.1f} posterior and {:z.1f} superior".format(*values_mm)
