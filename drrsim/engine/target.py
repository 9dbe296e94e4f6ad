"""Where the target goes under a deformation, and its thickness and label in each view."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from drrsim import _native
from drrsim.anatomy import Volume
from drrsim.arguments import Floats, finite, whole
from drrsim.engine.backends import Array, Backend, CpuBackend
from drrsim.engine.deformation import Bend, Deformation, Deformations, FieldBasis, as_deformation
from drrsim.engine.grid import PreparedGrid, blurred, levels_of, mapped_bounds, mask_grid
from drrsim.errors import InputError
from drrsim.geometry import Placement, Setup, Views

RANGE, CENTROID = slice(2), 2
# The deformed mask is summed on a lattice of at least this many points across it, and this fine. The error
# grows with the square of the step, and with the field's curvature.
_POINTS_ACROSS, _LONGEST_STEP_MM = 16, 2.1
_MAX_POINTS = 2_000_000
# Nodes that are composed at once: a CPU keeps them in its cache.
_CPU_NODES, _GPU_NODES = 500_000, 32_000_000

_LONGEST_CHORD_MM = 4.5
# The kernel samples the mask only on its voxel planes, so coarse and small masks are subdivided.
_LEAST_PLANES = 48
_MAX_SUBDIVIDED_VOXELS = 4_000_000


class Locator:
    """Works on only the nodes around the mask, and by default on the host."""

    def __init__(self, mask: Volume, backend: Backend | None = None) -> None:
        mask = mask.cropped().upright()
        across_mm = np.cbrt(mask.array.sum(dtype=np.float64) * mask.voxel_mm3)
        finest_mm = np.cbrt(np.prod(np.add(mask.shape, 1)) * mask.voxel_mm3 / _MAX_POINTS)
        step_mm = max(min(across_mm / _POINTS_ACROSS, _LONGEST_STEP_MM), finest_mm)
        # Blurring keeps the centroid, and makes the sum indifferent to where the lattice falls.
        self.mask = mask = blurred(mask, step_mm, (step_mm, step_mm))
        self.key = sha256(mask.array.tobytes() + mask.affine.tobytes() + str(mask.shape).encode()).digest()
        self._backend = backend or CpuBackend()
        self._node_budget = _CPU_NODES if isinstance(self._backend, CpuBackend) else _GPU_NODES
        self._grid = mask_grid(mask, Setup(np.zeros(3)), self._backend, keeps_counts=False, is_filtered=False)
        index_box = np.array([(0, 0, 0), np.add(mask.shape[::-1], 1)])
        self._box_mm = mapped_bounds(self._grid.lps_from_index[:3], index_box)

    def centroids_mm(self, deformations: Sequence[Deformation]) -> Floats:
        return self.find(deformations)[:, CENTROID]

    def find(self, deformations: Sequence[Deformation]) -> Floats:
        """`[N, 3, 3]`: each field's least and greatest value over the mask, and the centroid.

        All share a basis.
        """
        batch = Deformations.of(deformations)
        if self.key in batch.places:
            return batch.places[self.key][batch.rows]
        batch, of_entry = batch.distinct()
        basis, backend = batch.basis, self._backend
        range_mm, blends = batch.range_mm[batch.rows], batch.blends[batch.rows]
        sources_mm = self._box_mm - (range_mm[:, 1].max(axis=0), range_mm[:, 0].min(axis=0))
        low, high = mapped_bounds(basis.node_from_lps, sources_mm)
        size = np.array(basis.shape[::-1])
        first = np.clip(low - 1, 0, size - 2).astype(int)
        shape = np.clip(high + 3, first + 2, size).astype(int)[::-1] - first[::-1]

        # The rows of `Location` in kernels/arguments.h.
        locations = np.zeros((len(blends), 3, 3), np.float32)
        locations[:, RANGE] = range_mm
        found, kept = backend.upload(locations), basis.kept_on(backend)
        step = min(max(1, self._node_budget // shape.prod()), len(blends))
        nodes = backend.empty((step, *shape.tolist(), _native.NODE_FLOATS), "float32")
        for start in range(0, len(blends), step):
            some = blends[start : start + step]
            basis.compose(some, backend, kept.array, nodes[: len(some)], first.tolist())
            rows = backend.capsule(found[start : start + step])
            backend.run(self.search(basis, nodes[: len(some)], rows, first.tolist()))
        return self.places(backend.to_numpy(found))[of_entry]

    def search(
        self,
        basis: FieldBasis,
        nodes: Array,
        locations: object,
        first: Sequence[int] = (0, 0, 0),
        draws: object = None,
    ) -> _native.Launch:
        """The launch that completes `locations`, which begin with the range of each whole field."""
        return self._grid.kernels.locate(self._grid.bind_fields(basis, nodes, first), locations, draws)

    def places(self, locations: NDArray[np.float32]) -> Floats:
        """What `find` returns, from what `search` leaves."""
        if not np.isfinite(locations).all():
            raise InputError("the displacement squeezes the target to nothing")
        places, matrix = locations.astype(np.float64), self._grid.lps_from_index
        places[:, CENTROID] = (places[:, CENTROID, None] * matrix[:3, :3]).sum(axis=-1) + matrix[:3, 3]
        return places


@dataclass(frozen=True)
class LabelOptions:
    threshold_mm: float | None = None
    opening_px: int = 0
    closing_px: int = 0
    thickness: bool = True
    """Whether `thicknesses` is wanted. For a label map it takes much memory, and some time."""

    def __post_init__(self) -> None:
        if self.threshold_mm is not None and finite("label_threshold_mm", self.threshold_mm, ()) < 0:
            raise InputError(f"label_threshold_mm must not be negative, but is {self.threshold_mm}")
        whole("label_opening_px", self.opening_px, 0, _native.MAX_ELEMENT_PX)
        whole("label_closing_px", self.closing_px, 0, _native.MAX_ELEMENT_PX)

    @property
    def needs_thickness(self) -> bool:
        return self.thickness or self.threshold_mm is not None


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

    def thickness_grid(self, pixel_mm: float | None) -> PreparedGrid:
        return self._grid if pixel_mm is None else self._levels(pixel_mm)

    @cached_property
    def _locator(self) -> Locator:
        return Locator(self._mask, self._backend if isinstance(self._backend, CpuBackend) else None)

    @cached_property
    def device_locator(self) -> Locator:
        """For fields that the host does not have. Its `find` waits for the device."""
        return Locator(self._mask, self._backend)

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
            range_mm = bend.range_mm
            if self._is_located:
                places = self._locator.find(bend.deformations)
                centroids_mm = places[bend.field_indices, CENTROID]
                # Coarser nodes reach further than those that the locator read.
                if bend.basis is bend.deformations.basis:
                    range_mm = places[:, RANGE]
            # Few rays meet the target, so they can afford to follow the field closely.
            chord_mm = np.minimum(bend.chord_mm, _LONGEST_CHORD_MM)
            cell_mm = np.minimum(bend.cell_mm, _LONGEST_CHORD_MM)
            near_bend = replace(bend, range_mm=range_mm, chord_mm=chord_mm, cell_mm=cell_mm)

        backend, rays = self._backend, self._grid.rays(views, near_bend)
        with smoothed(backend, views, options, label) as (circle, raw):
            outputs = backend.capsule(thickness), backend.capsule(raw)
            backend.run(self._grid.kernels.target(*rays, circle, *outputs, options.threshold_mm))
        if pixel_mm is not None:
            # A level is wider than the mask, so the range of the field over the mask does not bound it.
            self._levels(pixel_mm).project("trilinear", views, bend, thickness)
        return centroids_mm


@contextmanager
def smoothed(
    backend: Backend, views: Views, options: LabelOptions, label: Array
) -> Iterator[tuple[_native.Field, Array]]:
    """Yields the field to cast a label in, and its array. That is then opened and closed into `label`."""
    steps = ((True, options.opening_px), (False, options.closing_px))
    passes = [(opens, ellipse_rows(size_px)) for opens, size_px in steps if size_px > 1]
    # The field of view cuts the label last, or its rim would be opened too.
    radii_px = [None] * len(passes) + [views.field_radius_px]
    circles = [_native.Field(views.center_px, radius_px) for radius_px in radii_px]
    labels = [*(backend.zeros(label.shape, "bool") for _ in passes), label]
    yield circles[0], labels[0]
    for step, (opens, element) in enumerate(passes):
        source, result = map(backend.capsule, labels[step : step + 2])
        backend.run(_native.morphology(source, circles[step + 1], result, opens, element))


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


def deformed_centroids_mm(mask: Volume, fields: Sequence[Volume]) -> Floats:
    """The centroid of the mask under each field, `[N, 3]`."""
    locator = Locator(mask)
    return np.concatenate([locator.centroids_mm([as_deformation("the field", field)]) for field in fields])
