"""Telling the reports and the exported models that drrsim wrote from a user's files of the same names."""

import mmap
from pathlib import Path

REPORT_FORMAT = "drrsim evaluation"
MODEL_NAME, REPORT_NAME, FORECASTS_NAME = "model.onnx", "report.html", "forecasts.html"
MODEL_KEY = "drrsim"
"""Of an ONNX file's metadata."""

_REPORT_HEADER_BYTES = 1000


def is_report(path: Path) -> bool:
    """Whether it is an evaluation's page, or the JSON beside it."""
    with path.open("rb") as file:
        return REPORT_FORMAT.encode() in file.read(_REPORT_HEADER_BYTES)


def is_exported_model(path: Path) -> bool:
    """It reads the key as protobuf stores it, since training does not need the `onnx` package."""
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.rfind(b"\n%c%s\x12" % (len(MODEL_KEY), MODEL_KEY.encode())) >= 0
