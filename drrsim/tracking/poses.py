"""Which views a run has been trained for."""

import numpy as np

from drrsim.data.recipes.angles import Steps
from drrsim.errors import InputError
from drrsim.geometry import Imager
from drrsim.geometry.views import ANGLES, Views
from drrsim.tracking.run import Run

_ANGLE_TOLERANCE_DEG = 0.5
_GEOMETRY_TOLERANCE_MM = 0.01


def nominal_views(run: Run) -> Views:
    """Each angle is zero if training covered that, and otherwise the middle one of those it did."""
    angles_deg = []
    for name in ANGLES:
        angles = getattr(run.recipe.pose, name)
        trained_deg = angles.angles_deg if isinstance(angles, Steps) else [np.mean(angles)]
        angles_deg.append(0 if _covers(angles, 0) else trained_deg[len(trained_deg) // 2])
    return run.imager.views(*angles_deg)


def trained_views(run: Run, views: Views) -> Views:
    """The same pose at the run's own size. `views` may also have the imager's full size."""
    tubes = run.imager.tubes
    if not isinstance(views, Views):
        raise InputError(f"views must come from imager.views(...), not be {type(views).__name__}")
    if tuple(views.poses["tube"].tolist()) != tubes:
        raise InputError(
            f"views must be one pose of the tubes {tubes}, not {views.poses['tube'].tolist()[:8]}"
        )
    pose = views.poses[0]
    own = _posed(run.imager, pose)
    if not _is_same(views, own) and not _is_same(views, _posed(run.full_imager, pose)):
        raise InputError("these views are of another imager, or another size, than the run was trained for")
    for name in ANGLES:
        if not _covers(angles := getattr(run.recipe.pose, name), pose[name]):
            trained = (
                angles
                if isinstance(angles, Steps)
                else " to ".join(f"{end:g}" for end in dict.fromkeys(angles))
            )
            raise InputError(
                f"a {name.removesuffix('_deg')} angle of {pose[name]:g}° is outside the training, which had "
                f"{trained}"
            )
    if (shift_mm := np.linalg.norm(pose["shift_mm"])) > run.margin_mm:
        raise InputError(
            f"a table shift of {shift_mm:.1f} mm is outside the training, which allows {run.margin_mm:.1f} mm"
        )
    return own


def _posed(imager: Imager, pose: np.void) -> Views:
    gantry, couch, pitch, roll = (pose[name] for name in ANGLES)
    return imager.views(gantry * imager.on_gantry, couch, pitch, roll, pose["shift_mm"])


def _is_same(views: Views, own: Views) -> bool:
    if (views.shape, views.center_px, views.parallel) != (own.shape, own.center_px, own.parallel):
        return False
    # A step's error adds up across the panel.
    gaps_mm = (views.vectors - own.vectors) * np.array([[1], [1], [own.shape[1]], [own.shape[0]]])
    return bool(np.abs(gaps_mm).max() <= _GEOMETRY_TOLERANCE_MM)


def _covers(angles: tuple[float, ...], angle_deg: float) -> bool:
    if isinstance(angles, Steps):
        # Fine steps cover the angles between them, and coarse ones do not.
        gaps_deg = np.abs((angles.angles_deg - angle_deg + 180) % 360 - 180)
        return bool(gaps_deg.min() <= min(angles.step, 5) / 2 + 1e-6)
    low, high = angles
    return (angle_deg - low + _ANGLE_TOLERANCE_DEG) % 360 <= high - low + 2 * _ANGLE_TOLERANCE_DEG
