"""The part of the patient to match on, as the pixels that it shades."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from drrsim.anatomy import Patient, Volume
from drrsim.arguments import Floats, one_of, within
from drrsim.engine import Renderer
from drrsim.engine.grid import PreparedGrid, mask_grid
from drrsim.engine.target import LabelOptions
from drrsim.errors import InputError
from drrsim.motion.regions import RegionDistances
from drrsim.registration.levels import Level
from drrsim.registration.matching import Region

SPINE = "spine"
# The motion model's spine has this much room round the bone.
_SPINE_ROOM_MM = 5.0
_MOST_MARGIN_MM = 100
_SPINES: WeakKeyDictionary[Renderer, PreparedGrid] = WeakKeyDictionary()


def region_of(renderer: Renderer, given: Any, margin_mm: float) -> Region:
    """`given` is a mask, the name of one of the renderer's, or "spine"."""
    from scipy.ndimage import maximum_filter

    margin_mm, backend, channel = (
        within("`margin_mm=`", margin_mm, 0, _MOST_MARGIN_MM),
        renderer.backend,
        None,
    )
    if isinstance(given, str):
        name = one_of("region", given, [*dict.fromkeys([*renderer.label_names, SPINE])])
        if name in renderer.label_names:
            channel = renderer.label_names.index(name)
        else:
            grid = _SPINES.get(renderer) or _SPINES.setdefault(
                renderer, _prepared(renderer, _spine(renderer))
            )
    elif isinstance(given, Volume) and given.array.ndim == 3:
        grid = _prepared(renderer, given)
    else:
        raise InputError(
            f'`region=` must be "spine", the name of a mask, or a mask as a drrsim.Volume, not {given!r:.60}'
        )

    def pixels(level: Level, pose: Floats) -> NDArray[np.bool_]:
        views = level.views.posed(pose, renderer.setup)
        if channel is None:
            grid.project("trilinear", views, None, thickness := backend.empty(level.frames.shape, "float32"))
            shaded = backend.to_numpy(thickness) > 0.5 * grid.voxel_mm
        else:
            shaded = backend.to_numpy(
                level.renderer.cast_target(views, None, LabelOptions(thickness=False))["labels"]
            )[:, channel]
        return maximum_filter(shaded, 2 * round(margin_mm / level.pixel_mm) + 1, axes=(1, 2))

    return pixels


def _prepared(renderer: Renderer, mask: Volume) -> PreparedGrid:
    if not (mask.array > 0).any():
        raise InputError("the region's mask is empty")
    return mask_grid(
        mask.upright().cropped(), renderer.setup, renderer.backend, keeps_counts=False, is_filtered=False
    )


def _spine(renderer: Renderer) -> Volume:
    distances = RegionDistances(Patient(renderer.ct, position=renderer.setup.position))
    spine = distances.placed((distances.from_spine_mm < -_SPINE_ROOM_MM) * 1.0 * distances.body)
    if not spine.array.any():
        raise InputError("no spine was found in this CT; give its mask as `region=`")
    return spine
