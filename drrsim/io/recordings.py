"""The frames that one tube has recorded, whatever files they are in."""

import glob
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drrsim.arguments import Floats, whole
from drrsim.errors import InputError
from drrsim.geometry import Placement, Views
from drrsim.io.frame_files import (
    MAX_FRAMES,
    PICTURE_SUFFIXES,
    Entry,
    Greys,
    OpenFile,
    PixelScale,
    picture_entries,
)
from drrsim.io.frame_names import frame_numbers, in_order, one_sequence
from drrsim.io.paths import PathName, existing, natural_key, reading
from drrsim.io.setups import StatedSetup


@dataclass(frozen=True, eq=False)
class Recording(StatedSetup):
    """A frame is read when it is asked for, as float32 `[H, W]` in shares of the file's full scale.

    Where the files give an isocentre or a position, pass it to `load` as `setup`.
    """

    entries: Sequence[Entry] = field(repr=False)
    is_linear: bool | None = None
    """Whether the values are in proportion to the dose, where the headers say."""
    pixel_mm: tuple[float, float] | None = None
    is_air_bright: bool | None = None
    """Whether more dose is brighter in the frames as they are read, where the headers say."""
    _open: dict[Path, OpenFile] = field(default_factory=dict, repr=False)
    _first: list[tuple[int, int]] = field(default_factory=list, repr=False)

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Greys]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Greys:
        entry = self.entries[operator.index(index)]
        with reading(entry.path):
            greys = self._opened(entry).read(entry.page)
        if not np.isfinite(greys).all():
            raise InputError(f"{self.name(index)} holds NaN or infinity")
        if not self._first:
            self._first.append(greys.shape)
        if greys.shape != self._first[0]:
            sizes = "{}×{}, and the other frames {}×{}".format(*greys.shape, *self._first[0])
            raise InputError(f"{self.name(index)} is {sizes}")
        return greys

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Greys:
        return np.fromiter(self, (dtype or np.float32, self.shape), len(self))

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def scale(self, index: int) -> PixelScale:
        """How the numbers in a frame's file became its shares."""
        entry = self.entries[index]
        with reading(entry.path):
            return self._opened(entry).scale(entry.page)

    def _opened(self, entry: Entry) -> OpenFile:
        if entry.path not in self._open:
            self.close()
            self._open[entry.path] = entry.opener(entry.path)
        return self._open[entry.path]

    def name(self, index: int) -> str:
        entry = self.entries[index]
        return f"{entry.path}" + f" frame {entry.page + 1}" * bool(entry.page)

    @property
    def shape(self) -> tuple[int, int]:
        return self._first[0] if self._first else self[0].shape

    @property
    def time_s(self) -> Floats | None:
        """From the year 2000 by the device's clock, if the headers give each frame a time of its own."""
        times_s = np.array([entry.time_s for entry in self.entries], float)
        return times_s if np.isfinite(times_s).all() and (np.diff(times_s) > 0).all() else None

    @cached_property
    def file_numbers(self) -> NDArray[np.int64] | None:
        """The rising numbers in the names, where each frame has a file of its own. They may be times."""
        files = [entry.path for entry in self.entries]
        numbers = frame_numbers(files) if len({*files}) == len(files) > 1 else None
        return np.array(numbers) if numbers is not None and numbers[-1] < 2**62 else None

    @property
    def has_geometry(self) -> bool:
        return all(entry.shot is not None and not isinstance(entry.shot, str) for entry in self.entries)

    def views(self, patient: Placement | None = None, kv_offset_deg: float = 0) -> Views:
        """One for each frame of an RT Image. With `patient`, a header's isocentre comes to the machine's.

        `kv_offset_deg` is for headers that give the treatment beam's gantry angle, and not the source's.
        """
        shape, made, views = self.shape, {}, []
        for entry in self.entries:
            if entry.shot is None or isinstance(entry.shot, str):
                raise InputError(entry.shot or f"{entry.path} gives no geometry, which takes an RT Image")
            if entry.shot not in made:
                made[entry.shot] = entry.shot.views(shape, patient, kv_offset_deg)
            views.append(made[entry.shot])
        return Views.joined(views)


def read_frames(path: PathName | Sequence[PathName]) -> Recording:
    """A PNG, BMP, JPEG, TIFF or DICOM file, a folder of them, a pattern such as "kv/a_*.png", or a list."""
    files, is_chosen = _files(path)
    name = str(path if isinstance(path, str | PathLike) else files[0])
    pictures = [file for file in files if file.suffix.lower() in PICTURE_SUFFIXES]
    if others := [file for file in files if file.suffix.lower() not in PICTURE_SUFFIXES]:
        from drrsim.io.dicom.projections import dicom_recording

        recording = dicom_recording(name, others)
        if recording is not None and len(pictures) < 2:
            return recording
        if recording is not None and len(recording) > 1:
            raise InputError(
                f"{name} holds both DICOM frames and pictures; name one kind, as in '{name}/*.dcm'"
            )
    if not pictures:
        raise InputError(
            f"{name} holds no frames, which are DICOM images or {', '.join(PICTURE_SUFFIXES)} files"
        )
    if isinstance(path, str | PathLike):
        pictures = in_order(pictures) if is_chosen else one_sequence(name, pictures)
    entries: list[Entry] = []
    for file in pictures:
        with reading(file):
            entries += picture_entries(file)
        whole("the number of frames", len(entries), 0, MAX_FRAMES)
    return Recording(name, None, None, "", entries)


def _files(path: PathName | Sequence[PathName]) -> tuple[list[Path], bool]:
    """With whether the user has chosen each."""
    if not isinstance(path, str | PathLike):
        if not isinstance(path, Sequence) or not path:
            raise InputError(f"expected the path of a file or folder, or a list of files, not {path!r}")
        return [*map(existing, path)], True
    is_pattern = "*" in str(path) and not Path(path).exists()
    if is_pattern:
        found = [*map(Path, glob.glob(str(Path(path).expanduser())))]  # noqa: PTH207
    elif (source := existing(path)).is_dir():
        with reading(source):
            found = [*source.iterdir()]
    else:
        return [source], True
    files = [file for file in found if not file.name.startswith(".") and file.is_file()]
    return sorted(files, key=lambda file: natural_key(str(file).casefold())), is_pattern
