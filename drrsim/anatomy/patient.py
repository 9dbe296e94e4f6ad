"""A CT, its target, and how they lie on the treatment table."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from drrsim.anatomy.volume import Volume
from drrsim.arguments import Floats, finite, one_of
from drrsim.errors import InputError
from drrsim.geometry import PATIENT_POSITIONS

if TYPE_CHECKING:
    from drrsim.motion import MotionModel

AIR_HU = -1000
# Interpolation leaves masks slightly outside 0 … 1.
_MASK_ROUNDING = 1e-3


class Patient:
    """`ct` is in HU. `target` is a mask in 0 … 1, on any grid.

    `isocenter` is in LPS, and defaults to the target's centroid, or else the CT's centre.
    `phases` are the volumes of a 4D-CT in breathing order, and `phase_targets` their masks, or None where a
    phase has none. `motion` deforms `ct` and `target` into each phase of a breath.
    """

    def __init__(
        self,
        ct: Volume,
        target: Volume | None = None,
        isocenter: ArrayLike | None = None,
        position: str = "HFS",
        *,
        phases: Sequence[Volume] | None = None,
        phase_targets: Sequence[Volume | None] | None = None,
        motion: "MotionModel | None" = None,
    ) -> None:
        _check_scalar_volume("ct", ct)
        if ct.array.dtype.kind == "f" and not ct.array.max() < np.inf:
            raise InputError("the CT holds NaN or infinity")
        if target is not None:
            _check_mask(target)
        if isocenter is None:
            isocenter = ct.center_mm if target is None else target.centroid_mm()
        self.ct = ct
        self.target = target
        self.isocenter: Floats = finite("isocenter", isocenter, (3,))
        self.position = one_of("patient position", position, PATIENT_POSITIONS)
        self.phases = [ct] if phases is None else list(phases)
        if phase_targets is None:
            phase_targets = [target if phase is ct else None for phase in self.phases]
        self.phase_targets = list(phase_targets)
        self.motion = motion

    def __repr__(self) -> str:
        isocenter = ", ".join(f"{value:.1f}" for value in self.isocenter)
        return f"Patient(ct={self.ct}, target={self.target}, isocenter=({isocenter}), {self.position})"


def _check_scalar_volume(name: str, volume: object) -> None:
    if not isinstance(volume, Volume):
        raise InputError(f"{name} must be a drrsim.Volume, not {type(volume).__name__}")
    if volume.array.ndim != 3:
        raise InputError(f"{name} must be [z, y, x], not of shape {volume.array.shape}")


def _check_mask(target: Volume) -> None:
    _check_scalar_volume("target", target)
    least, most = float(target.array.min()), float(target.array.max())
    if np.isnan(most):
        raise InputError("the target's mask holds NaN")
    if least < -_MASK_ROUNDING or most > 1 + _MASK_ROUNDING:
        raise InputError(f"the target's mask must lie in 0 … 1, but runs from {least:g} to {most:g}")
    if most <= 0:
        raise InputError("the target's mask is empty")
