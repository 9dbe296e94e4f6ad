"""The isocentres of an RTPLAN."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from pydicom.dataset import Dataset

from drrsim.arguments import Floats, finite
from drrsim.io.dicom.structures import Structure

_SAME_ISOCENTER_MM = 0.1


@dataclass(frozen=True)
class Plan:
    file: str
    label: str
    isocenters_mm: list[Floats]
    stated_frame: str
    structure_set_uids: set[str]

    def frame_of_reference(self, structures: list[Structure]) -> str:
        """A plan need not state its frame, and then takes its structure set's."""
        inherited = (
            item.frame_of_reference for item in structures if item.set_uid in self.structure_set_uids
        )
        return self.stated_frame or next(inherited, "")


def read_plan(file: str, dataset: Dataset) -> Plan:
    beams = [*(dataset.get("BeamSequence") or ()), *(dataset.get("IonBeamSequence") or ())]
    treating = [beam for beam in beams if beam.get("TreatmentDeliveryType") != "SETUP"]
    isocenters_mm = distinct(
        finite(f"IsocenterPosition in {file}", point.IsocenterPosition, (3,))
        for beam in treating or beams
        for point in beam.get("ControlPointSequence") or beam.get("IonControlPointSequence") or ()
        if point.get("IsocenterPosition")
    )
    structure_sets = dataset.get("ReferencedStructureSetSequence") or ()
    return Plan(
        file=file,
        label=str(dataset.get("RTPlanLabel") or file),
        isocenters_mm=isocenters_mm,
        stated_frame=str(dataset.get("FrameOfReferenceUID") or ""),
        structure_set_uids={str(item.get("ReferencedSOPInstanceUID")) for item in structure_sets},
    )


def distinct(points_mm: Iterable[Floats]) -> list[Floats]:
    kept: list[Floats] = []
    for point in points_mm:
        if all(np.abs(point - other).max() > _SAME_ISOCENTER_MM for other in kept):
            kept.append(point)
    return kept
