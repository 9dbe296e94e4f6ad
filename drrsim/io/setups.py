"""How a plan or a recorded image says that the patient lies."""

from dataclasses import dataclass, field

from drrsim.anatomy import Volume
from drrsim.arguments import Floats
from drrsim.errors import InputError
from drrsim.geometry import PATIENT_POSITIONS
from drrsim.io.bounds import lies_inside

GIVE_ISOCENTER = "give isocenter=(x, y, z) (--isocenter)"


@dataclass(frozen=True, eq=False)
class StatedSetup:
    """`isocenter_mm` is in LPS. It and `position` are None where the file does not give them."""

    file: str
    isocenter_mm: Floats | None
    position: str | None
    frame_of_reference: str
    referenced_beam: tuple[str, int] | None = field(default=None, kw_only=True)
    """A plan's UID and a beam's number."""

    def isocenter_in(self, ct: Volume, frame_of_reference: str | None) -> Floats | None:
        """Image files and saved patients have no frame of reference to compare."""
        if self.isocenter_mm is None:
            return None
        if frame_of_reference and self.frame_of_reference not in ("", frame_of_reference):
            raise InputError(
                f"{self.file} is of another frame of reference than the CT, so its isocentre is no point of "
                f"the CT; to use its angles alone, {GIVE_ISOCENTER}"
            )
        if not lies_inside(self.isocenter_mm, ct):
            x, y, z = self.isocenter_mm
            raise InputError(
                f"the isocentre of {self.file}, ({x:g}, {y:g}, {z:g}), lies outside the CT; {GIVE_ISOCENTER}"
            )
        return self.isocenter_mm


def supported(position: str) -> str:
    if position not in PATIENT_POSITIONS:
        kind, known = " (decubitus)" if position.endswith(("DL", "DR")) else "", ", ".join(PATIENT_POSITIONS)
        raise InputError(f"the patient position {position}{kind} is not supported, only {known}")
    return position
