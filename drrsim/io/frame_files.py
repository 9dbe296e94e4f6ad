"""Recorded frames in picture files, and what every kind of file says about a frame."""

import re
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from drrsim.arguments import whole
from drrsim.geometry.views import image_shape

if TYPE_CHECKING:
    from drrsim.io.dicom.rt_geometry import Shot

PICTURE_SUFFIXES = (".png", ".bmp", ".tif", ".tiff", ".jpg", ".jpeg")
MAX_FRAMES = 1_000_000

# Two TIFF tags, each with the value that matters.
_SUBFILE_TYPE, _IS_THUMBNAIL = 254, 1
_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0
_DESCRIPTION = 270

Greys = NDArray[np.float32]


class Entry(NamedTuple):
    """`page` counts within the file. `shot` is the reason, where a header does not give the geometry."""

    path: Path
    page: int
    opener: Callable[[Path], "OpenFile"]
    time_s: float | None = None
    shot: "Shot | str | None" = None


class PixelScale(NamedTuple):
    """How a file's numbers become shares of its full scale. A value is a stored number after the rescale."""

    full_scale: float
    """The largest number that its bits hold, unsigned."""
    is_signed: bool = False
    is_inverted: bool = False
    """Whether a viewer shows the lowest value as white."""
    slope: float = 1
    intercept: float = 0
    unit: float = 1
    """The slope at which the stored full scale is a share of 1."""

    def share_of(self, value: float) -> float:
        share = value / (self.unit * self.full_scale)
        return 1 - share if self.is_inverted else share

    def value_of(self, share: float) -> float:
        return (1 - share if self.is_inverted else share) * self.unit * self.full_scale


class OpenFile(Protocol):
    def scale(self, page: int) -> PixelScale: ...

    def read(self, page: int) -> Greys: ...

    def close(self) -> None: ...


class Pages:
    """An open picture file."""

    def __init__(self, path: Path) -> None:
        from PIL import Image

        self._picture = Image.open(path)

    def close(self) -> None:
        self._picture.close()

    def scale(self, page: int) -> PixelScale:
        picture = self._picture
        picture.seek(page)
        if not picture.mode.startswith("I"):
            return PixelScale(1 if picture.mode == "F" else 255)
        # Pillow turns such a TIFF round only if it has 8 bits.
        is_inverted = getattr(picture, "tag_v2", {}).get(_PHOTOMETRIC) == _WHITE_IS_ZERO
        return PixelScale(65535, picture.mode == "I", is_inverted)

    def read(self, page: int) -> Greys:
        picture, scale = self._picture, self.scale(page)
        image_shape(picture.size[::-1])
        if picture.mode == "F":
            return np.array(picture)
        if not picture.mode.startswith("I"):
            return greys_of(
                np.asarray(picture.convert("L" if picture.mode in ("L", "LA", "1") else "RGB")), 255
            )
        greys = greys_of(np.asarray(picture), scale.full_scale)
        return 1 - greys if scale.is_inverted else greys

    def listed(self) -> list[int]:
        picture, pages = self._picture, []
        claim = re.search(
            r"^ImageJ=.*^images=(\d+)", str(getattr(picture, "tag_v2", {}).get(_DESCRIPTION)), re.S | re.M
        )
        if claim and int(claim[1]) > getattr(picture, "n_frames", 1):
            raise ValueError(
                "ImageJ has listed only the first frame, as it does past 4 GB; save an image sequence"
            )
        for page in range(whole("the number of frames", getattr(picture, "n_frames", 1), 1, MAX_FRAMES)):
            picture.seek(page)
            if not getattr(picture, "tag_v2", {}).get(_SUBFILE_TYPE, 0) & _IS_THUMBNAIL:
                pages.append(page)
        return pages


def picture_entries(path: Path) -> list[Entry]:
    entry = partial(Entry, path, opener=Pages)
    if not path.suffix.lower().startswith(".tif"):
        return [entry(0)]
    with closing(Pages(path)) as pages:
        return [*map(entry, pages.listed())]


def greys_of(stored: NDArray[Any], full_scale: float) -> Greys:
    """In shares of `full_scale`. Colour becomes grey as in Yan et al., unless its channels are equal."""
    if stored.ndim == 3 and (stored[..., :2] == stored[..., 1:]).all():
        stored = stored[..., 0]
    if stored.ndim == 3:
        from drrsim.fluoro.colour import corr_c2g

        stored, full_scale = corr_c2g(np.rint(stored * (255 / full_scale)).astype(np.uint8)), 255
    return np.divide(stored, np.float32(full_scale), dtype=np.float32)
