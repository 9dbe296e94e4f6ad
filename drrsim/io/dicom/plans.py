"""The beams and isocentres of an RTPLAN."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset

from drrsim.arguments import Floats, finite
from drrsim.errors import InputError
from drrsim.io.dicom.structures import Structure
from drrsim.io.paths import reading
from drrsim.io.plans import Beam

_SAME_ISOCENTER_MM = 0.1
_SAME_ANGLE_DEG = 1e-3
# Each angle's tag, its direction's, and the direction in which IEC 61217 has it rise.
_ROTATIONS = (
    ("GantryAngle", "GantryRotationDirection", "CW"),
    ("PatientSupportAngle", "PatientSupportRotationDirection", "CC"),
    ("TableTopEccentricAngle", "TableTopEccentricRotationDirection", "CC"),
    ("TableTopPitchAngle", "", ""),
    ("TableTopRollAngle", "", ""),
    ("GantryPitchAngle", "", ""),
)


@dataclass(frozen=True, eq=False)
class StoredBeam:
    """Its angles are read only when asked for, so that a beam we cannot follow still gives its isocentre."""

    path: Path
    number: int
    name: str
    is_setup: bool
    position: str | None
    isocenters_mm: list[Floats]
    points: list[Dataset]

    def __str__(self) -> str:
        return f"{self.number}: {self.name!r}"

    def read(self) -> Beam:
        with reading(self.path):
            if not self.points or self.points[0].get("GantryAngle") in (None, ""):
                raise InputError(f"beam {self} in {self.path} has no gantry angle")
            for axis in ("Vertical", "Longitudinal", "Lateral"):
                places_mm = [point.get(f"TableTop{axis}Position") for point in self.points]
                if (
                    np.ptp([float(one) for one in places_mm if one not in (None, "")] or 0)
                    > _SAME_ISOCENTER_MM
                ):
                    raise InputError(
                        f"the table travels during beam {self} in {self.path}, which is not supported"
                    )
            gantry, couch, eccentric, pitch, roll, nod = (self._course_deg(*tags) for tags in _ROTATIONS)
        if np.abs(shortest_deg(nod)).max() > _SAME_ANGLE_DEG:
            raise InputError(f"beam {self} in {self.path} pitches the gantry, which is not supported")
        # Both turn the patient about the vertical, and the isocentre is given in the patient.
        path_deg = np.column_stack([gantry, couch + eccentric, shortest_deg(pitch), shortest_deg(roll)])
        return Beam(self.number, self.name, self.is_setup, path_deg)

    def _course_deg(self, angle_tag: str, direction_tag: str, rising: str) -> Floats:
        """A control point states only what changes. Its direction holds for the stretch that follows it."""
        course_deg: list[float] = []
        angle_deg, direction = 0.0, "NONE"
        for point in self.points:
            if point.get(angle_tag) not in (None, ""):
                angle_deg = float(finite(f"{angle_tag} of beam {self}", point.get(angle_tag), ()))
            if not course_deg:
                course_deg.append(angle_deg)
            else:
                step_deg = float(shortest_deg(np.array(angle_deg - course_deg[-1])))
                sign = 0 if direction not in ("CW", "CC") else 1 if direction == rising else -1
                if abs(step_deg) <= _SAME_ANGLE_DEG:
                    # Among many control points, a repeated angle is a pause and not a full turn.
                    step_deg = 360 * sign * (len(self.points) == 2 and angle_tag in point)
                elif step_deg * sign < 0:
                    step_deg += 360 * sign
                elif not sign and direction_tag:
                    raise InputError(f"beam {self} in {self.path} changes its {angle_tag} with no direction")
                course_deg.append(course_deg[-1] + step_deg)
            if direction_tag and point.get(direction_tag):
                # Some systems write CCW.
                direction = str(point.get(direction_tag)).upper()[:2]
        return np.array(course_deg)


@dataclass(frozen=True)
class StoredPlan:
    file: str
    uid: str
    label: str
    beams: list[StoredBeam]
    stated_frame: str
    structure_set_uids: set[str]

    @property
    def treating(self) -> list[StoredBeam]:
        """Or the setup fields, if there is nothing else."""
        return [beam for beam in self.beams if not beam.is_setup] or self.beams

    @property
    def isocenters_mm(self) -> list[Floats]:
        return distinct(point for beam in self.treating for point in beam.isocenters_mm)

    def frame_of_reference(self, structures: list[Structure]) -> str:
        """A plan need not state its frame, and then takes its structure set's."""
        inherited = (
            item.frame_of_reference for item in structures if item.set_uid in self.structure_set_uids
        )
        return self.stated_frame or next(inherited, "")


def parse_plan(path: Path, file: str, dataset: Dataset) -> StoredPlan:
    setups = dataset.get("PatientSetupSequence") or ()
    positions = {
        one.get("PatientSetupNumber"): str(one.get("PatientPosition") or "").upper() for one in setups
    }
    beams = []
    items = [*(dataset.get("BeamSequence") or ()), *(dataset.get("IonBeamSequence") or ())]
    for place, item in enumerate(items, 1):
        points = list(item.get("ControlPointSequence") or item.get("IonControlPointSequence") or ())
        setup_number = item.get("ReferencedPatientSetupNumber", next(iter(positions), None))
        isocenters_mm = (
            finite(f"IsocenterPosition in {file}", point.IsocenterPosition, (3,))
            for point in points
            if point.get("IsocenterPosition")
        )
        beams.append(
            StoredBeam(
                path,
                number=place if item.get("BeamNumber") in (None, "") else int(item.BeamNumber),
                name=str(item.get("BeamName") or "").strip(),
                is_setup=item.get("TreatmentDeliveryType") == "SETUP",
                position=positions.get(setup_number) or None,
                isocenters_mm=distinct(isocenters_mm),
                points=points,
            )
        )
    structure_sets = dataset.get("ReferencedStructureSetSequence") or ()
    return StoredPlan(
        file=file,
        uid=str(dataset.get("SOPInstanceUID")),
        label=str(dataset.get("RTPlanLabel") or file),
        beams=beams,
        stated_frame=str(dataset.get("FrameOfReferenceUID") or ""),
        structure_set_uids={str(item.get("ReferencedSOPInstanceUID")) for item in structure_sets},
    )


def distinct(points_mm: Iterable[Floats]) -> list[Floats]:
    kept = np.empty((0, 3))
    for point in points_mm:
        if (np.abs(point - kept).max(axis=1) > _SAME_ISOCENTER_MM).all():
            kept = np.vstack([kept, point])
    return list(kept)


def shortest_deg(angles_deg: Floats) -> Floats:
    return (angles_deg + 180) % 360 - 180
