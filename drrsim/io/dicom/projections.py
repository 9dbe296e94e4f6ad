"""Recorded frames in DICOM files: their times, geometry and pixels."""

from datetime import datetime
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from pydicom import encaps, uid
from pydicom.dataelem import RawDataElement
from pydicom.dataset import Dataset
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.processing import apply_color_lut
from pydicom.pixels.utils import as_pixel_options
from pydicom.valuerep import DA, DT, TM

from drrsim.arguments import Floats, finite, whole
from drrsim.errors import InputError
from drrsim.geometry.views import image_shape
from drrsim.io.dicom.files import is_truncated, read_header
from drrsim.io.dicom.pixels import decompress, transfer_syntax
from drrsim.io.dicom.rt_geometry import Shot, read_shots
from drrsim.io.frame_files import MAX_FRAMES, Entry, Greys, greys_of

# Their pixels are no projection.
_VOLUMES = ("CT", "MR", "PT", "RTDOSE", "SEG")
_EPOCH = datetime(2000, 1, 1)


class Header(NamedTuple):
    entries: list[Entry]
    series: str
    position: str | None
    frame_of_reference: str


def read_projections(path: Path) -> Header | None:
    """None for another kind of object."""
    dataset = read_header(path)
    if is_truncated(path, dataset) or (
        "PixelData" not in dataset and dataset.get("Modality") in (None, "RTIMAGE")
    ):
        if dataset.file_meta.get("MediaStorageSOPClassUID") == uid.MediaStorageDirectoryStorage:
            return None
        raise InputError(f"{path} is truncated or damaged")
    if "PixelData" not in dataset or dataset.get("Modality") in _VOLUMES:
        return None
    rows, columns = image_shape((dataset.get("Rows"), dataset.get("Columns")))
    count = whole(f"NumberOfFrames in {path}", dataset.get("NumberOfFrames") or 1, 1, MAX_FRAMES)
    syntax = transfer_syntax(dataset)
    if not (syntax.is_compressed or syntax.is_deflated) and count * rows * columns > path.stat().st_size:
        raise InputError(f"{path} is truncated: it claims {count:,} frames of {rows}×{columns}")
    shots: list[Shot] | list[str]
    try:
        shots = read_shots(path, dataset, count)
    except InputError as error:
        shots = [str(error)] * count
    start_s, offsets_s = _start_s(dataset), _offsets_s(path, dataset, count)
    times_s = (
        [None] * count
        if offsets_s is None or (start_s is None and count == 1)
        else offsets_s + (start_s or 0)
    )
    instance = None if dataset.get("InstanceNumber") in (None, "") else int(dataset.InstanceNumber)
    return Header(
        [Entry(path, page, Frames, times_s[page], instance, shots[page]) for page in range(count)],
        str(dataset.get("SeriesInstanceUID")),
        str(dataset.get("PatientPosition") or "").upper() or None,
        str(dataset.get("FrameOfReferenceUID") or ""),
    )


class Frames:
    """An open file. Only the frame that is asked for is read."""

    def __init__(self, path: Path) -> None:
        self._dataset = dataset = read_header(path)
        self._syntax, element = transfer_syntax(dataset), dataset.get_item("PixelData", keep_deferred=True)
        is_on_disk = (
            isinstance(element, RawDataElement) and element.value is None and not self._syntax.is_deflated
        )
        self._start = getattr(element, "value_tell", 0) if is_on_disk else 0
        self._file: BinaryIO = path.open("rb") if is_on_disk else BytesIO(dataset.PixelData)

    def close(self) -> None:
        self._file.close()

    def read(self, page: int) -> Greys:
        dataset, options = (
            self._dataset,
            as_pixel_options(self._dataset, pixel_keyword="PixelData", pixel_vr="OW"),
        )
        self._file.seek(self._start)
        if self._syntax.is_compressed and dataset.get("SamplesPerPixel", 1) == 1:
            frame = encaps.get_frame(self._file, page, number_of_frames=options["number_of_frames"])
            stored = decompress(dataset, encaps.encapsulate([frame]), 1).reshape(
                dataset.Rows, dataset.Columns
            )
        else:
            stored, _ = get_decoder(self._syntax).as_array(self._file, index=page, **options)
        if dataset.PhotometricInterpretation == "PALETTE COLOR":
            coloured = apply_color_lut(stored, dataset)
            return greys_of(coloured, np.iinfo(coloured.dtype).max)
        full_scale = 2**dataset.BitsStored - 1
        greys = greys_of(stored, full_scale)
        slope, intercept = finite(
            "the rescale", [dataset.get("RescaleSlope") or 1, dataset.get("RescaleIntercept") or 0]
        ).tolist()
        greys = greys * np.float32(np.sign(slope)) + np.float32(intercept / abs(slope) / full_scale)
        return 1 - greys if dataset.PhotometricInterpretation == "MONOCHROME1" else greys


def _start_s(dataset: Dataset) -> float | None:
    def clock(prefix: str) -> datetime | None:
        time = TM(str(dataset.get(f"{prefix}Time") or ""))
        day = DA(str(dataset.get(f"{prefix}Date") or "")) or _EPOCH
        return datetime.combine(day, time) if time else None

    try:
        moments = [DT(str(dataset.get("AcquisitionDateTime") or "")), clock("Acquisition"), clock("Content")]
    except ValueError:
        # Anonymisers leave words in these tags.
        return None
    moment = next(filter(None, moments), None)
    return (moment.replace(tzinfo=None) - _EPOCH).total_seconds() if moment else None


def _offsets_s(path: Path, dataset: Dataset, count: int) -> Floats | None:
    if count == 1:
        return np.zeros(1)
    if dataset.get("FrameTimeVector"):
        return finite(f"FrameTimeVector in {path}", dataset.FrameTimeVector, (count,)).cumsum() / 1000
    if step_ms := dataset.get("FrameTime") or (dataset.get("CineRate") and 1000 / dataset.CineRate):
        return np.arange(count) * finite(f"FrameTime in {path}", step_ms, ()) / 1000
    return None
