"""The pixels of recorded frames in a DICOM file, one frame at a time."""

from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pydicom import encaps
from pydicom.dataelem import RawDataElement
from pydicom.dataset import Dataset
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.processing import apply_color_lut
from pydicom.pixels.utils import as_pixel_options

from drrsim.arguments import finite
from drrsim.io.dicom.files import read_header
from drrsim.io.dicom.pixels import decompress, transfer_syntax
from drrsim.io.frame_files import Greys, PixelScale, greys_of


class DicomFrames:
    """An open file. Its full scale is that of a slope of `unit`, which a recording's files share."""

    def __init__(self, path: Path, unit: float = 1, dataset: Dataset | None = None) -> None:
        self._dataset = dataset = read_header(path) if dataset is None else dataset
        self._unit, self._syntax = unit, transfer_syntax(dataset)
        element = dataset.get_item("PixelData", keep_deferred=True)
        is_on_disk = (
            isinstance(element, RawDataElement) and element.value is None and not self._syntax.is_deflated
        )
        self._start = getattr(element, "value_tell", 0) if is_on_disk else 0
        self._file: BinaryIO = path.open("rb") if is_on_disk else BytesIO(dataset.PixelData)

    def close(self) -> None:
        self._file.close()

    def most_frames(self) -> int:
        """That its bytes can hold."""
        dataset, size = self._dataset, self._file.seek(0, 2) - self._start
        if not self._syntax.is_compressed:
            return 8 * size // (dataset.Rows * dataset.Columns * dataset.BitsAllocated)
        self._file.seek(self._start)
        return encaps.parse_fragments(self._file)[0] - 1

    def scale(self, page: int) -> PixelScale:
        dataset = self._dataset
        rescale = dataset.get("RescaleSlope") or 1, dataset.get("RescaleIntercept") or 0
        slope, intercept = finite("the rescale", rescale).tolist()
        is_signed = dataset.get("PixelRepresentation") == 1
        is_inverted = dataset.PhotometricInterpretation == "MONOCHROME1"
        return PixelScale(2**dataset.BitsStored - 1, is_signed, is_inverted, slope, intercept, self._unit)

    def read(self, page: int) -> Greys:
        dataset = self._dataset
        options = as_pixel_options(dataset, pixel_keyword="PixelData", pixel_vr="OW")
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
        scale = self.scale(page)
        slope, intercept = scale.slope / scale.unit, scale.intercept / scale.unit
        greys = greys_of(stored, scale.full_scale)
        if (slope, intercept) != (1, 0):
            greys = greys * np.float32(slope) + np.float32(intercept / scale.full_scale)
        return 1 - greys if scale.is_inverted else greys
