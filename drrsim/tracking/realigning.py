"""Tracking a patient who lies off the plan: frames are warped to the plan, and positions taken back."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drrsim.anatomy import Patient
from drrsim.arguments import Floats
from drrsim.engine import Renderer
from drrsim.fluoro.colour import corr_c2g
from drrsim.geometry import Setup, Views
from drrsim.geometry.views import nearest_to_rays
from drrsim.recorded.conversion import homographies, is_featureless
from drrsim.registration import Registration, register

# The frame nearest to the CT's phase matches best, so several are tried across a breath.
_BREATH_S, _TRIES, _GOOD_SIMILARITY = 4.0, 8, 0.95


def first_match(
    patient: Patient,
    setup: Setup,
    time_s: Floats,
    step_at: Callable[[int], tuple[NDArray[Any] | str, Views]],
    pose: Floats | None,
) -> Registration | None:
    """The best match in the first seconds that have frames, or None if there are none."""
    renderer, best = Renderer(patient.replace(isocenter=setup.isocenter, position=setup.position)), None
    next_s, tries = -np.inf, 0
    for step, now_s in enumerate(time_s.tolist()):
        if now_s < next_s:
            continue
        frames, views = step_at(step)
        if isinstance(frames, str) or is_featureless(_greys(frames).astype(np.float32), views.field_mask()):
            continue
        match = register(renderer, _greys(frames), views, best.pose if best and best.found else pose)
        if best is None or (match.found, match.similarity) > (best.found, best.similarity):
            best = match
        next_s, tries = now_s + _BREATH_S / _TRIES - 1e-6, tries + 1
        if tries == _TRIES or (best.found and best.similarity >= _GOOD_SIMILARITY):
            break
    return best


def _greys(frames: NDArray[Any]) -> NDArray[Any]:
    return np.stack([*map(corr_c2g, frames)]) if frames.ndim == 4 else frames


class Realigner:
    """The warp is exact in the plane of the isocentre. Positions come from the true rays at any depth."""

    def __init__(self, pose: Floats, setup: Setup) -> None:
        self.pose, self._setup = pose, setup
        self._latest: tuple[bytes, Floats, NDArray[np.bool_]] | None = None

    def _maps(self, views: Views) -> Floats:
        return homographies(views, views.posed(self.pose, self._setup), self._setup)

    def frames(self, frames: NDArray[Any], views: Views) -> NDArray[Any]:
        """What the planned set-up would show. What the frames lack is NaN, or in uint8 the nearest grey."""
        from scipy.ndimage import map_coordinates

        if self._latest is None or self._latest[0] != views.vectors.tobytes():
            self._latest = views.vectors.tobytes(), *self._sources(views)
        greys, (_, sources, is_seen) = _greys(frames), self._latest
        warped = np.stack(
            [
                map_coordinates(one, at, order=1, mode="nearest")
                for one, at in zip(greys, sources, strict=True)
            ]
        )
        return warped * views.field_mask() if greys.dtype == np.uint8 else np.where(is_seen, warped, np.nan)

    def _sources(self, views: Views) -> tuple[Floats, NDArray[np.bool_]]:
        """The row and column `[tubes, 2, H, W]` that each pixel reads, and whether the frame has them."""
        pixels = np.moveaxis(np.indices(views.shape, float)[::-1], 0, -1)
        sources = _mapped(self._maps(views)[:, None, None], pixels)
        is_seen, offsets = views.sees(sources), sources - views.center_px
        if views.field_radius_px is not None:
            offsets /= (np.linalg.norm(offsets, axis=-1, keepdims=True) / (views.field_radius_px - 1.5)).clip(
                1
            )
        return np.moveaxis((offsets + views.center_px)[..., ::-1], -1, 1), is_seen

    def position_mm(self, planned_mm: Floats, views: Views) -> Floats:
        """Where a point that was found in the warped frames lies in the room. One tube keeps its depth."""
        pixels = _mapped(self._maps(views), views.project(planned_mm, self._setup))
        starts, ends = views.rays(pixels, self._setup)
        along = (ends - starts) / np.linalg.norm(ends - starts, axis=-1, keepdims=True)
        return nearest_to_rays(starts, along, self.pose[:3, :3] @ planned_mm + self.pose[:3, 3])


def _mapped(maps: Floats, pixels: Floats) -> Floats:
    scaled = (maps[..., :2] @ pixels[..., None])[..., 0] + maps[..., 2]
    return scaled[..., :2] / scaled[..., 2:]
