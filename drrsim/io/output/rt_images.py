"""Views as DICOM RT Images."""

from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import uid
from pydicom.datadict import dictionary_VR
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.valuerep import format_number_as_ds

import drrsim
from drrsim.errors import InputError
from drrsim.geometry import Placement, Views
from drrsim.io.dicom.files import scan
from drrsim.io.dicom.rt_geometry import tags_of

# With these, a clinic's archive files an image under the patient and beside the CT.
_IDENTITY = (
    *("PatientName", "PatientID", "IssuerOfPatientID", "PatientBirthDate", "PatientSex"),
    *("StudyInstanceUID", "StudyID", "StudyDate", "StudyTime", "AccessionNumber", "FrameOfReferenceUID"),
)
# The standard demands these, and lets them be empty.
_EMPTY = (
    *("PatientBirthDate", "PatientSex", "ReferringPhysicianName", "AccessionNumber", "OperatorsName"),
    *("PatientOrientation", "RadiationMachineName", "PrimaryDosimeterUnit"),
)
_FULL_SCALE = 65535
_INTENSITY_TAGS = {
    "counts": {"PixelIntensityRelationship": "LIN", "PixelIntensityRelationshipSign": 1},
    "line_integral": {"PixelIntensityRelationship": "LOG", "PixelIntensityRelationshipSign": -1},
}


def identity_in(path: Path) -> dict[str, str]:
    slices = scan(path).slices
    identities = {tuple(one.text(keyword) for keyword in _IDENTITY) for one in slices}
    if len(identities) != 1:
        raise InputError(
            f"{path} holds CTs of {len(identities)} patients, studies or frames of reference; to copy an "
            "identity, name a folder that has one"
        )
    tags = dict(zip(_IDENTITY, identities.pop(), strict=True))
    return {keyword: text for keyword, text in tags.items() if text or not keyword.endswith("UID")}


class RtImageWriter:
    """One study, with a series for each layer and tube. Without an `identity`, it names nobody."""

    def __init__(self, patient: Placement, identity: Mapping[str, str] | None = None) -> None:
        self._patient, self._start = patient, datetime.now().replace(microsecond=0)
        self._series: defaultdict[tuple[str, int], str] = defaultdict(_new_uid)
        self._counts: defaultdict[tuple[str, int], int] = defaultdict(int)
        study = _new_uid()
        self._shared = {
            **dict.fromkeys(_EMPTY, ""),
            "SpecificCharacterSet": "ISO_IR 192",
            "SOPClassUID": uid.RTImageStorage,
            "Modality": "RTIMAGE",
            "ImageType": ["DERIVED", "SECONDARY", "DRR"],
            "ConversionType": "WSD",
            "Manufacturer": "drrsim",
            "SoftwareVersions": drrsim.__version__,
            "RTImageDescription": "Simulated for research. Not for clinical use.",
            "PatientName": "drrsim^simulation",
            # A shared ID would merge every export into one patient.
            "PatientID": f"drrsim-{study[-12:]}",
            "StudyInstanceUID": study,
            "StudyID": "1",
            "StudyDate": f"{self._start:%Y%m%d}",
            "StudyTime": f"{self._start:%H%M%S}",
            "SamplesPerPixel": 1,
            "PhotometricInterpretation": "MONOCHROME2",
            "BitsAllocated": 16,
            "BitsStored": 16,
            "HighBit": 15,
            "PixelRepresentation": 0,
            **(identity or {}),
        }
        if "FrameOfReferenceUID" in self._shared:
            self._shared["PositionReferenceIndicator"] = ""

    def write(self, path: Path, image: NDArray[Any], view: Views, layer: str, time_s: float = 0) -> None:
        key = layer, int(view.poses["tube"][0])
        # Counted from midnight, so that tubes which are written in separate calls share a clock.
        moment = self._start.replace(hour=0, minute=0, second=0) + timedelta(seconds=time_s)
        series = self._series[key]
        self._counts[key] += 1
        stored, scale = _stored(image)
        tags = {
            **self._shared,
            "SOPInstanceUID": _new_uid(),
            "SeriesInstanceUID": series,
            "SeriesNumber": list(self._series).index(key) + 1,
            "SeriesDescription": "{}, tube {}".format(*key),
            "InstanceNumber": self._counts[key],
            "RTImageLabel": f"T{key[1]} {self._counts[key]}",
            **dict.fromkeys(("ContentDate", "AcquisitionDate"), f"{moment:%Y%m%d}"),
            **dict.fromkeys(("ContentTime", "AcquisitionTime"), f"{moment:%H%M%S.%f}"),
            "Rows": image.shape[0],
            "Columns": image.shape[1],
            "WindowCenter": (_FULL_SCALE + 1) * scale / 2,
            "WindowWidth": max((_FULL_SCALE + 1) * scale, 1.0),
            **tags_of(view, self._patient),
        }
        tags |= _INTENSITY_TAGS.get(layer.casefold(), {})
        if image.dtype.kind == "f":
            tags |= {"RescaleSlope": scale, "RescaleIntercept": 0.0, "RescaleType": "US"}
        dataset = Dataset()
        for keyword, value in tags.items():
            setattr(dataset, keyword, _formatted(keyword, value))
        dataset.add_new("PixelData", "OW", stored.astype("<u2").tobytes())
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        dataset.save_as(path, enforce_file_format=True)


def _new_uid() -> str:
    return uid.generate_uid(None)


def _stored(image: NDArray[Any]) -> tuple[NDArray[np.uint16], float]:
    """Every type fills 16 bits. With the value of one step."""
    if image.dtype.kind != "f":
        largest = 1 if image.dtype == bool else np.iinfo(image.dtype).max
        return image.astype(np.uint16) * (_FULL_SCALE // largest), 1
    # The full scale overflows float16.
    values = image.astype(np.promote_types(image.dtype, np.float32), copy=False)
    scale = float(f"{max(values.max(), 1e-6) / (_FULL_SCALE - 1):.6e}")
    return np.rint(values / scale).clip(0, _FULL_SCALE).astype(np.uint16), scale


def _formatted(keyword: str, value: Any) -> Any:
    if dictionary_VR(keyword) not in ("DS", "FL"):
        return value
    numbers = np.ravel(value).astype(float).tolist()
    if dictionary_VR(keyword) == "FL":
        return numbers
    return [
        format_number_as_ds(float(f"{number:.11g}") if abs(number) > 1e-11 else 0.0) for number in numbers
    ]
