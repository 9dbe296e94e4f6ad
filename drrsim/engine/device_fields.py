"""A user's displacement fields that are on the device already, and stay there."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from drrsim import _native
from drrsim.anatomy import Volume
from drrsim.engine.backends import Array, Backend, CpuBackend
from drrsim.engine.backends.base import Resident
from drrsim.engine.deformation import (
    GIVEN_CURVATURE_FACTORS,
    MAX_DISPLACEMENT_MM,
    Deformations,
    FieldBasis,
    GivenField,
    fields_at_once,
    refuse_folding,
)
from drrsim.engine.surveys import extents_of, least_jacobians, stats_of, survey_shape
from drrsim.engine.target import Locator
from drrsim.errors import InputError

MAX_FIELDS = 1024


class DeviceBasis(FieldBasis):
    """A copy of `fields`, `[N, z, y, x, 3]`. The host reads it only if its values are asked for."""

    def __init__(self, fields: Array, grid: Volume, backend: Backend) -> None:
        self._lay_out(grid, 3 * len(fields), backend if isinstance(backend, CpuBackend) else None)
        size = self.plane_count * math.prod(self.shape)
        floats = backend.empty((size + _native.TAIL_FLOATS,), "float32")
        with backend.on_own_stream():
            floats[size:] = 0
            planes = floats[:size].reshape(len(fields), 3, *self.shape)
            for axis in range(3):
                planes[:, axis] = fields[..., axis]
        self._backend, self._own = backend, Resident(floats)

    @cached_property
    def floats(self) -> NDArray[np.float32]:  # type: ignore[override]
        return self._backend.to_numpy(self._own.array)

    def kept_on(self, backend: Backend) -> Resident:
        return self._own if backend is self._backend else super().kept_on(backend)

    def __reduce__(self) -> tuple[Any, ...]:
        return FieldBasis, ([self.grid.with_array(plane) for plane in self._planes],)


def own_array(array: Array, backend: Backend) -> Array:
    """Checks a user's fields, and gives them as float32 of the backend's library."""
    if not hasattr(array, "__dlpack_device__"):
        raise InputError(f"the array must be one of torch, CuPy or NumPy, not {type(array).__name__}")
    if array.ndim not in (4, 5) or array.shape[-1] != 3 or "float" not in str(array.dtype):
        raise InputError(
            "the array must hold floats [z, y, x, 3] or [N, z, y, x, 3], "
            f"not {array.dtype} of shape {tuple(array.shape)}"
        )
    example = backend.empty((1,), "float32")
    if tuple(array.__dlpack_device__()) != tuple(example.__dlpack_device__()):
        raise InputError(
            f"the array must be on the renderer's device, {backend.device_name}; "
            "a field on the host can also be given as a drrsim.Volume"
        )
    return backend.floats_of(array)


def field_rows(fields: Deformations) -> NDArray[np.int32]:
    """Each entry's place among the fields of its `DeviceBasis`."""
    return fields.blends.view(np.int32)[fields.rows, 2] // 3


def device_deformations(
    array: Array,
    placement: tuple[ArrayLike, ArrayLike, ArrayLike | None],
    backend: Backend,
    locator: Locator | None,
) -> Deformations:
    """Checks and locates `[N, z, y, x, 3]` on the device, and waits for two small tables from there."""
    count = len(array)
    if not 0 < count <= MAX_FIELDS:
        raise InputError(f"the array must hold 1 to {MAX_FIELDS:,} fields, not {count:,}")
    grid = Volume(np.broadcast_to(np.float32(0), tuple(array.shape[1:4])), *placement)
    basis = DeviceBasis(array, grid, backend)
    blends = basis.packed(np.eye(3)[None], None, None).repeat(count, axis=0)
    # Each term's first word is its plane.
    blends.view(np.int32)[:, 2:14:4] += 3 * np.arange(count, dtype=np.int32)[:, None]

    surveys = backend.empty((count, *survey_shape(basis.shape)), "float32")
    step = min(fields_at_once(basis, backend), count)
    memory = backend.empty((step, *basis.shape, _native.NODE_FLOATS), "float32")
    for first in range(0, count, step):
        part, nodes = slice(first, first + step), memory[: count - first]
        basis.compose(blends[part], backend, basis.kept_on(backend).array, nodes)
        outputs = backend.capsule(surveys[part]), None
        backend.run(_native.survey(backend.capsule(nodes), basis.mm_per_node, False, *outputs))
    found = backend.to_numpy(surveys)
    extent = extents_of(found, basis.shape)

    is_sane = np.all(np.abs(extent.range_mm) <= MAX_DISPLACEMENT_MM, axis=(1, 2))
    is_sane &= np.isfinite(extent.curvature_per_mm).all(axis=1)
    for place in np.flatnonzero(~(is_sane & (least_jacobians(found) > 0))).tolist():
        name = f"field {place}" if count > 1 else "the field"
        if not is_sane[place]:
            raise InputError(
                f"{name} holds NaN, or displacements past the limit of {MAX_DISPLACEMENT_MM:,} mm"
            )
        refuse_folding(name, stats_of(found[place], basis.shape, grid), "smooth or weaken it")

    bounds = extent.range_mm, extent.curvature_per_mm * GIVEN_CURVATURE_FACTORS
    fields = Deformations(basis, blends, *bounds, {}, np.arange(count), False, GivenField.refinement)
    if locator is not None:
        fields.places[locator.key] = locator.find(fields)
    return fields
