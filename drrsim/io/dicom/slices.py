"""The header of one CT slice, from a file of its own or from a frame of an enhanced file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydicom.dataset import Dataset

from drrsim.arguments import Floats, finite, positive
from drrsim.errors import InputError
from drrsim.io.paths import reading

_FUNCTIONAL_GROUPS = (
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "PixelMeasuresSequence",
    "PixelValueTransformationSequence",
    "FrameContentSequence",
    "RespiratorySynchronizationSequence",
    "CardiacSynchronizationSequence",
)
_REQUIRED = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "Rows", "Columns")


@dataclass(eq=False)
class Slice:
    """`groups` are the functional groups of an enhanced file's frame, the most specific first."""

    path: Path
    dataset: Dataset
    frame: int
    groups: list[Dataset]

    def __post_init__(self) -> None:
        for keyword in _REQUIRED:
            if not self.get(keyword):
                raise InputError(f"{self} has no {keyword}; it is truncated, or not a slice of a volume")
        self.origin_mm = finite(f"ImagePositionPatient in {self}", self.get("ImagePositionPatient"), (3,))
        axes = finite(
            f"ImageOrientationPatient in {self}", self.get("ImageOrientationPatient"), (6,)
        ).reshape(2, 3)
        if np.abs(axes @ axes.T - np.eye(2)).max() > 0.02:
            raise InputError(f"ImageOrientationPatient in {self} is not two perpendicular unit vectors")
        self.axes: Floats = axes / np.linalg.norm(axes, axis=1, keepdims=True)
        # DICOM gives the spacing of rows first.
        self.pixel_mm = positive(f"PixelSpacing in {self}", self.get("PixelSpacing"), (2,))[::-1]
        self.shape = (int(self.get("Rows")), int(self.get("Columns")))

    def __str__(self) -> str:
        return f"{self.path} frame {self.frame + 1}" if self.groups else str(self.path)

    @property
    def normal(self) -> Floats:
        normal = np.cross(*self.axes)
        return normal / np.linalg.norm(normal)

    def get(self, keyword: str) -> Any:
        with reading(self.path):
            return next((part.get(keyword) for part in (*self.groups, self.dataset) if keyword in part), None)

    def text(self, keyword: str) -> str:
        value = self.get(keyword)
        return "" if value is None else " ".join(str(value).split())


def read_slices(path: Path, dataset: Dataset) -> list[Slice]:
    if "PixelData" not in dataset:
        raise InputError(f"{path} is truncated: it has no pixels")
    frames = dataset.get("PerFrameFunctionalGroupsSequence") or [Dataset()]
    claimed = int(dataset.get("NumberOfFrames") or 1)
    if claimed != len(frames):
        raise InputError(f"{path} claims {claimed:,} frames, but gives the position of {len(frames):,}")
    shared = [
        group for item in dataset.get("SharedFunctionalGroupsSequence") or () for group in _groups(item)
    ]
    return [Slice(path, dataset, index, _groups(frame) + shared) for index, frame in enumerate(frames)]


def heights_mm(slices: list[Slice]) -> Floats:
    """How far each of some parallel slices lies from the first, along their normal."""
    return (np.array([item.origin_mm for item in slices]) - slices[0].origin_mm) @ slices[0].normal


def _groups(item: Dataset) -> list[Dataset]:
    return [group for keyword in _FUNCTIONAL_GROUPS for group in item.get(keyword) or ()]
