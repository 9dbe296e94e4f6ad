"""Where a mask goes under a deformation."""

from collections.abc import Sequence
from hashlib import sha256

import numpy as np

from drrsim import _native
from drrsim.anatomy import Volume
from drrsim.arguments import Floats
from drrsim.engine.backends import CpuBackend
from drrsim.engine.deformation import Deformation, extents
from drrsim.engine.grid import mapped_bounds, mask_grid
from drrsim.engine.prefilter import blurred
from drrsim.errors import InputError
from drrsim.geometry import Setup

REACH, CENTROID = slice(2), 2
# The deformed mask is summed on a lattice of at least this many points across it, and this fine. The error
# grows with the square of the step, and with the field's curvature.
_POINTS_ACROSS, _LONGEST_STEP_MM = 16, 2.1
_MAX_POINTS = 2_000_000
_BATCH_NODES = 500_000


class Locator:
    """Works on the host, on only the nodes around the mask."""

    def __init__(self, mask: Volume, backend: CpuBackend | None = None) -> None:
        mask = mask.cropped().upright()
        across_mm = np.cbrt(mask.array.sum(dtype=np.float64) * mask.voxel_mm3)
        finest_mm = np.cbrt(np.prod(np.add(mask.shape, 1)) * mask.voxel_mm3 / _MAX_POINTS)
        step_mm = max(min(across_mm / _POINTS_ACROSS, _LONGEST_STEP_MM), finest_mm)
        # Blurring keeps the centroid, and makes the sum indifferent to where the lattice falls.
        mask = blurred(mask, step_mm, (step_mm, step_mm))
        self.key = sha256(
            mask.array.tobytes() + mask.affine.tobytes() + bytes(str(mask.shape), "ascii")
        ).digest()
        self._backend = backend or CpuBackend()
        self._grid = mask_grid(mask, Setup(np.zeros(3)), self._backend)
        index_box = np.array([(0, 0, 0), np.add(mask.shape[::-1], 1)])
        self._box_mm = mapped_bounds(self._grid.lps_from_index[:3], index_box)

    def centroids_mm(self, deformations: Sequence[Deformation]) -> Floats:
        return self.find(deformations)[:, CENTROID]

    def find(self, deformations: Sequence[Deformation]) -> Floats:
        """`[N, 3, 3]`: each field's least and greatest value over the mask, and the centroid.

        All share a basis.
        """
        known = [item.places[self.key] for item in deformations if self.key in item.places]
        if len(known) == len(deformations):
            return np.array(known)
        basis, backend = deformations[0].basis, self._backend
        reach_mm = extents(deformations).reach_mm
        sources_mm = self._box_mm - (reach_mm[:, 1].max(axis=0), reach_mm[:, 0].min(axis=0))
        low, high = mapped_bounds(basis.node_from_lps, sources_mm)
        size = np.array(basis.shape[::-1])
        first = np.clip(low - 1, 0, size - 2).astype(int)
        shape = np.clip(high + 3, first + 2, size).astype(int)[::-1] - first[::-1]

        # The rows of `Location` in kernels/arguments.h.
        locations = np.zeros((len(deformations), 3, 3), np.float32)
        locations[:, REACH] = reach_mm
        step = min(max(1, _BATCH_NODES // shape.prod()), len(deformations))
        nodes = np.empty((step, *shape, _native.NODE_FLOATS), np.float32)
        for start in range(0, len(deformations), step):
            batch = deformations[start : start + step]
            basis.compose(batch, backend, basis.floats, nodes[: len(batch)], first.tolist())
            fields = self._grid.bind_fields(basis.node_from_lps, nodes[: len(batch)], first.tolist())
            backend.run(self._grid.kernels.locate(fields, backend.capsule(locations[start : start + step])))
        if not np.isfinite(locations).all():
            raise InputError("the displacement squeezes the target to nothing")
        places, matrix = locations.astype(np.float64), self._grid.lps_from_index
        places[:, CENTROID] = (places[:, CENTROID, None] * matrix[:3, :3]).sum(axis=-1) + matrix[:3, 3]
        return places
