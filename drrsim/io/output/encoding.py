"""Arrays as PNG files and as rows of CSV."""

import struct
import zlib
from io import BytesIO
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_SIGNATURE, _UP_FILTER = b"\x89PNG\r\n\x1a\n", 2


def write_png(image: NDArray[Any], path: Path) -> None:
    path.write_bytes(png_bytes(image))


def png_bytes(image: NDArray[Any]) -> bytes:
    """From uint8 grey or colour, or from a label, which is written as 0 and 255."""
    # Noise hardly compresses, so the higher levels would cost several times the render and save little.
    if image.ndim == 3:
        Image.fromarray(image).save(file := BytesIO(), "PNG", compress_level=1)
        return file.getvalue()
    # Pillow always tries every filter on every row, which takes three times as long and saves 2 %.
    greys, (rows, columns) = image * np.uint8(255) if image.dtype == bool else image, image.shape
    lines = np.full((rows, 1 + columns), _UP_FILTER, np.uint8)
    lines[0, 1:], lines[1:, 1:] = greys[0], greys[1:] - greys[:-1]
    packer = zlib.compressobj(1, strategy=zlib.Z_RLE)
    header = struct.pack(">IIB4x", columns, rows, 8)
    chunks = b"IHDR" + header, b"IDAT" + packer.compress(lines.data) + packer.flush(), b"IEND"
    return _SIGNATURE + b"".join(
        (len(one) - 4).to_bytes(4) + one + zlib.crc32(one).to_bytes(4) for one in chunks
    )


def write_rows(table: TextIO, columns: dict[str, NDArray[Any]], with_header: bool = True) -> None:
    # Adding zero turns −0 into 0.
    rows, header = np.column_stack(list(columns.values())) + 0, ",".join(columns) * with_header
    np.savetxt(table, rows, "%.9g", ",", "\r\n", header, comments="")
