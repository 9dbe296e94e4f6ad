"""Rigid poses from a shift and any usual form of a rotation, in NumPy or differentiably in torch."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from drrsim.arguments import Floats, finite, is_tensor, one_of
from drrsim.errors import InputError
from drrsim.geometry.transforms import rigid_poses

# A NumPy array or a torch tensor, and the module that it belongs to.
Array = Any
Library = Any


def _cross_matrix(vector: Array, library: Library) -> Array:
    x, y, z = (vector[..., axis] for axis in range(3))
    return library.stack([0 * x, -z, y, z, 0 * x, -x, -y, x, 0 * x], -1).reshape(*x.shape, 3, 3)


def _unit(vector: Array) -> Array:
    return vector / ((vector * vector).sum(-1) ** 0.5)[..., None]


def _from_quaternion(quaternion: Array, library: Library) -> Array:
    unit = _unit(quaternion)
    cross = _cross_matrix(unit[..., :3], library)
    return _identity(3, unit, library) + 2 * (unit[..., 3, None, None] * cross + cross @ cross)


def _from_vector(vector_deg: Array, library: Library) -> Array:
    half = vector_deg * (math.pi / 360)
    # The root has no derivative at zero, where an optimiser starts.
    angle = ((half * half).sum(-1)[..., None] + 1e-12) ** 0.5
    return _from_quaternion(
        library.concatenate([half * library.sin(angle) / angle, library.cos(angle)], -1), library
    )


def _from_euler(angles_deg: Array, library: Library) -> Array:
    x, y, z = (_from_vector(angles_deg * axis, library) for axis in _identity(3, angles_deg, library))
    return z @ y @ x


def _from_columns(columns: Array, library: Library) -> Array:
    first, second = _unit(columns[..., :3]), columns[..., 3:]
    second = _unit(second - (first * second).sum(-1)[..., None] * first)
    return library.stack([first, second, (_cross_matrix(first, library) @ second[..., None])[..., 0]], -1)


def _identity(size: int, like: Array, library: Library) -> Array:
    return library.eye(size, dtype=like.dtype, device=like.device)


# Each form's length, and what makes its matrix.
_FORMS: dict[str, tuple[int, Callable[[Array, Library], Array]]] = {
    "vector": (3, _from_vector),
    "euler": (3, _from_euler),
    "quaternion": (4, _from_quaternion),
    "6d": (6, _from_columns),
}


def rigid_pose(
    shift_mm: ArrayLike = (0, 0, 0),
    rotation: ArrayLike | None = None,
    center_mm: ArrayLike = (0, 0, 0),
    *,
    form: str = "vector",
) -> Array:
    """Make the pose that turns the patient about a point, and then shifts them.

    Args:
        shift_mm: `[..., 3]` in LPS.
        rotation: `[..., 3]`, `[..., 4]` or `[..., 6]`, according to `form`. By default there is none.
        center_mm: `[..., 3]` in LPS: the point that the turn leaves in place, such as `patient.isocenter`.
        form: "vector" is the axis times the angle in degrees. "euler" is degrees about the fixed L, P and S
            axes, in that order. "quaternion" is (x, y, z, w) of any length. "6d" is the matrix's first two
            columns, which are made orthonormal (Zhou et al. 2019).

    Returns:
        float64 `[..., 4, 4]`, for `pose=`. If any argument is a torch tensor it is one too, with gradients.

    Example:
        >>> pose = drrsim.geometry.rigid_pose((0, 0, 5), (0, 0, 90), center_mm=(10, 0, 0))
        >>> (pose @ (20, 0, 0, 1)).round(6).tolist()
        [10.0, 10.0, 5.0, 1.0]
    """
    length, to_matrix = _FORMS[one_of("form", form, _FORMS)]
    if rotation is None:
        rotation, (length, to_matrix) = (0, 0, 0), _FORMS["vector"]
    given = {"shift_mm": (shift_mm, 3), "rotation": (rotation, length), "center_mm": (center_mm, 3)}
    tensors = [value for value, _ in given.values() if is_tensor(value)]
    library, arrays = sys.modules["torch"] if tensors else np, []
    for name, (value, size) in given.items():
        array: Array = value if is_tensor(value) else finite(name, value)
        if tuple(array.shape[-1:]) != (size,):
            raise InputError(f"{name} must end in an axis of {size}, not be of shape {list(array.shape)}")
        arrays.append(library.as_tensor(array).to(tensors[0].device, library.float64) if tensors else array)
    try:
        np.broadcast_shapes(*(array.shape[:-1] for array in arrays))
    except ValueError:
        raise InputError("the shifts, rotations and centres must be as many as each other, or one") from None
    with np.errstate(invalid="ignore"):
        shift, turns, center = arrays[0], to_matrix(arrays[1], library), arrays[2]
    if not tensors and not np.isfinite(turns).all():
        raise InputError(f"a {form} of zeros, or of parallel columns, is no rotation")
    moves = shift + center - (turns @ center[..., None])[..., 0]
    poses = library.broadcast_to(_identity(4, moves, library), (*moves.shape[:-1], 4, 4)) + 0
    poses[..., :3, :3], poses[..., :3, 3] = turns, moves
    return poses


def pose_parameters(
    pose: ArrayLike, center_mm: ArrayLike = (0, 0, 0), *, form: str = "vector"
) -> tuple[Floats, Floats]:
    """Split a pose into a shift and a rotation. It is the inverse of `rigid_pose`, and has no gradient.

    Args:
        pose: A rigid `[4, 4]` or `[N, 4, 4]`.
        center_mm: `[3]` in LPS: the point about which it turns.
        form: "vector", "euler", "quaternion" or "6d".

    Returns:
        The shift in mm and the rotation, each with a row for each pose if there are several.

    Example:
        >>> pose = drrsim.geometry.rigid_pose((1, 2, 3), (0, 0, 30))
        >>> [part.round(6).tolist() for part in drrsim.geometry.pose_parameters(pose)]
        [[1.0, 2.0, 3.0], [0.0, 0.0, 30.0]]
    """
    from scipy.spatial.transform import Rotation

    form, center, given = (
        one_of("form", form, _FORMS),
        finite("center_mm", center_mm, (3,)),
        finite("pose", pose),
    )
    poses = rigid_poses(given, len(given) if given.ndim == 3 else 1).reshape(given.shape)
    turns = Rotation.from_matrix(poses[..., :3, :3].copy())
    rotations = {
        "vector": lambda: turns.as_rotvec(degrees=True),
        "euler": lambda: turns.as_euler("xyz", degrees=True),
        "quaternion": turns.as_quat,
        "6d": lambda: np.concatenate([poses[..., :3, 0], poses[..., :3, 1]], -1),
    }
    return poses[..., :3, :3] @ center + poses[..., :3, 3] - center, rotations[form]()
