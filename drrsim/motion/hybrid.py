"""Random deformations: a blend of two phases, plus a thin-plate spline."""

import numpy as np
from numpy.typing import ArrayLike

from drrsim import _native
from drrsim.anatomy import Volume
from drrsim.arguments import MAX_SEED, Floats, finite, whole, within
from drrsim.engine.backends import CpuBackend
from drrsim.engine.deformation import Deformation, FieldBasis, Spline
from drrsim.errors import InputError
from drrsim.motion.model import MotionModel

LEAST_JACOBIAN = 0.1
_MOST_DRAWS = 200
_MAX_SHIFT_MM = 100


def fit_spline(points_mm: Floats, moves_mm: Floats, smoothing_mm: float = 0) -> Spline:
    """Minimises the squared misses at the points, plus `smoothing_mm` times the bending energy."""
    count = len(points_mm)
    middle_mm = points_mm.mean(axis=0)
    system = np.zeros((count + 4, count + 4))
    # In three dimensions, the bending energy's Green's function is −r / 8π.
    system[:count, :count] = np.linalg.norm(points_mm[:, None] - points_mm, axis=-1)
    system[:count, :count] -= 8 * np.pi * smoothing_mm * np.eye(count)
    system[:count, count:] = np.column_stack([points_mm - middle_mm, np.ones(count)])
    system[count:, :count] = system[:count, count:].T
    solved = np.linalg.solve(system, np.vstack([moves_mm, np.zeros((4, 3))]))
    linear = solved[count:-1].T
    return Spline(points_mm, solved[:count], np.column_stack([linear, solved[-1] - linear @ middle_mm]))


class HybridDraws:
    def __init__(self, model: MotionModel, body: Volume, host: CpuBackend) -> None:
        self._basis, self._body = FieldBasis(model.fields, host), body
        self._body_voxels = np.flatnonzero(body.array)
        if not self._body_voxels.size:
            raise InputError("the CT shows no body in which to place control points")
        # The reference phase itself is no inter-phase field.
        moving = [index for index, field in enumerate(model.fields) if field.array.any()]
        self._phases = moving if len(moving) > 1 else list(range(len(model.fields)))

    def draw(
        self,
        seed: int,
        index: int,
        points: tuple[int, int],
        max_shift_mm: float,
        smoothing_mm: float,
        weights: ArrayLike | None,
    ) -> Deformation:
        key = [whole(name, value, 0, MAX_SEED) for name, value in (("seed", seed), ("index", index))]
        finite("points", points, (2,))
        fewest = whole("the fewest points", points[0], 4, _native.MAX_CONTROL_POINTS)
        most = whole("the most points", points[1], fewest, _native.MAX_CONTROL_POINTS)
        max_shift_mm = within("max_shift_mm", max_shift_mm, 0, _MAX_SHIFT_MM)
        if finite("smoothing_mm", smoothing_mm, ()) < 0:
            raise InputError(f"smoothing_mm must not be negative, but is {smoothing_mm}")
        if weights is not None and np.abs(finite("weights", weights, (2,)) - 0.5).max() > 0.5:
            raise InputError(f"weights must be from 0 to 1, not {weights}")

        rng = np.random.Generator(np.random.Philox(key=np.array(key, np.uint64)))
        for _ in range(_MOST_DRAWS):
            alpha, *drawn = rng.random(3)
            of_phases, of_spline = drawn if weights is None else np.asarray(weights, float)
            planes = np.zeros((self._basis.plane_count, 3))
            for phase, share in zip(rng.permutation(self._phases), (alpha, 1 - alpha), strict=False):
                planes[3 * phase : 3 * phase + 3] = of_phases * share * np.eye(3)
            points_mm = self._points_in_body(rng, rng.integers(fewest, most, endpoint=True))
            moves_mm = rng.normal(size=points_mm.shape)
            lengths_mm = rng.uniform(0, of_spline * max_shift_mm, len(points_mm))
            moves_mm *= (lengths_mm / np.linalg.norm(moves_mm, axis=1))[:, None]
            deformation = Deformation(self._basis, planes, fit_spline(points_mm, moves_mm, smoothing_mm))
            if deformation.survey.jacobian >= LEAST_JACOBIAN:
                return deformation
        raise InputError(
            f"{_MOST_DRAWS} deformations in a row all but folded; lower max_shift_mm, or raise smoothing_mm"
        )

    def _points_in_body(self, rng: np.random.Generator, count: np.integer) -> Floats:
        voxels = np.unravel_index(rng.choice(self._body_voxels, count), self._body.shape)
        return self._body.to_lps(np.column_stack(voxels[::-1]) + rng.uniform(-0.5, 0.5, (count, 3)))
