"""A caller's own attenuation on the CT's grid, which rays read as it is, and the adjoint of that."""

from copy import copy

import numpy as np

from drrsim import _native
from drrsim.anatomy import Volume
from drrsim.arguments import Floats
from drrsim.engine.backends import Array, Backend
from drrsim.engine.deformation import Bend
from drrsim.engine.grid import PlacedGrid, hull_of, opened
from drrsim.geometry import Placement, Views


class ValueGrid(PlacedGrid):
    """`ct` gives only the grid, in the order in which it is stored.

    `roughness` decides how finely rays sample. That must not depend on the values, or the
    projection would not be linear in them.
    """

    def __init__(
        self,
        ct: Volume,
        placement: Placement,
        backend: Backend,
        least_taps: int,
        extended: tuple[bool, bool],
        roughness: Floats,
    ) -> None:
        upright = ct.upright()
        super().__init__(upright, placement, backend, least_taps)
        self.shape, self._array = ct.shape, None
        # Each column has one entry, of 1 or −1.
        turn = np.rint(np.linalg.solve(ct.affine[:3, :3], upright.affine[:3, :3]))
        self._order = np.abs(turn).argmax(axis=0).tolist(), (turn.sum(axis=0) < 0).tolist()
        depth, height, width = upright.shape
        hull = hull_of([np.ones(sides, bool) for sides in ((width, height), (height, depth), (depth, width))])
        size = np.add(upright.shape[::-1], _native.BORDER_BEFORE + _native.BORDER_AFTER).tolist()
        self.kernels = _native.Grid(
            size, self.lps_from_index[:3, :3], opened(hull, extended), roughness, 1, None, 0
        )

    def holding(self, array: Array) -> "ValueGrid":
        """`array` is the backend's contiguous float32, which is not copied."""
        grid = copy(self)
        grid._array = array
        return grid

    def copied(self) -> "ValueGrid":
        with self.backend.on_own_stream():
            return self.holding(self.backend.joined([self._array]))

    def bound(self, array: Array) -> _native.Values:
        return _native.Values(self.backend.capsule(array), *self._order)

    def project(self, method: str, views: Views, bend: Bend | None, integral: Array) -> None:
        self._cast(views, bend, method == "siddon", integral, None, None, False)

    def derive(
        self,
        views: Views,
        bend: Bend | None,
        integral: Array,
        derivatives: _native.Derivatives | None,
        adjoint: _native.Adjoint | None,
        is_exact: bool,
    ) -> None:
        self._cast(views, bend, False, integral, derivatives, adjoint, is_exact)

    def _cast(
        self,
        views: Views,
        bend: Bend | None,
        is_siddon: bool,
        integral: Array,
        derivatives: _native.Derivatives | None,
        adjoint: _native.Adjoint | None,
        is_exact: bool,
    ) -> None:
        inputs = *self.rays(views, bend), views.center_px, self.bound(self._array), is_siddon
        self.backend.run(
            self.kernels.cast_values(*inputs, self.backend.capsule(integral), derivatives, adjoint, is_exact)
        )

    def peak(self) -> Array:
        assert self._array is not None
        return abs(self._array).max()
