"""The structures of an RTSTRUCT."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset

from drrsim.arguments import Floats
from drrsim.errors import InputError
from drrsim.io.dicom.series import Series
from drrsim.io.paths import reading

_CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")


@dataclass(eq=False)
class Structure:
    """`file` is the RTSTRUCT's path within the folder tree. `items` are its unparsed contours."""

    name: str
    path: Path
    file: str
    set_uid: str
    frame_of_reference: str
    series_uids: set[str]
    items: list[Dataset]

    @property
    def full_name(self) -> str:
        return f"{self.file}:{self.name}"

    @cached_property
    def contours(self) -> list[Floats]:
        """The closed contours, each `[points, 3]` in LPS. Points and lines enclose nothing."""
        with reading(self.path):
            closed = [
                self._points(item) for item in self.items if item.get("ContourGeometricType") in _CLOSED
            ]
        return [points for points in closed if len(points) >= 3]

    @cached_property
    def image_uids(self) -> set[str]:
        with reading(self.path):
            images = [image for item in self.items for image in item.get("ContourImageSequence") or ()]
            return {
                str(image.ReferencedSOPInstanceUID)
                for image in images
                if image.get("ReferencedSOPInstanceUID")
            }

    def shares_frame_with(self, series: Series) -> bool:
        return self.frame_of_reference == series.frame_of_reference

    def drawn_on(self, candidates: list[Series]) -> list[Series]:
        """The series it refers to. Phases may share a series UID, so references to images count first."""
        in_frame = [series for series in candidates if self.shares_frame_with(series)]
        by_uid = [series for series in in_frame if series.uid in self.series_uids]
        if len(by_uid) == 1:
            return by_uid
        if not self.series_uids and not self.image_uids:
            return in_frame
        return [series for series in by_uid or in_frame if series.image_uids & self.image_uids] or by_uid

    def _points(self, item: Dataset) -> Floats:
        # Splitting the raw text is many times faster than pydicom's conversion of each number.
        text = item.get_item("ContourData").value if "ContourData" in item else None
        numbers = np.array(text.rstrip(b"\0 ").split(b"\\") if text else [], dtype=np.float64)
        claimed = int(item.get("NumberOfContourPoints") or 0)
        if numbers.size % 3 or numbers.size < 3 * claimed or not np.isfinite(numbers).all():
            raise InputError(f"a contour of {self.name!r} in {self.path} is truncated or damaged")
        return numbers.reshape(-1, 3)


def read_structures(path: Path, file: str, dataset: Dataset) -> list[Structure]:
    frames = dataset.get("ReferencedFrameOfReferenceSequence") or [dataset]
    series_uids = {
        str(series.SeriesInstanceUID)
        for frame in frames
        for study in frame.get("RTReferencedStudySequence") or ()
        for series in study.get("RTReferencedSeriesSequence") or ()
        if series.get("SeriesInstanceUID")
    }
    items: dict[int, list[Dataset]] = {}
    for entry in dataset.get("ROIContourSequence") or ():
        items.setdefault(int(entry.ReferencedROINumber), []).extend(entry.get("ContourSequence") or ())
    return [
        Structure(
            name=str(roi.get("ROIName") or f"ROI {roi.ROINumber}").strip(),
            path=path,
            file=file,
            set_uid=str(dataset.get("SOPInstanceUID")),
            frame_of_reference=str(
                roi.get("ReferencedFrameOfReferenceUID") or frames[0].get("FrameOfReferenceUID") or ""
            ),
            series_uids=series_uids,
            items=items.get(int(roi.ROINumber), []),
        )
        for roi in dataset.get("StructureSetROISequence") or ()
    ]


def find_structures(structures: list[Structure], name: str) -> list[Structure]:
    """Those called `name` or `file:name`. Letter case counts only where it tells two apart."""
    for spell in (str, str.casefold):
        wanted = spell(name.strip())
        if matches := [item for item in structures if wanted in (spell(item.name), spell(item.full_name))]:
            return matches
    return []


def unknown_structure(structures: list[Structure], name: str) -> InputError:
    if not structures:
        return InputError(f"no structure {name!r}: there is no RTSTRUCT with structures beside the CT")
    names = ", ".join(dict.fromkeys(item.name for item in structures))
    return InputError(f"no structure {name!r}; choose from {names}")
