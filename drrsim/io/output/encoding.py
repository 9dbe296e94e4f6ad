"""Arrays as PNG files and as rows of CSV."""

import zlib
from io import BytesIO
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image


def write_png(image: NDArray[Any], path: Path) -> None:
    path.write_bytes(png_bytes(image))


def png_bytes(image: NDArray[Any]) -> bytes:
    """Labels are written as 0 and 255."""
    # Noise hardly compresses, so the higher levels would cost several times the render and save little.
    # On grey pictures, looking only for runs is both quicker and smaller.
    strategy = zlib.Z_RLE if image.ndim == 2 else zlib.Z_DEFAULT_STRATEGY
    picture = Image.fromarray(image * np.uint8(255) if image.dtype == bool else image)
    picture.save(file := BytesIO(), "PNG", compress_level=1, compress_type=strategy)
    return file.getvalue()


def write_rows(table: TextIO, columns: dict[str, NDArray[Any]], with_header: bool = True) -> None:
    # Adding zero turns −0 into 0.
    rows, header = np.column_stack(list(columns.values())) + 0, ",".join(columns) * with_header
    np.savetxt(table, rows, "%.9g", ",", "\r\n", header, comments="")
