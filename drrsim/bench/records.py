"""A benchmark's results as a file, and beside an earlier one."""

import platform
import re
from datetime import date
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

import drrsim
from drrsim.anatomy import Volume
from drrsim.bench.timing import Result
from drrsim.errors import InputError
from drrsim.io.documents import parse_document
from drrsim.io.paths import existing, reading

FORMAT, FORMAT_VERSION = "drrsim benchmark", 1
ERROR_MEANING = (
    "Error is the relative RMS difference from the exact reference, or "
    "for breathing frames from 8×8 rays a pixel."
)


def describe_grid(ct: Volume) -> str:
    return "{}×{}×{} voxels of {:.3g}×{:.3g}×{:.3g} mm".format(*ct.shape[::-1], *ct.spacing)


def processor_model() -> str:
    listing = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", listing.read_text()) if listing.exists() else None
    return re.sub(r"\((R|TM)\)", "", found[1]) if found else platform.processor() or platform.machine()


class Record(BaseModel, frozen=True):
    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    version: str = drrsim.__version__
    day: date = Field(default_factory=date.today)
    processor: str
    backend: str
    ct: str
    size: int
    results: list[Result]

    @classmethod
    def load(cls, path: Path) -> "Record":
        with reading(path := existing(path)):
            stored = parse_document(path, path.read_bytes(), FORMAT, FORMAT_VERSION)
        try:
            return cls.model_validate(stored)
        except ValidationError:
            raise InputError(f"{path} is damaged: it does not hold a benchmark's results") from None

    @property
    def workload(self) -> str:
        return f"A CT of {self.ct}, and images of {self.size}×{self.size} pixels"

    @property
    def machine(self) -> str:
        return f"{self.processor}, backend {self.backend}"

    def ms_per_image(self, work: str) -> float | None:
        return next((result.ms_per_image for result in self.results if result.work == work), None)

    def speedups_over(self, earlier: "Record") -> dict[str, float]:
        """The earlier time over this one, for the work that both hold."""
        pairs = ((result, earlier.ms_per_image(result.work)) for result in self.results)
        return {result.work: before_ms / result.ms_per_image for result, before_ms in pairs if before_ms}
