"""Checking the displacement fields that users bring, and measuring what they do to a mask."""

from collections.abc import Sequence

import numpy as np

from drrsim.anatomy import Volume
from drrsim.arguments import Floats
from drrsim.engine.backends import CpuBackend
from drrsim.engine.deformation import Deformation, Extent, FieldBasis, Survey
from drrsim.engine.locator import Locator
from drrsim.errors import InputError

MAX_DISPLACEMENT_MM = 1000


class GivenField(Deformation):
    """A copy of a user's array, which is used once."""

    _ends_in_air = False
    # The lengths of chords were fitted on chests, and this may be anything.
    caution = 1.6

    def __init__(self, name: str, field: object, host: CpuBackend | None = None) -> None:
        if not isinstance(field, Volume) or field.array.ndim != 4:
            kind = field if isinstance(field, Volume) else type(field).__name__
            raise InputError(f"{name} must be a drrsim.Volume of [z, y, x, 3], not {kind}")
        super().__init__(FieldBasis([field], host), np.eye(3))
        largest_mm = np.maximum(self.basis.floats.max(), -self.basis.floats.min())
        if not largest_mm <= MAX_DISPLACEMENT_MM:
            raise InputError(
                f"{name} holds NaN, or displacements past the limit of {MAX_DISPLACEMENT_MM:,} mm"
            )

    @property
    def surveyed_extent(self) -> Extent:
        # Its motion may also lie in a small part of its grid, where only the peak curvature shows it.
        return Extent(self.survey.reach_mm, self.survey.curvature_per_mm * (1, 4))


def refuse_folding(name: str, survey: Survey, advice: str) -> None:
    if not survey.jacobian > 0:
        place = ", ".join(f"{value:.0f}" for value in survey.worst_mm)
        raise InputError(
            f"{name} folds space: its Jacobian falls to {survey.jacobian:.2g} near ({place}) mm LPS; {advice}"
        )


def as_deformation(name: str, field: object, host: CpuBackend | None = None) -> Deformation:
    """Refuses what is no field, or folds. Whoever makes a `Deformation` has seen to that already."""
    if isinstance(field, Deformation):
        return field
    given = GivenField(name, field, host)
    refuse_folding(name, given.survey, "smooth or weaken it")
    return given


def smallest_jacobian(field: Volume) -> float:
    """The least local ratio of volumes, at any corner of any cell. The field folds unless it is positive."""
    return (field if isinstance(field, Deformation) else GivenField("the field", field)).survey.jacobian


def deformed_centroids_mm(mask: Volume, fields: Sequence[Volume]) -> Floats:
    """The centroid of the mask under each field, `[N, 3]`."""
    locator = Locator(mask)
    return np.concatenate([locator.centroids_mm([as_deformation("the field", field)]) for field in fields])
