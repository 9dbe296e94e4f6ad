"""Frames at coarser and coarser pixels, each with a CT that is as coarse."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drrsim.arguments import Floats
from drrsim.engine import Renderer
from drrsim.geometry import Views
from drrsim.geometry.transforms import moved_points_mm
from drrsim.geometry.views import nearest_to_rays
from drrsim.registration.similarity import PATCH_PX, Images, PatchedFrames

# The coarsest level has at least this many pixels across what is matched.
_COARSEST_SIDE_PX = 24
LEAST_SIDE_PX = 2 * PATCH_PX
_COARSEST_PIXEL_MM = 12.0
# Pixels much finer than the voxels add only noise and time.
_FINEST_PIXEL_VOXELS = 0.55
_MOST_PIXELS = 2_000_000


@dataclass(frozen=True, eq=False)
class Level:
    renderer: Renderer
    views: Views
    frames: Images
    """`[N, H, W]`, NaN where unknown."""
    pixel_mm: float
    """At the patient."""
    has_ramps: bool = True

    @cached_property
    def patches(self) -> PatchedFrames:
        return PatchedFrames(self.frames, self.has_ramps)

    def of_views(self, views: list[int]) -> "Level":
        return (
            self
            if len(views) == len(self.views)
            else replace(self, views=self.views[views], frames=self.frames[views])
        )

    def within(self, wanted: NDArray[np.bool_]) -> "Level":
        """Only these pixels, `[N, H, W]`, in a crop of whole patches."""
        known = wanted & np.isfinite(self.frames)
        spans = [np.flatnonzero(known.any(axis=others)) for others in ((0, 2), (0, 1))]
        (top, rows), (left, columns) = (
            (span[0], np.ptp(span) + 1) if span.size else (0, 1) for span in spans
        )
        shape = -(-rows // PATCH_PX) * PATCH_PX, -(-columns // PATCH_PX) * PATCH_PX
        frames = np.full((len(known), *shape), np.nan, np.float32)
        frames[:, :rows, :columns] = np.where(known, self.frames, np.nan)[:, top:, left:][:, :rows, :columns]
        return replace(self, views=window_of(self.views, top, left, shape), frames=frames)


def window_of(views: Views, top: int, left: int, shape: Any) -> Views:
    """As `Views.crop`, but it may reach beyond the image."""
    center_px = float(views.center_px[0] - left), float(views.center_px[1] - top)
    return replace(views, shape=(int(shape[0]), int(shape[1])), center_px=center_px, field_radius_px=None)


def binned(frames: Images, views: Views, factor: int) -> tuple[Images, Views]:
    """The means of squares of pixels. Those that are left over at the far edges are dropped."""
    if factor == 1:
        return frames, views
    rows, columns = (side // factor for side in views.shape)
    whole = frames[:, : rows * factor, : columns * factor]
    lines: Any = sum(whole[:, first::factor] for first in range(factor))
    means: Any = sum(lines[..., first::factor] for first in range(factor)) / np.float32(factor**2)
    return means, window_of(views, 0, 0, whole.shape[1:]).resized((rows, columns))


class Pyramid:
    """`frames` are `[N, H, W]`, rise with the attenuation, and are NaN where unknown.

    `box_mm` is `[8, 3]`: the corners of what is matched, in the CT. `pose` is about where the patient is.
    """

    def __init__(
        self, renderer: Renderer, frames: Images, views: Views, box_mm: Floats, pose: Floats
    ) -> None:
        self.renderer, self.views, self.frames, self.box_mm = renderer, views, frames, box_mm
        middle_px = np.subtract(views.shape[::-1], 1) / 2
        starts, ends = views.rays(np.tile(middle_px, (len(views), 1)), renderer.setup)
        lengths_mm = np.linalg.norm(ends - starts, axis=1)
        self.beams: Floats = (ends - starts) / lengths_mm[:, None]
        self.crossing_mm = nearest_to_rays(
            starts, self.beams, moved_points_mm(pose[None], box_mm.mean(axis=0))
        )
        depths = (
            1 if views.parallel else np.abs(np.vecdot(self.crossing_mm - starts, self.beams)) / lengths_mm
        )
        panel_px_mm = np.sqrt(np.linalg.norm(np.cross(views.vectors[:, 2], views.vectors[:, 3]), axis=1))
        pixel_mm = float(np.median(panel_px_mm * np.maximum(depths, 0.05)))
        self.side_mm = float(
            min(pixel_mm * math.sqrt(math.prod(views.shape)), np.sort(np.ptp(box_mm, axis=0))[1:].mean())
        )

        least = max(
            _FINEST_PIXEL_VOXELS * renderer.voxel_mm / pixel_mm, math.sqrt(frames.size / _MOST_PIXELS)
        )
        most = min(self.side_mm / _COARSEST_SIDE_PX, _COARSEST_PIXEL_MM) / pixel_mm
        factor = max(min(math.ceil(least), min(views.shape) // (2 * PATCH_PX)), 1)
        frames, views = binned(frames, views, factor)
        self.levels = [Level(renderer.coarsened(factor * pixel_mm), views, frames, factor * pixel_mm)]
        """The coarsest comes first."""
        while (factor := 2 * factor) <= most and min(views.shape) >= 4 * PATCH_PX:
            frames, views = binned(frames, views, 2)
            self.levels.insert(
                0, Level(renderer.coarsened(factor * pixel_mm), views, frames, factor * pixel_mm)
            )

    def shadow(self, level: Level, poses: Floats) -> NDArray[np.bool_]:
        """The rectangle of each view that the box covers in any of these poses, with room to move."""
        corners_mm = moved_points_mm(poses, np.tile(self.box_mm, (len(poses), 1, 1))).reshape(-1, 3)
        pixels = level.views.project(corners_mm, self.renderer.setup)
        low, high = (
            np.nan_to_num(pixels.min(axis=1), nan=-np.inf),
            np.nan_to_num(pixels.max(axis=1), nan=np.inf),
        )
        columns, rows = (
            (np.arange(side) > low[:, [axis]] - PATCH_PX / 2)
            & (np.arange(side) < high[:, [axis]] + PATCH_PX / 2)
            for axis, side in enumerate(level.views.shape[::-1])
        )
        return rows[:, :, None] & columns[:, None]

    def center_mm(self, poses: Floats) -> Floats:
        """For each of `[K, 4, 4]`, the point of the CT in the middle of what the views see of the box."""
        seen_mm = (self.crossing_mm - poses[:, None, :3, 3]) @ poses[:, :3, :3]
        middle_mm, room_mm = (
            self.box_mm.mean(axis=0),
            (np.ptp(self.box_mm, axis=0) - self.side_mm).clip(0) / 2,
        )
        return seen_mm[:, 0].clip(middle_mm - room_mm, middle_mm + room_mm)
