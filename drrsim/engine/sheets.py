"""Which rays cross the marked parts of flat sheets in a CT. This is found on the host under every backend."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from drrsim import _native
from drrsim.anatomy import Volume
from drrsim.arguments import Floats
from drrsim.engine.backends import CpuBackend
from drrsim.geometry import Placement, Views
from drrsim.geometry.transforms import lps_from_table

# Neighbouring Fibonacci numbers. Unlike rows and columns, their lattice samples any edge evenly.
_LATTICE_STEP, _LATTICE_RAYS = 1597, 2584


class Sheet(NamedTuple):
    marks: NDArray[np.bool_]
    """`[rows, columns]`"""
    origin: Floats
    """The centre of the first mark. This and the steps are (x, y, z) in the CT's indices."""
    column_step: Floats
    row_step: Floats

    @classmethod
    def across(cls, axis: int, index: float, marks: NDArray[np.bool_]) -> "Sheet":
        """Square to the x, y or z axis, with `marks` laid out as that slice of the CT's array is."""
        column_step, row_step = np.delete(np.eye(3), axis, axis=0)
        return cls(marks, index * np.eye(3)[axis], column_step, row_step)


class Sheets:
    def __init__(self, sheets: Iterable[Sheet], ct: Volume, placement: Placement, host: CpuBackend) -> None:
        index_from_table = np.linalg.inv(ct.affine) @ lps_from_table(placement)

        def sheet_from_table(sheet: Sheet) -> Floats:
            steps = sheet.column_step, sheet.row_step
            index_from_sheet = np.eye(4)
            index_from_sheet[:3] = np.column_stack([*steps, np.cross(*steps), sheet.origin])
            return np.linalg.solve(index_from_sheet, index_from_table)[:3].astype(np.float64)

        self._host = host
        self._native = _native.Sheets(
            [(sheet_from_table(sheet).tolist(), sheet.marks) for sheet in sheets if sheet.marks.any()]
        )

    def share(self, views: Views) -> Floats:
        """Of each view's rays inside the field, `[N]`."""
        host, shares = self._host, np.zeros(len(views), np.float32)
        offsets_px = _sampled_offsets_px(views.shape, views.center_px, views.field_radius_px)
        if offsets_px.size:
            vectors = host.capsule(np.ascontiguousarray(views.vectors, np.float32))
            host.run(
                self._native.crossings(
                    vectors, views.parallel, host.capsule(offsets_px), host.capsule(shares)
                )
            )
        return shares.astype(np.float64)


@lru_cache(16)
def _sampled_offsets_px(
    shape: tuple[int, int], center_px: tuple[float, float], radius_px: float | None
) -> NDArray[np.float32]:
    """`[2, rays]`: right and down from the panel's centre. A small image has all of its pixels here."""
    if shape[0] * shape[1] <= _LATTICE_RAYS:
        pixels = np.indices(shape)[::-1].reshape(2, -1)
    else:
        places = np.outer((1, _LATTICE_STEP), np.arange(_LATTICE_RAYS)) % _LATTICE_RAYS
        pixels = (2 * places + 1) * np.array(shape[::-1])[:, None] // (2 * _LATTICE_RAYS)
    offsets = pixels - np.array(center_px)[:, None]
    return np.ascontiguousarray(offsets[:, np.hypot(*offsets) <= (radius_px or np.inf)], np.float32)
