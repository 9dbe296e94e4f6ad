"""What ITK gets wrong or leaves unchecked in a NIfTI file."""

import gzip
from io import BufferedIOBase
from pathlib import Path
from typing import Any, Literal

import numpy as np

from drrsim.arguments import Floats
from drrsim.errors import InputError
from drrsim.io.streams import CHUNK_BYTES, count_bytes

_FLOAT_TYPES = {"16": "f4", "64": "f8"}
# The sform's type and offset, by the size of the header: NIfTI-1 and NIfTI-2.
_SFORM_LAYOUTS = {348: ("f4", 280), 540: ("f8", 400)}
_MM_PER_UNIT = {1: 1000, 3: 0.001}
_SPACE_UNIT_BITS = 0b111
_RAS_TO_LPS = np.diag([-1, -1, 1])


def read_sform(path: Path, reader: Any) -> Floats | None:
    """The 3×4 map from index to LPS. ITK takes the qform instead if this is sheared or not the scanner's."""
    if int(reader.GetMetaData("sform_code")) <= 0:
        return None
    with _open(path) as file:
        header = file.read(max(_SFORM_LAYOUTS))
    float_type, offset = _SFORM_LAYOUTS[int.from_bytes(header[:4], _byte_order(header))]
    rows = np.frombuffer(header, np.dtype(float_type).newbyteorder(_byte_order(header)), 12, offset)
    mm_per_unit = _MM_PER_UNIT.get(int(reader.GetMetaData("xyzt_units")) & _SPACE_UNIT_BITS, 1)
    sform: Floats = _RAS_TO_LPS @ rows.reshape(3, 4) * mm_per_unit
    if not np.isfinite(sform).all() or np.linalg.matrix_rank(sform[:, :3]) < 3:
        raise InputError(f"the sform of {path} does not span three dimensions")
    return sform


def check_nifti(path: Path, reader: Any) -> None:
    """ITK reads NaN, and whatever a truncated file lacks, as zeros, which are water in a CT."""
    if reader.GetMetaData("qform_code") == reader.GetMetaData("sform_code") == "0":
        raise InputError(f"{path} has neither a qform nor a sform, so its left and right are unknown")
    float_type = _FLOAT_TYPES.get(reader.GetMetaData("datatype"))
    count = int(np.prod(reader.GetSize())) * reader.GetNumberOfComponents()
    unread_bytes = count * int(reader.GetMetaData("bitpix")) // 8
    is_finite = True
    with _open(path) as file:
        dtype = np.dtype(float_type).newbyteorder(_byte_order(file.read(4)))
        file.seek(int(float(reader.GetMetaData("vox_offset"))))
        while unread_bytes:
            wanted_bytes = min(unread_bytes, CHUNK_BYTES)
            chunk = file.read(wanted_bytes)
            if len(chunk) < wanted_bytes:
                raise InputError(f"{path} is truncated or damaged")
            if float_type and not np.isfinite(np.frombuffer(chunk, dtype)).all():
                is_finite = False
            unread_bytes -= wanted_bytes
        # A failed checksum comes first, since damage also makes NaN.
        count_bytes(file)
    if not is_finite:
        raise InputError(f"{path} holds NaN or infinity")


def _open(path: Path) -> BufferedIOBase:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _byte_order(header: bytes) -> Literal["little", "big"]:
    return "little" if int.from_bytes(header[:4], "little") in _SFORM_LAYOUTS else "big"
