"""Checking the displacement fields that users bring, and measuring what they do to a mask."""

from collections.abc import Sequence

import numpy as np

from drrsim.anatomy import Volume
from drrsim.arguments import Floats
from drrsim.engine.deformation import Deformation, Extent, FieldBasis, Survey
from drrsim.engine.locator import Locator
from drrsim.errors import InputError

MAX_DISPLACEMENT_MM = 1000


class GivenField(Deformation):
    """A copy of a user's array, which is used once."""

    _ends_in_air = False

    def __init__(self, name: str, field: object) -> None:
        if not isinstance(field, Volume) or field.array.ndim != 4:
            kind = field if isinstance(field, Volume) else type(field).__name__
            raise InputError(f"{name} must be a drrsim.Volume of [z, y, x, 3], not {kind}")
        super().__init__(FieldBasis([field]), np.eye(3))
        largest_mm = np.maximum(self.basis.floats.max(), -self.basis.floats.min())
        if not largest_mm <= MAX_DISPLACEMENT_MM:
            raise InputError(
                f"{name} holds NaN, or displacements past the limit of {MAX_DISPLACEMENT_MM:,} mm"
            )

    @property
    def extent(self) -> Extent:
        return self.survey


def refuse_folding(name: str, survey: Survey, advice: str) -> None:
    if not survey.jacobian > 0:
        place = ", ".join(f"{value:.0f}" for value in survey.worst_mm)
        raise InputError(
            f"{name} folds space: its Jacobian falls to {survey.jacobian:.2g} near ({place}) mm LPS; {advice}"
        )


def as_deformation(name: str, field: object) -> Deformation:
    """Refuses what is no field, or folds. Whoever makes a `Deformation` has seen to that already."""
    if isinstance(field, Deformation):
        return field
    given = GivenField(name, field)
    refuse_folding(name, given.survey, "smooth or weaken it")
    return given


def check_field(name: str, field: object) -> float:
    """As `as_deformation`, but returns the smallest Jacobian."""
    return as_deformation(name, field).survey.jacobian


def smallest_jacobian(field: Volume) -> float:
    """The least local ratio of volumes, at any corner of any cell. The field folds unless it is positive."""
    return GivenField("the field", field).survey.jacobian


def deformed_centroids_mm(mask: Volume, fields: Sequence[Volume]) -> Floats:
    """The centroid of the mask under each field, `[N, 3]`."""
    locator = Locator(mask)
    return np.concatenate([locator.find([as_deformation("the field", field)])[0] for field in fields])
