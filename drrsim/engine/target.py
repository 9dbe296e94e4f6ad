"""The target's thickness and label in each view."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from drrsim import _native
from drrsim.anatomy import Volume
from drrsim.arguments import Floats, finite, whole
from drrsim.engine.backends import Array, Backend, CpuBackend
from drrsim.engine.bending import Bend
from drrsim.engine.grid import mask_grid
from drrsim.engine.levels import levels_of
from drrsim.engine.locator import CENTROID, REACH, Locator
from drrsim.errors import InputError
from drrsim.geometry import Placement, Views

_LONGEST_CHORD_MM = 4.5
# The kernel samples the mask only on its voxel planes, so coarse and small masks are subdivided.
_LEAST_PLANES = 48
_MAX_SUBDIVIDED_VOXELS = 4_000_000


@dataclass(frozen=True)
class LabelOptions:
    threshold_mm: float | None
    opening_px: int
    closing_px: int

    def __post_init__(self) -> None:
        if self.threshold_mm is not None and finite("label_threshold_mm", self.threshold_mm, ()) < 0:
            raise InputError(f"label_threshold_mm must not be negative, but is {self.threshold_mm}")
        whole("label_opening_px", self.opening_px, 0, _native.MAX_ELEMENT_PX)
        whole("label_closing_px", self.closing_px, 0, _native.MAX_ELEMENT_PX)


class TargetRenderer:
    """Unless it `is_located`, a deformed mask keeps its resting centroid, which spares the search."""

    def __init__(
        self, mask: Volume, placement: Placement, backend: Backend, antialias: bool, is_located: bool = True
    ) -> None:
        self._is_located = is_located
        self._mask = mask = mask.upright().compacted()
        self._centroid_mm = mask.centroid_mm()
        self._backend = backend
        self._grid = mask_grid(_subdivided(mask), placement, backend, keeps_counts=antialias)
        self._levels = levels_of(self._grid)

    @cached_property
    def _locator(self) -> Locator:
        return Locator(self._mask, self._backend if isinstance(self._backend, CpuBackend) else None)

    def render(
        self,
        views: Views,
        bend: Bend | None,
        pixel_mm: float | None,
        options: LabelOptions,
        thickness: Array,
        label: Array,
    ) -> Floats:
        """Fills the two arrays, and returns the target's centroid in each view.

        The thickness is averaged over `pixel_mm`, if that is given.
        """
        centroids_mm, near_bend = self._centroid_mm[None].repeat(len(views), axis=0), None
        if bend is not None:
            reach_mm = bend.reach_mm
            if self._is_located:
                places = self._locator.find(bend.deformations)
                centroids_mm = places[bend.field_of_view, CENTROID]
                # Coarser nodes reach further than those that the locator read.
                if bend.basis is bend.deformations[0].basis:
                    reach_mm = places[:, REACH]
            # Few rays meet the target, so they can afford to follow the field closely.
            chord_mm, cell_mm = (
                np.minimum(length, _LONGEST_CHORD_MM) for length in (bend.chord_mm, bend.cell_mm)
            )
            near_bend = replace(bend, reach_mm=reach_mm, chord_mm=chord_mm, cell_mm=cell_mm)

        steps = ((True, options.opening_px), (False, options.closing_px))
        passes = [(opens, ellipse_rows(size_px)) for opens, size_px in steps if size_px > 1]
        # The field cuts the label last, or its rim would be opened too.
        fields = [
            _native.Field(views.center_px, radius)
            for radius in [None] * len(passes) + [views.field_radius_px]
        ]
        backend = self._backend
        labels = [*(backend.empty(label.shape, "bool") for _ in passes), label]
        outputs = backend.capsule(thickness), backend.capsule(labels[0])
        backend.run(
            self._grid.kernels.target(
                *self._grid.rays(views, near_bend), fields[0], *outputs, options.threshold_mm
            )
        )
        for (opens, element), field, (source, result) in zip(
            passes, fields[1:], pairwise(labels), strict=True
        ):
            backend.run(
                _native.morphology(backend.capsule(source), field, backend.capsule(result), opens, element)
            )
        if pixel_mm is not None:
            # A level is wider than the mask, so the range of the field over the mask does not bound it.
            self._levels(pixel_mm).project("trilinear", views, bend, thickness)
        return centroids_mm


def ellipse_rows(size_px: int) -> list[tuple[int, int]]:
    """The first and last column of each row of a disc. It is symmetric, so that it favours no direction."""
    offsets = np.arange(size_px) - (size_px - 1) / 2
    firsts = (np.hypot(offsets[:, None], offsets) <= size_px / 2).argmax(axis=1).tolist()
    return [(first, size_px - 1 - first) for first in firsts]


def _subdivided(mask: Volume) -> Volume:
    """The same interpolated mask on finer voxels. Whole factors keep it exactly."""
    size = np.add(mask.array.shape[::-1], 1)
    step_mm = min(mask.spacing.min(), (size * mask.spacing).max() / _LEAST_PLANES)
    step_mm = max(step_mm, (np.prod(size * mask.spacing) / _MAX_SUBDIVIDED_VOXELS) ** (1 / 3))
    factors = np.maximum(np.rint(mask.spacing / step_mm), 1).astype(int)
    values = mask.array
    for axis, factor in enumerate(factors[::-1]):
        if factor > 1:
            planes = np.pad(np.moveaxis(values, axis, -1).astype(np.float32), ((0, 0), (0, 0), (1, 1)))
            low, rest = np.divmod(np.arange(1, (planes.shape[-1] - 1) * factor), factor)
            share = (rest / factor).astype(np.float32)
            values = np.moveaxis(planes[..., low] * (1 - share) + planes[..., low + 1] * share, -1, axis)
    return Volume(values, mask.spacing / factors, mask.to_lps(1 / factors - 1), mask.direction)
