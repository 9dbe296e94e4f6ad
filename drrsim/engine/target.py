"""The target's thickness and label in each view."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drrsim import _native
from drrsim.anatomy import Volume
from drrsim.arguments import finite, whole
from drrsim.engine.backends import Array, Backend
from drrsim.engine.grid import PreparedGrid
from drrsim.errors import InputError
from drrsim.geometry import Placement, Views

# A power of two, so that one half is exact.
_FULL_COUNTS = 32768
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
    def __init__(self, mask: Volume, placement: Placement, backend: Backend) -> None:
        mask = mask.cropped().upright()
        self.centroid_mm = mask.centroid_mm()
        self._backend = backend
        self._grid = PreparedGrid(_subdivided(mask), _to_counts, 1 / _FULL_COUNTS, placement, backend)

    def render(self, views: Views, options: LabelOptions) -> tuple[Array, Array]:
        steps = ((True, options.opening_px), (False, options.closing_px))
        passes = [(opens, ellipse_rows(size_px)) for opens, size_px in steps if size_px > 1]
        # The field cuts the label last, or its rim would be opened too.
        fields = [
            _native.Field(views.center_px, radius)
            for radius in [None] * len(passes) + [views.field_radius_px]
        ]

        backend, shape = self._backend, (len(views), *views.shape)
        thickness, label = backend.empty(shape, "float32"), backend.empty(shape, "bool")
        outputs = backend.capsule(thickness), backend.capsule(label)
        backend.run(
            self._grid.kernels.target(
                self._grid.upload_views(views), fields[0], *outputs, options.threshold_mm
            )
        )
        for (opens, element), field in zip(passes, fields[1:], strict=True):
            source, label = backend.capsule(label), backend.empty(shape, "bool")
            backend.run(_native.morphology(source, field, backend.capsule(label), opens, element))
        return thickness, label


def ellipse_rows(size_px: int) -> list[tuple[int, int]]:
    """The first and last column of each row of a disc. It is symmetric, so that it favours no direction."""
    offsets = np.arange(size_px) - (size_px - 1) / 2
    firsts = (np.hypot(offsets[:, None], offsets) <= size_px / 2).argmax(axis=1).tolist()
    return [(first, size_px - 1 - first) for first in firsts]


def _to_counts(mask: NDArray[Any]) -> NDArray[np.uint16]:
    return (mask.astype(np.float32).clip(0, 1) * _FULL_COUNTS + 0.5).astype(np.uint16)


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
