"""Displacement fields: held as the few numbers that make them, checked, and evaluated on a device."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby
from typing import Any, Self, overload
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from drrsim import _native
from drrsim.anatomy import Volume
from drrsim.arguments import Floats, asks_gradient, refuse_gradient
from drrsim.engine.backends import Array, Backend, CpuBackend
from drrsim.engine.backends.base import Resident
from drrsim.engine.chords import chords_and_cells_mm
from drrsim.engine.surveys import Extent, FieldStats, stats_of, survey_shape
from drrsim.errors import InputError

_NO_POINTS, _NO_AFFINE, _NO_SHRINKAGE = np.zeros((0, 2, 3)), [[0.0] * 4] * 3, [0.0] * 6

MAX_DISPLACEMENT_MM = 1000
# A user's field may move only a small part of its grid, where only the peak curvature shows it.
GIVEN_CURVATURE_FACTORS = (1, 4)

Indices = NDArray[np.intp]
Displacement = Volume | Sequence[Volume]

# Fields are composed this many nodes at a time: on a CPU, enough small views to keep each thread busy.
_NODES_PER_THREAD, _MOST_NODES = 700_000, 32_000_000
# Under averaged pixels, nodes may lie this many pixels apart. A field then stays in the cache.
_NODE_PIXELS = 1.55
_MOST_PINNED_BYTES = 1 << 25


@dataclass(frozen=True)
class Spline:
    """u(p) = affine · (p, 1) + Σ weights[i] · |p − points_mm[i]|."""

    points_mm: Floats
    weights: Floats
    affine: Floats


@dataclass(frozen=True)
class Shrinkage:
    """All within `radius_mm` of the centre is scaled by `scale`. The effect ends at `outer_radius_mm`."""

    center_mm: Floats
    radius_mm: float
    outer_radius_mm: float
    scale: float


class FieldBasis:
    """Volumes on one grid, as scalar planes: three for a field and one for any other.

    `host` does what must be done on the CPU.
    """

    is_used_once = False
    tensor: Any = None
    """`[fields, z, y, x, 3]`, if these are copies of a tensor's that asks for their gradient."""
    tensor_version = 0
    """Torch's count of the changes to it, when it was copied."""

    def __init__(self, volumes: Sequence[Volume], host: CpuBackend | None = None) -> None:
        grid = volumes[0]
        components = (np.moveaxis(item.array.reshape(*grid.shape, -1), -1, 0) for item in volumes)
        planes = [*chain.from_iterable(components)]
        self._lay_out(grid, len(planes), host)
        self.floats = np.zeros(len(planes) * np.prod(self.shape) + _native.TAIL_FLOATS, np.float32)
        with np.errstate(over="ignore"):
            for stored, plane in zip(self._planes, planes, strict=True):
                stored[...] = plane

    def _lay_out(self, grid: Volume, plane_count: int, host: CpuBackend | None) -> None:
        self.host, self.grid, self.plane_count = host or CpuBackend(), grid, plane_count
        # The kernels interpolate between two nodes, so a lone one is repeated.
        self.shape = tuple(max(side, 2) for side in grid.shape)
        if math.prod(self.shape) > _native.MAX_NODES:
            raise InputError(f"{grid} is past the limit of {_native.MAX_NODES:,} nodes for a field")
        self.mm_per_node: list[list[float]] = grid.affine[:3, :3].tolist()
        self.node_from_lps: Floats = np.linalg.inv(grid.affine)[:3].astype(np.float64)
        self._offered: tuple[tuple[bytes, str], NDArray[np.float32]] | None = None
        self._kept: WeakValueDictionary[Backend, Resident] | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_kept": None, "_offered": None}

    def kept_on(self, backend: Backend) -> Resident:
        """`floats` on the device. All who hold the result share one copy."""
        if self._kept is None:
            self._kept = WeakValueDictionary()
        return self._kept.get(backend) or self._kept.setdefault(backend, backend.keep(self.floats))

    def bound(self, backend: Backend, floats: Array) -> _native.Basis:
        """`floats` is this basis on the backend's device."""
        return _native.Basis(backend.capsule(floats), self.plane_count, self.shape[::-1], self.mm_per_node)

    @property
    def _planes(self) -> NDArray[np.float32]:
        return self.floats[: -_native.TAIL_FLOATS].reshape(-1, *self.shape)

    @cached_property
    def plane_extents(self) -> tuple[Floats, Floats]:
        """Each plane's least and greatest value, `[planes, 2]`, and its curvatures, `[planes, 2]`."""
        units = np.eye(self.plane_count)[..., None] * (1, 0, 0)
        stats = [Deformation(self, unit).field_stats for unit in units]
        ranges = np.array([plane.range_mm[:, 0] for plane in stats])
        return ranges, np.array([plane.curvature_per_mm for plane in stats])

    @cached_property
    def halved(self) -> "FieldBasis":
        """Every other node. A deformation's blend serves it too."""
        planes = np.pad(self._planes, [(0, 0), (0, 1), (0, 1), (0, 1)], "edge")[:, ::2, ::2, ::2].copy()
        placement = 2 * self.grid.spacing, self.grid.origin, self.grid.direction
        return FieldBasis([Volume(plane, *placement) for plane in planes], self.host)

    def bounds(self, weights: Floats, shrinkage: Shrinkage | None) -> Extent:
        """Those of the blends with weights `[N, planes, 3]`, for which nothing is evaluated."""
        used = np.flatnonzero(weights.any(axis=(0, 2)))
        range_mm, curvature = np.zeros((len(weights), 2, 3)), np.zeros((len(weights), 2, 3))
        ranges, curvatures = self.plane_extents
        # Planes are summed one by one, so neither the batch nor unused planes change a bit.
        for plane in used.tolist():
            weight = weights[:, plane, None]
            ends_mm = ranges[plane, :, None] * weight
            range_mm += np.where(weight < 0, ends_mm[:, ::-1], ends_mm)
            curvature += np.abs(weight) * curvatures[plane, :, None]
        if shrinkage is None:
            return Extent(range_mm, np.linalg.norm(curvature, axis=-1))
        range_mm += np.array([[-1], [1]]) * shrinkage.radius_mm * abs(1 - shrinkage.scale)
        return Extent(range_mm, np.full((len(weights), 2), np.inf))

    def packed(
        self, weights: Floats, spline: Spline | None, shrinkage: Shrinkage | None
    ) -> NDArray[np.float32]:
        """A row for each of the weights `[N, planes, 3]`, as `Blend` in kernels/arguments.h."""
        origin, points, affine, shrinking = self.grid.origin, _NO_POINTS, _NO_AFFINE, _NO_SHRINKAGE
        if spline is not None:
            points = np.stack([spline.points_mm - origin, spline.weights], axis=1)
            affine = np.column_stack([spline.affine[:, :3], spline.affine @ (*origin, 1)]).tolist()
        if shrinkage is not None:
            radii_mm = shrinkage.radius_mm * shrinkage.scale, shrinkage.outer_radius_mm
            shrinking = [*shrinkage.center_mm - origin, *radii_mm, 1 / shrinkage.scale - 1]
        return _native.pack_blends(weights, points, affine, shrinking)

    def offer(self, blend: NDArray[np.float32], nodes: NDArray[np.float32], backend: CpuBackend) -> None:
        """Keeps the latest nodes, since a field that has just been drawn is usually rendered next."""
        self._offered = (blend.tobytes(), backend.instruction_set), nodes

    def withdraw(self) -> None:
        """Frees the nodes on offer."""
        self._offered = None

    def claim(self, blends: NDArray[np.float32], backend: Backend) -> NDArray[np.float32] | None:
        """The nodes on offer, if they are what `compose` would give."""
        offered, self._offered = self._offered, None
        if offered is None or len(blends) > 1 or not isinstance(backend, CpuBackend):
            return None
        return offered[1] if offered[0] == (blends.tobytes(), backend.instruction_set) else None

    def compose(
        self,
        blends: NDArray[np.float32],
        backend: Backend,
        floats: Array,
        nodes: Array,
        first: Sequence[int] = (0, 0, 0),
    ) -> None:
        """Fills `nodes` from node `first` (x, y, z) on. `floats` is this basis on the backend's device."""
        table = backend.capsule(backend.upload(blends))
        backend.run(_native.compose(self.bound(backend, floats), table, first, backend.capsule(nodes), None))


def fields_at_once(basis: FieldBasis, backend: Backend) -> int:
    """How many of its fields to compose in one launch."""
    budget = _NODES_PER_THREAD * backend.threads if isinstance(backend, CpuBackend) else _MOST_NODES
    return max(1, min(budget, _MOST_NODES) // math.prod(basis.shape))


class Deformation(Volume):
    """A displacement field that is evaluated when it is used, on the renderer's device.

    `Breathing.hybrid` and `Breathing.follow` make them, and they serve wherever a field's `Volume` does. One
    shares its arrays with the motion model, and adds about 2 kB to them.

    Args:
        basis: The scalar planes that it blends.
        weights: `[planes, 3]`. The field is Σ weights[i] × plane i, in mm LPS.
        spline: A thin-plate spline that is added to that.
        shrinkage: A scaling of the CT that the sum then reads.

    Example:
        >>> field = drrsim.motion.Breathing(drrsim.phantoms.dynamic(spacing_mm=5)).hybrid(seed=0)
        >>> field.array.shape
        (61, 49, 73, 3)
    """

    # A motion model's grid holds the whole body.
    _ends_in_air = True
    refinement = 1.0
    """Rays follow the field this many times more closely than its curvature asks."""

    def __init__(
        self,
        basis: FieldBasis,
        weights: Floats,
        spline: Spline | None = None,
        shrinkage: Shrinkage | None = None,
    ) -> None:
        self._hold(basis, basis.packed(weights[None], spline, shrinkage)[0], shrinkage is None)
        self._makings = None if spline else (weights, shrinkage)

    def _hold(self, basis: FieldBasis, blend: NDArray[np.float32], is_smooth: bool) -> None:
        grid = basis.grid
        self.spacing, self.origin, self.direction = grid.spacing, grid.origin, grid.direction
        self.basis, self.blend, self.is_smooth = basis, blend, is_smooth
        self.places: dict[bytes, Floats] = {}
        """What a `Locator` has found already, by its key."""
        self._extent: Extent | None = None
        self._field_stats: FieldStats | None = None

    def __repr__(self) -> str:
        return f"Deformation(on the grid of {self.basis.grid})"

    @property
    def shape(self) -> tuple[int, ...]:
        """The grid's size in nodes, as (z, y, x)."""
        return self.basis.shape

    @property
    def array(self) -> NDArray[Any]:  # type: ignore[override]
        """The vectors in mm LPS, float32 `[z, y, x, 3]`. They are read-only, and evaluated anew each time."""
        values = self._on_host()[0, ..., :3].copy()
        values.flags.writeable = False
        return values

    @property
    def field_stats(self) -> FieldStats:
        """The field's range, curvature and smallest Jacobian, which are measured on first use."""
        # Python 3.11's cached_property holds a lock for the whole class, on which a forked child would hang.
        self._field_stats = self._field_stats or self._measured()
        return self._field_stats

    def _measured(self) -> FieldStats:
        self.basis.withdraw()
        nodes, backend = self._on_host(), self.basis.host
        surveys = np.empty((1, *survey_shape(self.shape)), np.float32)
        layout = self.basis.mm_per_node, self._ends_in_air
        backend.run(_native.survey(backend.capsule(nodes), *layout, backend.capsule(surveys), None))
        self.basis.offer(self.blend, nodes, backend)
        return stats_of(surveys[0], self.shape, self)

    @property
    def weights(self) -> Floats:
        """`[planes, 3]`: the weight of each of the basis's planes."""
        return _native.blend_weights(self.blend[None], self.basis.plane_count)[0]

    @property
    def extent(self) -> Extent:
        """Bounds on the field. Without a spline they follow from the basis, and nothing is evaluated."""
        if self._extent is None and self._makings is not None:
            bounds = self.basis.bounds(self._makings[0][None], self._makings[1])
            self._extent = Extent(bounds.range_mm[0], bounds.curvature_per_mm[0])
        return self._extent or self.field_stats

    def _on_host(self) -> NDArray[np.float32]:
        nodes = np.empty((1, *self.shape, _native.NODE_FLOATS), np.float32)
        self.basis.compose(self.blend[None], self.basis.host, self.basis.floats, nodes)
        return nodes


@dataclass(frozen=True, eq=False)
class Deformations(Sequence[Deformation]):
    """Fields that share a basis, held as whole arrays with a row for each of F fields.

    It indexes like a list of them, and also with an array. The renderer and the locator take it whole.
    """

    basis: FieldBasis
    blends: NDArray[np.float32]
    range_mm: Floats
    """`[F, 2, 3]`, as in `Extent`."""
    curvature_per_mm: Floats
    """`[F, 2]`, likewise."""
    places: dict[bytes, Floats]
    """What a `Locator` finds, `[F, 3, 3]`, by its key. With it the locator has nothing to do."""
    rows: Indices
    """`[len(self)]`: which field each entry is. One that is repeated in a row is evaluated once."""
    is_smooth: bool = True
    """Whether every other node serves for coarse pixels."""
    refinement: float = 1.0

    @staticmethod
    def blended(
        basis: FieldBasis,
        weights: Floats,
        shrinkage: Shrinkage | None = None,
        places: dict[bytes, Floats] | None = None,
    ) -> "Deformations":
        """The fields with these weights `[F, planes, 3]`, and no spline."""
        bounds, blends = basis.bounds(weights, shrinkage), basis.packed(weights, None, shrinkage)
        extent, rows = (bounds.range_mm, bounds.curvature_per_mm), np.arange(len(weights))
        return Deformations(basis, blends, *extent, places or {}, rows, shrinkage is None)

    @staticmethod
    def of(fields: Sequence[Deformation]) -> "Deformations":
        """Gathers single fields that share a basis. A batch is returned as it is."""
        if isinstance(fields, Deformations):
            return fields
        runs = [list(same) for _, same in groupby(fields, id)]
        each = [run[0] for run in runs]
        keys = set.intersection(*(set(one.places) for one in each))
        return Deformations(
            each[0].basis,
            _stacked([one.blend[None] for one in each]),
            np.array([one.extent.range_mm for one in each]),
            np.array([one.extent.curvature_per_mm for one in each]),
            {key: np.array([one.places[key] for one in each]) for key in keys},
            np.arange(len(runs)).repeat([*map(len, runs)]),
            all(one.is_smooth for one in each),
            each[0].refinement,
        )

    @staticmethod
    def joined(parts: Sequence["Deformations"]) -> "Deformations":
        """One after the other. All must share a basis."""
        if any(part.basis is not parts[0].basis for part in parts):
            raise ValueError("only deformations that share a basis can be joined")
        starts = np.cumsum([0, *(len(part.blends) for part in parts)])
        keys = set.intersection(*(set(part.places) for part in parts))
        return Deformations(
            parts[0].basis,
            _stacked([part.blends for part in parts]),
            np.concatenate([part.range_mm for part in parts]),
            np.concatenate([part.curvature_per_mm for part in parts]),
            {key: np.concatenate([part.places[key] for part in parts]) for key in keys},
            np.concatenate([part.rows + start for part, start in zip(parts, starts, strict=False)]),
            all(part.is_smooth for part in parts),
            parts[0].refinement,
        )

    def repeated(self, times: int) -> Self:
        """Each entry `times` times in a row, as the views of several tubes need."""
        return replace(self, rows=self.rows.repeat(times))

    def distinct(self) -> tuple[Self, Indices]:
        """The entries without their repeats in a row, and the place of each entry among those."""
        is_new = np.ones(len(self), bool)
        is_new[1:] = self.rows[1:] != self.rows[:-1]
        return self[is_new], is_new.cumsum() - 1

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> Deformation: ...
    @overload
    def __getitem__(self, index: slice | NDArray[Any]) -> Self: ...
    def __getitem__(self, index: int | slice | NDArray[Any]) -> Deformation | Self:
        rows = self.rows[index]
        return replace(self, rows=rows) if rows.ndim else self._single(int(rows))

    def __iter__(self) -> Iterator[Deformation]:
        # Repeats are one object, so that a list of them is evaluated once too.
        for row, repeats in groupby(self.rows.tolist()):
            yield from [self._single(row)] * len([*repeats])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} fields)"

    def _single(self, row: int) -> Deformation:
        one = Deformation.__new__(Deformation)
        one._hold(self.basis, self.blends[row].copy(), self.is_smooth)
        one.refinement = self.refinement
        one._extent = Extent(self.range_mm[row], self.curvature_per_mm[row])
        one.places = {key: places[row] for key, places in self.places.items()}
        return one


def _stacked(tables: list[NDArray[np.float32]]) -> NDArray[np.float32]:
    """A table of blends is only as wide as its control points need."""
    width = max(table.shape[1] for table in tables)
    return np.concatenate(
        [one if one.shape[1] == width else np.pad(one, [(0, 0), (0, width - one.shape[1])]) for one in tables]
    )


class GivenField(Deformation):
    """A copy of a user's array, which is used once."""

    _ends_in_air = False
    # The lengths of chords were fitted on chests, and this may be anything.
    refinement = 1.6

    def __init__(self, name: str, field: object, host: CpuBackend | None = None) -> None:
        if not isinstance(field, Volume) or field.array.ndim != 4:
            kind = field if isinstance(field, Volume) else type(field).__name__
            raise InputError(f"{name} must be a drrsim.Volume of [z, y, x, 3], not {kind}")
        refuse_gradient(name, field.tensor)
        # A tensor on a GPU may have changed since its volume was made.
        field = field if field.tensor is None else field.with_array(field.tensor)
        super().__init__(FieldBasis([field], host), np.eye(3))
        self.is_smooth, self.basis.is_used_once = False, True
        largest_mm = np.maximum(self.basis.floats.max(), -self.basis.floats.min())
        if not largest_mm <= MAX_DISPLACEMENT_MM:
            raise InputError(
                f"{name} holds NaN, or displacements past the limit of {MAX_DISPLACEMENT_MM:,} mm"
            )

    @property
    def extent(self) -> Extent:
        return Extent(self.field_stats.range_mm, self.field_stats.curvature_per_mm * GIVEN_CURVATURE_FACTORS)


def refuse_folding(name: str, stats: FieldStats, advice: str) -> None:
    if not stats.jacobian > 0:
        place = ", ".join(f"{value:.0f}" for value in stats.worst_mm)
        raise InputError(
            f"{name} folds space: its Jacobian falls to {stats.jacobian:.2g} near ({place}) mm LPS; {advice}"
        )


def as_deformation(name: str, field: object, host: CpuBackend | None = None) -> Deformation:
    """Refuses what is no field, or folds. Whoever makes a `Deformation` has seen to that already."""
    if isinstance(field, Deformation):
        return field
    given = GivenField(name, field, host)
    refuse_folding(name, given.field_stats, "smooth or weaken it")
    return given


def tensors_of(displacement: object) -> list[Any]:
    """The torch tensors that its fields come from, each once."""
    each = displacement if isinstance(displacement, list | tuple) else [displacement]
    for basis in (one.basis for one in each if isinstance(one, Deformation | Deformations)):
        if asks_gradient(basis.tensor) and basis.tensor._version != basis.tensor_version:
            raise InputError("the tensor has changed since `Renderer.deformation` copied it; call that again")
    found = (getattr(getattr(one, "basis", one), "tensor", None) for one in each)
    return [*{id(tensor): tensor for tensor in found if tensor is not None}.values()]


def smallest_jacobian(field: Volume) -> float:
    """The least local ratio of volumes, at any corner of any cell. The field folds unless it is positive."""
    return (field if isinstance(field, Deformation) else GivenField("the field", field)).field_stats.jacobian


@dataclass(frozen=True)
class Bend:
    """A run of views, and their fields on the device."""

    views: slice
    deformations: Deformations
    field_indices: Indices
    """For each view, its place in `deformations`."""
    basis: FieldBasis
    """That of `nodes`."""
    nodes: Array
    range_mm: Floats
    """`[fields, 2, 3]`: the least and the greatest displacement."""
    chord_mm: Floats
    """`[fields]`: how far a ray may run straight."""
    cell_mm: Floats
    """`[fields, 2]`: across the beam, how far small and large cells may take the field as linear."""


class FieldEvaluator:
    """Keeps each basis on the device for as long as its owner keeps it."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._host = backend if isinstance(backend, CpuBackend) else None
        self._resident: WeakKeyDictionary[FieldBasis, Resident] = WeakKeyDictionary()

    def bends(self, displacement: Displacement, view_count: int, pixel_mm: float | None) -> Iterator[Bend]:
        """Each takes over the last one's memory. `pixel_mm` is what the image will be averaged over."""
        start, node_mm = 0, _NODE_PIXELS * (pixel_mm or 0)
        for batch in self._batches(displacement, view_count, node_mm):
            fields, of_view = batch.distinct()
            basis = _basis_for(fields, node_mm)
            refuse_gradient("the displacement", basis.tensor)
            floats, blends = self._on_device(basis), fields.blends[fields.rows]
            range_mm, spacing_mm = fields.range_mm[fields.rows], fields.basis.grid.spacing.min()
            curvature = fields.curvature_per_mm[fields.rows]
            chord_mm, cell_mm = chords_and_cells_mm(curvature, spacing_mm, fields.refinement)
            step = min(fields_at_once(basis, self._backend), len(fields))
            memory = ready = basis.claim(blends, self._backend)
            if memory is None:
                memory = self._backend.empty((step, *basis.shape, _native.NODE_FLOATS), "float32")
            for first in range(0, len(fields), step):
                part = slice(first, first + step)
                low, high = of_view.searchsorted((first, first + step)).tolist()
                nodes = memory[: len(blends[part])]
                if ready is None:
                    basis.compose(blends[part], self._backend, floats, nodes)
                views, bounds = (
                    slice(start + low, start + high),
                    (range_mm[part], chord_mm[part], cell_mm[part]),
                )
                yield Bend(views, fields[part], of_view[low:high] - first, basis, nodes, *bounds)
            start += len(batch)

    def _batches(self, displacement: Displacement, view_count: int, node_mm: float) -> Iterator[Deformations]:
        """Each has an entry for each of its views, and can be composed in one launch."""
        if not isinstance(displacement, Sequence) or isinstance(displacement, str):
            field = as_deformation("the displacement", displacement, self._host)
            yield Deformations.of([field]).repeated(view_count)
            return
        if len(displacement) != view_count:
            raise InputError(
                f"displacement must be one field or one for each view, but there are {len(displacement)} "
                f"fields for {view_count} views; with several tubes, repeat each field for each tube"
            )
        if isinstance(displacement, Deformations):
            yield displacement
            return
        start = 0
        for _, group in groupby(displacement, lambda field: _family(field, node_mm)):
            fields: list[Any] = [*group]
            if not isinstance(fields[0], Deformation):
                name = "the displacement" + f" of view {start}" * (len(fields) < view_count)
                fields = [as_deformation(name, fields[0], self._host)] * len(fields)
            yield Deformations.of(fields)
            start += len(fields)

    def _on_device(self, basis: FieldBasis) -> Array:
        if basis.is_used_once and basis.floats.nbytes <= _MOST_PINNED_BYTES:
            return self._backend.upload(basis.floats)
        if basis not in self._resident:
            self._resident[basis] = basis.kept_on(self._backend)
        return self._resident[basis].array


def _basis_for(fields: Deformation | Deformations, node_mm: float) -> FieldBasis:
    """At half its resolution, if its nodes then lie no more than `node_mm` apart."""
    basis = fields.basis
    return basis.halved if fields.is_smooth and 2 * basis.grid.spacing.max() <= node_mm else basis


def _family(field: object, node_mm: float) -> int:
    """Equal for fields that can be composed in one launch."""
    return id(_basis_for(field, node_mm) if isinstance(field, Deformation) else field)
