"""A volume as the kernels read it, in bordered 16-bit counts, and its blurred copies for antialiasing."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drrsim import _native
from drrsim.anatomy import Volume
from drrsim.arguments import Floats
from drrsim.engine.backends import Array, Backend
from drrsim.engine.deformation import Bend, FieldBasis
from drrsim.errors import InputError
from drrsim.geometry import Placement, Views
from drrsim.geometry.transforms import lps_from_table

Rays = tuple[object, _native.Fields | None]

# New voxels are made this many at a time, from only the old ones that they can reach.
_BLOCK_VOXELS = 8

# Roughness is estimated from about this many lines of voxels a side.
_LINES_PER_SIDE = 64
# Objects of only a few voxels reach this; a CT stays more than ten times below it.
_SHARP_ROUGHNESS = 0.5
_SMOOTH = np.array([[0.0] * 3, [1.0] * 3])
# A ray that grazes the face of a constant voxel gains or loses it whole, so it must stray less.
# These scale its chords and its cells.
_SIDDON_SHARES = 0.4, 0.55
# A power of two, so that a mask's half is exact.
_FULL_COUNTS = 32768
# In voxels: farther than any ray goes.
_UNBOUNDED = 1e9

_KEPT_LEVELS = 4
_MOST_ASPECT = 1.5
# No level has more voxels than both this and its grid.
_SMALL_VOXELS = 8_000_000
# Interpolating a level blurs a little more than the pixel does. Finer voxels cut that, and cost time.
_VOXELS_PER_PIXEL = 3
# Pixels finer than this resolve the voxels.
_FINEST_VOXELS = 1.5
# A bend within this many pixels is lost in the blur.
_CHORD_PIXELS = 2.5


def blurred(
    volume: Volume, step_mm: float, boxes_mm: tuple[float, ...], extended: tuple[bool, bool] = (False, False)
) -> Volume:
    """The interpolated volume averaged over a cube of each width in turn, and sampled every `step_mm`.

    One cube of a whole number of steps keeps the total, and two keep the centroid too. `extended` says
    whether the first and the last slice are repeated. The result's are then the ones to repeat.
    """
    values, first = volume.array, np.empty(3)
    # In the order of storage, so that each pass reads runs of neighbouring voxels.
    for axis in sorted(range(3), key=lambda axis: -abs(values.strides[2 - axis])):
        planes, step = np.moveaxis(values, 2 - axis, 0), step_mm / volume.spacing[axis]
        # Interpolation is itself two boxes of one voxel.
        widths = [1, 1, *(boxes_mm / volume.spacing[axis])]
        margin = sum(widths) / 2
        before, after = repeats = extended if axis == 2 else (False, False)
        places = np.arange(-(margin // step) - before, (len(planes) - 1 + margin) // step + 1 + after) * step
        first[axis] = places[0]
        values = np.moveaxis(_filtered(planes, places, widths, repeats), 0, 2 - axis)
    return Volume(values, [step_mm] * 3, volume.to_lps(first), volume.direction)


def _filtered(
    planes: NDArray[np.number], places: Floats, widths: list[float], repeats: tuple[bool, bool]
) -> NDArray[np.float32]:
    result, reach = np.empty((len(places), *planes.shape[1:]), np.float32), sum(widths) / 2
    for start in range(0, len(places), _BLOCK_VOXELS):
        block = places[start : start + _BLOCK_VOXELS]
        sources = np.arange(math.floor(block[0] - reach), block[-1] + reach + 1, dtype=int)
        sources = sources[((sources >= 0) | repeats[0]) & ((sources < len(planes)) | repeats[1])]
        stored = sources.clip(0, len(planes) - 1)
        low, high = stored[0], stored[-1] + 1
        shares = _convolved_boxes(block[:, None] - sources, widths)
        weights = np.add.reduceat(shares, stored.searchsorted(range(low, high)), axis=1)
        # Unlike matmul, einsum starts no BLAS threads, which would go on spinning beside the kernels'.
        factors = weights.astype(np.float32), planes[low:high].astype(np.float32)
        np.einsum("ij,jkl->ikl", *factors, out=result[start : start + _BLOCK_VOXELS])
    return result


def _convolved_boxes(distances: Floats, widths: list[float]) -> Floats:
    """Boxes of unit area and these widths, as a sum of truncated powers."""
    degree, total = len(widths) - 1, np.zeros_like(distances)
    for signs in product((-1, 1), repeat=len(widths)):
        total += math.prod(signs) * np.maximum(np.dot(signs, widths) / 2 - np.abs(distances), 0) ** degree
    return total / (math.factorial(degree) * math.prod(widths))


class PlacedGrid(ABC):
    """The voxels of an upright `volume` with a border round them, and the rays through those."""

    kernels: _native.Grid

    def __init__(self, volume: Volume, placement: Placement, backend: Backend, least_taps: int) -> None:
        self.lps_from_index = lps_from_index = volume.affine
        lps_from_index[:3, 3] = volume.to_lps([-_native.BORDER_BEFORE] * 3)
        self.backend, self._placement, self._least_taps = backend, placement, least_taps
        self.index_per_mm: Floats = np.linalg.inv(lps_from_index[:3, :3]).astype(np.float64)
        self._index_from_table = np.linalg.inv(lps_from_index) @ lps_from_table(placement)

    @abstractmethod
    def derive(
        self,
        views: Views,
        bend: Bend | None,
        integral: Array,
        derivatives: _native.Derivatives | None,
        adjoint: _native.Adjoint | None,
        is_exact: bool,
    ) -> None:
        """Fills `integral` by "trilinear", and whichever of the next two it is given.

        Unless it `is_exact`, straight rays have the derivatives of the marcher's samples.
        """

    @abstractmethod
    def peak(self) -> Array | float:
        """No value is further from zero."""

    def rays(self, views: Views, bend: Bend | None) -> Rays:
        """The first two arguments of a ray-casting kernel."""
        bends = fields = None
        if bend is not None:
            ranges = mapped_bounds(self.index_per_mm, bend.range_mm).reshape(-1, 6)
            by_field = np.column_stack([np.arange(len(ranges)), bend.chord_mm, bend.cell_mm, ranges])
            bends = by_field[bend.field_indices]
            fields = self.bind_fields(bend.basis, bend.nodes, (0, 0, 0))
        vectors = views.vectors_to_cast(self._placement)
        reduced = self.kernels.reduce_views(
            vectors, self._index_from_table, views.parallel, views.center_px, self._least_taps, bends
        )
        return self.backend.capsule(self.backend.upload(reduced)), fields

    def bind_fields(self, basis: FieldBasis, nodes: Array, first: Sequence[int]) -> _native.Fields:
        maps = (basis.node_from_lps @ self.lps_from_index).tolist(), self.index_per_mm.tolist()
        return _native.Fields(self.backend.capsule(nodes), first, *maps)


class PreparedGrid(PlacedGrid):
    """`volume` is upright and cropped. `to_counts` converts it a plane at a time, so no full copy is made.

    `extended` says whether the first and the last slice are repeated without end. With `finds_specks`, beads
    and markers are kept apart from the other voxels, and are integrated exactly. Unless it `is_filtered`, no
    texture holds the voxels, and only `least_taps` decides how finely they are sampled.
    """

    def __init__(
        self,
        volume: Volume,
        to_counts: Callable[[NDArray[Any]], NDArray[np.uint16]],
        value_per_count: float,
        placement: Placement,
        backend: Backend,
        least_taps: int = 1,
        keeps_counts: bool = False,
        extended: tuple[bool, bool] = (False, False),
        finds_specks: bool = False,
        is_filtered: bool = True,
    ) -> None:
        border = _native.BORDER_BEFORE
        nz, ny, nx = (side + border + _native.BORDER_AFTER for side in volume.array.shape)
        voxel_count = nx * ny * nz + _native.TAIL_VOXELS
        if voxel_count >= 2**31:
            raise InputError(f"{volume} has more than 2³¹ voxels once its border is added")
        flat = np.zeros(voxel_count, np.uint16)
        inside = (slice(border, -_native.BORDER_AFTER),) * 3
        bordered = flat[: nx * ny * nz].reshape(ny, nx, nz)
        voxels = bordered[inside]
        depth, height, width = volume.array.shape
        shadows = [np.zeros(shape, bool) for shape in ((width, height), (height, depth), (depth, width))]
        for y in range(height):
            plane = to_counts(volume.array[:, y])
            voxels[y] = plane.T
            occupied = plane > 0
            shadows[0][:, y], shadows[1][y] = occupied.any(axis=0), occupied.any(axis=1)
            shadows[2] |= occupied

        super().__init__(volume, placement, backend, least_taps)
        self.size_bytes, self.voxel_mm = flat.nbytes, np.cbrt(volume.voxel_mm3)
        self._least_chord_mm, self.extended = 0.0, extended
        self._value_per_count = value_per_count
        counts = volume.with_array(np.moveaxis(voxels, 2, 0))
        self._counts = counts if keeps_counts else None
        self._speck_voxels = np.zeros((0, 4), np.float32)
        if finds_specks:
            # One on an extended end is a line, and no speck.
            slices = border + extended[0], border + depth - 1 - extended[1]
            specks, self._speck_voxels = _native.take_specks(bordered.__dlpack__(), volume.spacing, *slices)
        self._specks = [*map(backend.keep, (specks, self._speck_voxels))] if len(self._speck_voxels) else []
        bend_power, line_power = roughness = _roughness(bordered) if is_filtered else _SMOOTH
        self.roughness = roughness if line_power.all() else _SMOOTH
        is_rough = bool(bend_power.sum() > _SHARP_ROUGHNESS**2 * line_power.min())
        is_sharp = least_taps > 1 or is_rough or not is_filtered
        if extended[0]:
            bordered[..., :border] = bordered[..., border, None]
        if extended[1]:
            bordered[..., border + depth :] = bordered[..., border + depth - 1, None]
        self._stored = backend.store(flat, (ny, nx, nz), is_sharp)
        self._hull = hull_of(shadows)
        self._kernels_within = partial(
            _native.Grid,
            size=(nx, ny, nz),
            mm_per_index=self.lps_from_index[:3, :3],
            roughness=roughness,
            value_per_count=value_per_count,
            voxels=None if self._stored.array is None else backend.capsule(self._stored.array),
            texture=self._stored.texture,
            peak_counts=int(flat.max()),
        )
        self.kernels = self._kernels_within(hull=opened(self._hull, extended))

    def counts(self) -> Volume:
        """With the specks. The grid must have kept its counts."""
        assert self._counts is not None
        if not self._specks:
            return self._counts
        whole, taken = self._counts.array.copy(order="K"), self._speck_voxels.astype(int)
        x, y, z = taken[:, :3].T - _native.BORDER_BEFORE
        np.add.at(whole, (z, y, x), taken[:, 3].astype(np.uint16))
        return self._counts.with_array(whole)

    def within_scan(self) -> "PreparedGrid":
        """The same voxels, on which a ray that misses the scanned slices reads zero."""
        grid = copy(self)
        grid.kernels = self._kernels_within(hull=self._hull)
        return grid

    def with_counts(self, counts: Volume, least_chord_mm: float) -> "PreparedGrid":
        """A blurred grid in the same units and on the same device, on which rays need not bend as closely."""
        alike = self._value_per_count, self._placement, self.backend, self._least_taps
        grid = PreparedGrid(counts, _rounded, *alike, extended=self.extended)
        grid._least_chord_mm = least_chord_mm
        return grid

    def project(
        self,
        method: str,
        views: Views,
        bend: Bend | None,
        integral: Array,
        field_of_view_only: bool = False,
        beside: Callable[[], object] | None = None,
    ) -> None:
        """Fills `integral`, and calls `beside` meanwhile. `field_of_view_only` spares most rays beyond it."""
        is_siddon = method == "siddon"
        if bend is not None:
            along, across = _SIDDON_SHARES if is_siddon else (1, 1)
            chord_mm = np.maximum(bend.chord_mm * along, self._least_chord_mm)
            bend = replace(bend, chord_mm=chord_mm, cell_mm=bend.cell_mm * across)
        kernel = self.kernels.siddon if is_siddon else self.kernels.trilinear
        field_of_view = _native.Field(views.center_px, views.field_radius_px if field_of_view_only else None)
        backend, rays = self.backend, self.rays(views, bend)
        output = backend.capsule(integral)
        launch = kernel(*rays, field_of_view, output)
        if beside is None:
            backend.run(launch)
        else:
            backend.run_beside(launch, beside)
        self._add_specks(rays, is_siddon, output, views)

    def derive(
        self,
        views: Views,
        bend: Bend | None,
        integral: Array,
        derivatives: _native.Derivatives | None,
        adjoint: _native.Adjoint | None,
        is_exact: bool,
    ) -> None:
        backend, rays = self.backend, self.rays(views, bend)
        output = backend.capsule(integral)
        if bend is None and derivatives is not None and not is_exact:
            backend.run(self.kernels.derivatives(rays[0], views.center_px, output, derivatives))
        else:
            backend.run(
                self.kernels.cast_values(
                    *rays, views.center_px, None, False, output, derivatives, adjoint, True
                )
            )
        self._add_specks(rays, False, output, views, derivatives, adjoint)

    def _add_specks(
        self,
        rays: Rays,
        is_siddon: bool,
        output: object,
        views: Views,
        derivatives: _native.Derivatives | None = None,
        adjoint: _native.Adjoint | None = None,
    ) -> None:
        if self._specks:
            specks, voxels = (self.backend.capsule(kept.array) for kept in self._specks)
            self.backend.run(
                self.kernels.specks(
                    *rays, specks, voxels, is_siddon, output, views.center_px, derivatives, adjoint
                )
            )

    def peak(self) -> float:
        return np.iinfo(np.uint16).max * self._value_per_count


def mask_grid(
    mask: Volume, placement: Placement, backend: Backend, keeps_counts: bool, is_filtered: bool = True
) -> PreparedGrid:
    def to_counts(values: NDArray[Any]) -> NDArray[np.uint16]:
        return _rounded(values.astype(np.float32).clip(0, 1) * _FULL_COUNTS)

    return PreparedGrid(
        mask,
        to_counts,
        1 / _FULL_COUNTS,
        placement,
        backend,
        keeps_counts=keeps_counts,
        is_filtered=is_filtered,
    )


def _rounded(counts: NDArray[np.float32]) -> NDArray[np.uint16]:
    return (counts + np.float32(0.5)).astype(np.uint16)


def mapped_bounds(matrix: Floats, bounds: Floats) -> Floats:
    """The bounds `[..., 2, 3]` of a box's image under a 3×3 matrix, or a 3×4 one that also shifts."""
    ends = bounds[..., None, :] * matrix[:, :3]
    return np.sort(ends, axis=-3).sum(axis=-1) + matrix[:, 3:].sum(axis=1)


def hull_of(shadows: list[NDArray[np.bool_]]) -> NDArray[np.float64]:
    """The bounds of kernels/arguments.h, beyond which the interpolated volume is zero.

    `shadows` marks where there is matter in the (x, y), (y, z) and (z, x) planes.
    """
    if not shadows[0].any():
        return np.zeros((9, 2))
    axes, diagonals = [], []
    for shadow in shadows:
        first, second = np.add(np.nonzero(shadow), _native.BORDER_BEFORE)
        axes.append((first.min() - 1, first.max() + 1))
        diagonals += [(values.min() - 2, values.max() + 2) for values in (first + second, first - second)]
    return np.array(axes + diagonals, np.float64)


def opened(hull: NDArray[np.float64], extended: tuple[bool, bool]) -> NDArray[np.float64]:
    """Without the bounds that lie beyond an extended end."""
    z_in_slab = np.array([0, 0, 1, 0, 0, 1, -1, 1, 1])
    is_open = (np.outer(z_in_slab, (-1, 1))[..., None] == np.compress(extended, (-1, 1))).any(axis=-1)
    return np.where(is_open, (-_UNBOUNDED, _UNBOUNDED), hull)


def _roughness(bordered: NDArray[np.uint16]) -> NDArray[np.float64]:
    """The two rows of `Roughness` in bindings/tap_choice.h, which decide how finely rays are sampled."""
    powers = np.empty((2, 3))
    for axis, stored_axis in enumerate((1, 0, 2)):
        lines = np.moveaxis(bordered, stored_axis, -1)
        first, second = (-(-side // _LINES_PER_SIDE) for side in lines.shape[:2])
        lines = lines[first // 2 :: first, second // 2 :: second].astype(np.float32)
        for power, terms in enumerate((np.diff(lines, 2, prepend=np.float32(0)), lines.sum(axis=-1))):
            powers[power, axis] = np.square(terms).sum(dtype=np.float64) * first * second
    return powers


def coarse_pixel_mm(views: Views, voxel_mm: float) -> float | None:
    """The size of the pixels at the isocentre, unless they resolve the voxels."""
    sizes_mm, sides_mm = views.pixel_at_isocenter_mm(), np.linalg.norm(views.vectors[:, 2:], axis=-1)
    aspect = (sides_mm.max(axis=1) / sides_mm.min(axis=1)).max()
    if sizes_mm.max() * np.sqrt(aspect) < _FINEST_VOXELS * voxel_mm:
        return None
    if aspect > _MOST_ASPECT:
        raise InputError(
            f"antialias needs nearly square pixels, but these are {aspect:.2g} times as long as wide"
        )
    if not sizes_mm.max() <= 1.01 * sizes_mm.min():
        raise InputError("antialias needs one pixel size at the isocentre; render each tube on its own")
    # Rounding errors must not make a new level, even where the fifth digit is a tie.
    return float(f"{np.round(sizes_mm[0], 8):.4g}")


def levels_of(grid: PreparedGrid) -> Callable[[float], PreparedGrid]:
    """From a pixel's size to its level, of which the last few are kept. `grid` must have kept its counts."""
    return lru_cache(_KEPT_LEVELS)(partial(_level, grid))


def _level(grid: PreparedGrid, pixel_mm: float) -> PreparedGrid:
    if pixel_mm < _FINEST_VOXELS * (voxel_mm := grid.voxel_mm):
        return grid
    counts = grid.counts()
    step_mm, box_mm = pixel_mm / _VOXELS_PER_PIXEL, pixel_mm
    finest_mm = voxel_mm * min(np.cbrt(counts.array.size / _SMALL_VOXELS), 1)
    if step_mm < finest_mm:
        # Interpolating this level supplies the rest of the pixel's variance.
        step_mm, box_mm = finest_mm, np.sqrt(pixel_mm**2 - 2 * finest_mm**2)
    return grid.with_counts(blurred(counts, step_mm, (box_mm,), grid.extended), _CHORD_PIXELS * pixel_mm)
