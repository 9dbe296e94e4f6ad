"""Which rays pass through the first or last slice inside the patient, and so miss unscanned tissue."""

import numpy as np
from numpy.typing import NDArray

from drrsim.anatomy import Volume
from drrsim.arguments import Floats
from drrsim.geometry import Placement, Views

_TISSUE_HU = -500
# A larger image is sampled on a regular grid of about this many pixels a side.
_SAMPLES_PER_SIDE = 128


class CutEnds:
    def __init__(self, upright_ct: Volume, placement: Placement) -> None:
        self._placement = placement
        self._index_from_lps = np.linalg.inv(upright_ct.affine)[:3]
        slices = upright_ct.array
        self._faces = [(-0.5, _body(slices[0])), (len(slices) - 0.5, _body(slices[-1]))]

    def share(self, views: Views) -> Floats:
        """Of each view's rays inside the field, `[N]`."""
        step = max(1, min(views.shape) // _SAMPLES_PER_SIDE)
        rows, columns = (np.arange(step // 2, side, step) for side in views.shape)
        pixels = np.stack(np.meshgrid(columns, rows), axis=-1).astype(np.float64)
        pixels = pixels[views.sees(pixels)]
        rays = (views[index : index + 1].rays(pixels[None], self._placement) for index in range(len(views)))
        return np.divide([self._count_cut(*ends) for ends in rays], max(len(pixels), 1))

    def _count_cut(self, starts_mm: Floats, ends_mm: Floats) -> int:
        starts = self._index_from_lps[:, :3] @ starts_mm[0].T + self._index_from_lps[:, 3:]
        spans = self._index_from_lps[:, :3] @ (ends_mm - starts_mm)[0].T
        is_cut = np.zeros(starts.shape[1], bool)
        for face_z, body in self._faces:
            crosses = np.flatnonzero((starts[2] < face_z) != (starts[2] + spans[2] < face_z))
            along = (face_z - starts[2, crosses]) / spans[2, crosses]
            x, y = np.rint(starts[:2, crosses] + along * spans[:2, crosses]).astype(int)
            on_face = (x >= 0) & (x < body.shape[1]) & (y >= 0) & (y < body.shape[0])
            is_cut[crosses[on_face]] |= body[y[on_face], x[on_face]]
        return int(is_cut.sum())


def _body(slice_hu: NDArray[np.number]) -> NDArray[np.bool_]:
    """Tissue, and what it encloses on all four sides, such as lung."""
    tissue = slice_hu > _TISSUE_HU
    return between(tissue, 0) & between(tissue, 1)


def between(mask: NDArray[np.bool_], axis: int) -> NDArray[np.bool_]:
    """Everything from the first to the last voxel of `mask`, along each line of `axis`."""
    backwards = np.flip(np.logical_or.accumulate(np.flip(mask, axis), axis), axis)
    return np.logical_or.accumulate(mask, axis) & backwards
