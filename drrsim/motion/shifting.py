"""The fields that shift the target's baseline without folding a breath."""

from collections.abc import Callable, Iterator
from itertools import product

import numpy as np

from drrsim.anatomy import Volume
from drrsim.arguments import Floats
from drrsim.engine.backends import CpuBackend
from drrsim.engine.deformation import Deformation, FieldBasis
from drrsim.motion.model import MotionModel
from drrsim.motion.warping import Trial, relaxed, zero_field

# Every breath takes a shift of this length in any direction.
_SAFE_SHIFT_MM = 4.0
# This leaves room for a blend of two breaths.
_SHIFTED_JACOBIAN = 0.1
# The shift alone keeps this, so that smoothing a deeper breath can always bring it to the above.
_UNBREATHED_JACOBIAN = 0.3
# The Jacobian is linear in the sideways shift, and in that along the body. So within this prism, which holds
# the unit ball, it is least at a corner.
_CORNERS = np.array(
    [(*side, up) for side, up in product(2**0.5 * np.vstack([np.eye(2), -np.eye(2)]), (-1, 1))]
)


class Shifter:
    """`planes` say how far each node goes for 1 mm of shift: sideways, and along the body.

    `split` makes them from `mobility`, which is smoothed wherever the safe shift would fold a phase.
    """

    def __init__(
        self, model: MotionModel, mobility: Volume, split: Callable[[Volume], list[Volume]], host: CpuBackend
    ) -> None:
        self._axes, self._host = mobility.upright().direction, host

        def trials(shares: Volume) -> Iterator[Trial]:
            planes = split(shares)
            yield self._worst_shifted(zero_field(shares), planes), _UNBREATHED_JACOBIAN
            for field, jacobian in zip(model.fields, model.smallest_jacobians, strict=True):
                yield self._worst_shifted(field, planes), min(_SHIFTED_JACOBIAN, jacobian / 2)

        self.planes = split(relaxed(mobility, trials))

    def weights(self, shifts_mm: Floats) -> Floats:
        """Those of the two planes, `[N, 2, 3]`, for shifts `[N, 3]`."""
        along_mm = np.outer((shifts_mm * np.linalg.inv(self._axes)[2]).sum(axis=1), self._axes[:, 2])
        # Fields pull back, so moving the tissue one way reads it from the other.
        return -np.stack([shifts_mm - along_mm, along_mm], axis=1)

    def trial(self, field: Volume) -> Trial:
        """What a further breath must pass to take the safe shift."""
        return self._worst_shifted(field, self.planes), _SHIFTED_JACOBIAN

    def _worst_shifted(self, field: Volume, planes: list[Volume]) -> Deformation:
        basis = FieldBasis([field, *planes], self._host)
        shifts = self.weights(_SAFE_SHIFT_MM * _CORNERS @ self._axes.T)
        shifted = (Deformation(basis, np.vstack([np.eye(3), weights])) for weights in shifts)
        return min(shifted, key=lambda one: one.survey.jacobian)
