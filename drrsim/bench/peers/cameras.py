"""Views as the pinhole cameras that the peers take."""

from typing import NamedTuple

import numpy as np

from drrsim.anatomy import Volume
from drrsim.arguments import Floats
from drrsim.errors import InputError
from drrsim.geometry import Placement, Views

# DICOM headers round their direction cosines to about this.
_RIGHT_ANGLE_TOLERANCE = 1e-5


class Camera(NamedTuple):
    """One view, in mm along the volume's own axes from the centre of its first voxel."""

    source_mm: Floats
    # Unit vectors: to the next column, to the next row, and from the source squarely onto the panel.
    right: Floats
    down: Floats
    forward: Floats
    distance_mm: float
    # Both are (column, row). The principal point is where `forward` meets the panel.
    pixel_mm: Floats
    principal_px: Floats


def is_skewed(volume: Volume) -> bool:
    """No peer takes the grid of a tilted scan."""
    return not np.allclose(volume.direction.T @ volume.direction, np.eye(3), atol=_RIGHT_ANGLE_TOLERANCE)


def cameras(volume: Volume, patient: Placement, views: Views) -> list[Camera]:
    """The views in a frame where the volume has no direction matrix, which not every peer honours."""
    if views.parallel:
        raise InputError("the peers are compared on cone-beam views only")
    if is_skewed(volume):
        raise InputError("the peers are compared only on volumes whose axes are at right angles")
    vectors = views.vectors_lps(patient)
    vectors[:, :2] -= volume.origin
    return [_camera(view, views.center_px) for view in vectors @ np.linalg.inv(volume.direction).T]


def _camera(vectors: Floats, center_px: tuple[float, float]) -> Camera:
    source, center, steps = vectors[0], vectors[1], vectors[2:]
    pixel_mm = np.linalg.norm(steps, axis=1)
    right, down = axes = steps / pixel_mm[:, None]
    if abs(right @ down) > _RIGHT_ANGLE_TOLERANCE:
        raise InputError("the peers are compared only on panels with rectangular pixels")
    normal = np.cross(right, down)
    depth_mm = float(normal @ (center - source))
    principal_px = center_px + axes @ (source - center) / pixel_mm
    return Camera(source, right, down, normal * np.sign(depth_mm), abs(depth_mm), pixel_mm, principal_px)
