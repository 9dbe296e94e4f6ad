"""The forecasting paper's normalisation of positions, its equations 2 and 3."""

from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from drrsim.arguments import Floats
from drrsim.data.recipes.imaging import Vector
from drrsim.motion import Breathing

# The baseline shift that may be left after the patient is set up.
RESIDUAL_MM = 5.0


class Scale(BaseModel):
    """From the planning day alone: the treatment day's amplitude is not known in advance."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)
    middle_mm: Vector
    """From the isocentre, along LPS."""
    amplitude_mm: Vector
    """The farthest that the target goes from there, along each axis."""

    @classmethod
    def of(cls, breathing: Breathing) -> Self:
        return cls.spanning(breathing.path_mm - breathing.patient.isocenter)

    @classmethod
    def spanning(cls, offsets_mm: Floats) -> Self:
        low_mm, high_mm = np.nanmin(offsets_mm, axis=0), np.nanmax(offsets_mm, axis=0)
        return cls(
            middle_mm=((low_mm + high_mm) / 2).tolist(), amplitude_mm=((high_mm - low_mm) / 2).tolist()
        )

    @property
    def unit_mm(self) -> Floats:
        return np.add(self.amplitude_mm, RESIDUAL_MM)

    def normalised(self, offsets_mm: Any) -> Floats:
        return (offsets_mm - np.array(self.middle_mm)) / self.unit_mm
