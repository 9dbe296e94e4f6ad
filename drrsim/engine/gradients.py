"""One set of rays through one grid: its images, their derivatives, and its passes back into volumes."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from drrsim import _native
from drrsim.arguments import Floats
from drrsim.engine.backends import Array, Backend, CpuBackend
from drrsim.engine.deformation import Bend, Displacement
from drrsim.engine.grid import PreparedGrid
from drrsim.engine.values import ValueGrid
from drrsim.errors import InputError
from drrsim.geometry import Views

Runs = Iterable[tuple[slice, Bend | None]]
# Totals are int64, and no sum may pass this.
_MOST_TOTAL = 2.0**62
# The errors of sampled derivatives cancel in a loss only if it has many pixels.
_LEAST_SAMPLED_PIXELS = 128 * 128


@dataclass(frozen=True)
class Casting:
    """`views` are posed already. `pixel_mm` is what the grid is blurred for, if it is."""

    grid: PreparedGrid | ValueGrid
    method: str
    views: Views
    displacement: Displacement | None
    runs_of: Callable[[Views, Displacement | None, float | None], Runs]
    pixel_mm: float | None = None
    rays_across: int = 1
    """Each pixel is the mean of this many rays each way."""
    exact_gradients: bool | None = None

    @property
    def is_exact(self) -> bool:
        """Whether derivatives are traced. The integrals that come with them then differ from `images`."""
        is_small = math.prod(self.views.shape) < _LEAST_SAMPLED_PIXELS
        return self.displacement is not None or (
            is_small if self.exact_gradients is None else self.exact_gradients
        )

    @property
    def backend(self) -> Backend:
        return self.grid.backend

    @cached_property
    def rays(self) -> Views:
        """The views with a pixel for each ray."""
        rows, columns = (side * self.rays_across for side in self.views.shape)
        return self.views if self.rays_across == 1 else self.views.resized((rows, columns))

    def _runs(self) -> Runs:
        return self.runs_of(self.views, self.displacement, self.pixel_mm)

    def _empty(self, *channels: int) -> Array:
        return self.backend.empty((len(self.rays), *channels, *self.rays.shape), "float32")

    def images(self) -> Array:
        integral = self._empty()
        for run, bend in self._runs():
            self.grid.project(self.method, self.rays[run], bend, integral[run])
        return self.averaged(integral)

    def averaged(self, of_rays: Array) -> Array:
        if (across := self.rays_across) == 1:
            return of_rays
        rows, columns = self.views.shape
        with self.backend.on_own_stream():
            return of_rays.reshape(-1, rows, across, columns, across).mean((2, 4))

    def shared_out(self, of_pixels: Array) -> Array:
        """The adjoint of `averaged`."""
        if (across := self.rays_across) == 1:
            return of_pixels
        (rows, columns), of_rays = self.views.shape, self._empty()
        with self.backend.on_own_stream():
            of_rays.reshape(-1, rows, across, columns, across)[...] = (
                of_pixels[:, :, None, :, None] / across**2
            )
        return of_rays

    def check_derivable(self) -> None:
        if self.method != "trilinear":
            raise InputError(
                'the constant voxels of "siddon" have no gradient in the pose, the geometry or a '
                'displacement; use `method="trilinear"`'
            )

    def derivatives(self, pivot_mm: Floats | None = None) -> tuple[Array, Array]:
        """Each ray's integral, and `[N, 6, rows, columns]`: its derivatives by its source and its end in LPS.

        With `pivot_mm` they are by a shift of the patient, and by a turn about that point.
        """
        self.check_derivable()
        integral, derivatives = self._empty(), self._empty(_native.DERIVATIVES)
        for run, bend in self._runs():
            self.grid.derive(
                self.rays[run],
                bend,
                integral[run],
                self._bound(derivatives[run], pivot_mm),
                None,
                self.is_exact,
            )
        return integral, derivatives

    def _bound(self, derivatives: Array, pivot_mm: Floats | None) -> _native.Derivatives:
        grid = self.grid
        pivot = (
            None
            if pivot_mm is None
            else (grid.index_per_mm @ (pivot_mm - grid.lps_from_index[:3, 3])).tolist()
        )
        return _native.Derivatives(self.backend.capsule(derivatives), grid.index_per_mm.tolist(), pivot)

    def vector_gradients(self, derivatives: Array, weights: Array) -> Floats:
        """`[N, 4, 3]`: that of Σ weights × rays by the vectors that are cast, in LPS.

        A ray ends at the panel's centre plus its steps, and a parallel one starts likewise.
        """
        backend, rays, moments = self.backend, self.rays, []
        with backend.on_own_stream():
            weighted = derivatives * weights[:, None]
            both = backend.to_numpy(backend.joined([weighted.sum(2), weighted.sum(3)], 2)).astype(float)
        for sums, center_px in zip(np.split(both, rays.shape[1:], 2), rays.center_px, strict=True):
            moment = np.vecdot(sums, np.arange(sums.shape[2]) - center_px) / self.rays_across
            moments.append(moment[:, 3:] + moment[:, :3] * rays.parallel)
        return np.stack([*np.split(sums.sum(axis=2), 2, 1), *moments], 1)

    def field_gradients(self, weights: Array, take: Callable[[Bend, Array], None]) -> Array:
        """Gives `take` each bend, with the gradient `[fields, z, y, x, 3]` of Σ weights × rays by its nodes.

        The same pass finds what `derivatives` does, and returns the second of those.
        """
        self.check_derivable()
        backend, integral, derivatives = self.backend, self._empty(), self._empty(_native.DERIVATIVES)
        with backend.on_own_stream():
            peak = self.grid.peak()
            steepest = (peak + (peak == 0)) * float(2 * np.abs(self.grid.index_per_mm).sum(axis=0).max())
        scaled, in_units = self._in_whole_numbers(weights, steepest)
        for run, bend in self._runs():
            assert bend is not None
            totals = backend.zeros((*bend.nodes.shape[:-1], 3), "int64")
            adjoint = _native.Adjoint(backend.capsule(scaled[run]), backend.capsule(totals))
            self.grid.derive(
                self.rays[run], bend, integral[run], self._bound(derivatives[run], None), adjoint, True
            )
            take(bend, in_units(totals))
        return derivatives

    def backprojected(self, images: Array) -> Array:
        grid, backend, weights, is_siddon = (
            self.grid,
            self.backend,
            self.shared_out(images),
            self.method == "siddon",
        )
        assert isinstance(grid, ValueGrid)
        if isinstance(backend, CpuBackend) and self.displacement is None:
            result, (rays, _) = backend.empty(grid.shape, "float32"), grid.rays(self.rays, None)
            backend.run(
                grid.kernels.bricks(
                    rays, self.rays.center_px, grid.bound(result), is_siddon, backend.capsule(weights)
                )
            )
            return result
        (scaled, in_units), totals = self._in_whole_numbers(weights, 1), backend.zeros(grid.shape, "int64")
        for run, bend in self._runs():
            inputs = *grid.rays(self.rays[run], bend), self.rays.center_px, grid.bound(totals), is_siddon
            backend.run(grid.kernels.backproject(*inputs, backend.capsule(scaled[run])))
        return in_units(totals)

    def _in_whole_numbers(
        self, weights: Array, most_per_mm: Array | float
    ) -> tuple[Array, Callable[[Array], Array]]:
        """Weights that make the totals as large as is safe, and what turns the totals back into floats.

        No ray adds more to a total than its weight × its length × `most_per_mm`. Nothing is read back.
        """
        backend, rays = self.backend, self.rays
        source, center, *steps = rays.vectors.transpose(1, 0, 2)
        reach_px = max(*rays.shape, *map(abs, rays.center_px))
        longest_mm = (
            2 * np.linalg.norm(abs(center - source) + 2 * reach_px * np.abs(steps).sum(axis=0), axis=1).max()
        )
        scale = _MOST_TOTAL / float(len(rays) * rays.shape[0] * rays.shape[1] * longest_mm)
        with backend.on_own_stream():
            peak = abs(weights).max()
            unit = peak + (peak == 0)
            scaled = weights / unit * (scale / most_per_mm)

        def in_units(totals: Array) -> Array:
            with backend.on_own_stream():
                floats = backend.divided(totals, scale)
                floats *= unit * most_per_mm
                return floats

        return scaled, in_units
