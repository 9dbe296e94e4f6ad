"""Projection matrices that know which patient's coordinates they map."""

from typing import Any

import numpy as np

from drrsim.arguments import Floats


class PatientMatrices(np.ndarray[Any, np.dtype[np.float64]]):
    """Maps `[N, 3, 4]` from LPS, marked so that `Imager.from_matrices` can tell them from the fixed frame's.

    Choosing some of them keeps `lps_from_table`. Any arithmetic gives a plain array.
    """

    lps_from_table: Floats | None = None

    @classmethod
    def of(cls, matrices: Floats, lps_from_table: Floats) -> Floats:
        marked = matrices.view(cls)
        marked.lps_from_table = lps_from_table
        return marked

    def __getitem__(self, index: Any) -> Any:
        chosen = np.asarray(self)[index]
        are_whole = self.ndim == 3 and not isinstance(index, tuple) and chosen.shape[-2:] == (3, 4)
        return (
            self.of(chosen, self.lps_from_table) if are_whole and self.lps_from_table is not None else chosen
        )

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False, /) -> Any:
        return array[()] if return_scalar else np.asarray(array)
