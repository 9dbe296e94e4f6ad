"""The frames that one tube has recorded, whatever files they are in."""

import glob
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from drrsim.arguments import Floats, whole
from drrsim.errors import InputError
from drrsim.geometry import Placement, Views
from drrsim.io.frame_files import MAX_FRAMES, PICTURE_SUFFIXES, Entry, Greys, OpenFile, picture_entries
from drrsim.io.paths import PathName, existing, natural_key, reading
from drrsim.io.phase_names import grouped
from drrsim.io.setups import StatedSetup

_DIGITS = re.compile(r"\d+")
_KINDS_SHOWN = 6


@dataclass(frozen=True, eq=False)
class Recording(StatedSetup):
    """A frame is read when it is asked for, as float32 `[H, W]` in shares of the file's full scale.

    Where the files give an isocentre or a position, pass it to `load` as `setup`.
    """

    entries: Sequence[Entry] = field(repr=False)
    _open: dict[Path, OpenFile] = field(default_factory=dict, repr=False)
    _first: list[tuple[int, int]] = field(default_factory=list, repr=False)

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Greys]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Greys:
        entry = self.entries[index]
        with reading(entry.path):
            if entry.path not in self._open:
                self.close()
                self._open[entry.path] = entry.opener(entry.path)
            greys = self._open[entry.path].read(entry.page)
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
    recording = _from_dicom(name, [file for file in files if file.suffix.lower() not in PICTURE_SUFFIXES])
    if recording is not None:
        return recording
    if not pictures:
        raise InputError(
            f"{name} holds no frames, which are DICOM images or {', '.join(PICTURE_SUFFIXES)} files"
        )
    entries: list[Entry] = []
    for file in pictures if is_chosen else _one_sequence(name, pictures):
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


def _one_sequence(name: str, pictures: list[Path]) -> list[Path]:
    """A lone picture of another name, such as a preview, is no frame."""
    kinds = grouped(pictures, lambda file: _DIGITS.sub("*", file.name.casefold()))
    kinds = [kind for kind in kinds if len(kind) > 1] or kinds
    if len(kinds) > 1:
        patterns = ", ".join(
            f"'{kind[0].with_name(_DIGITS.sub('*', kind[0].name))}'" for kind in kinds[:_KINDS_SHOWN]
        )
        raise InputError(f"{name} holds {len(kinds)} sets of pictures; name one, in quotes: {patterns}")
    return kinds[0]


def _from_dicom(name: str, files: list[Path]) -> Recording | None:
    if not files:
        return None
    from drrsim.io.dicom.files import looks_like_dicom
    from drrsim.io.dicom.projections import read_projections

    headers, count = [], 0
    for file in files:
        with reading(file):
            if looks_like_dicom(file) and (header := read_projections(file)):
                headers.append(header)
                count = whole("the number of frames", count + len(header.entries), 1, MAX_FRAMES)
    if not headers:
        return None
    series = grouped(headers, lambda header: header.series)
    # Some systems give every frame a series of its own.
    if 1 < len(series) < len(headers):
        examples = ", ".join(
            f"{len(one):,} like {one[0].entries[0].path.name}" for one in series[:_KINDS_SHOWN]
        )
        raise InputError(
            f"{name} holds {len(series)} series ({examples}); name one by a pattern such as 'a_*.dcm'"
        )
    entries = [entry for header in headers for entry in header.entries]
    if all(entry.instance is not None for entry in entries):
        entries.sort(key=lambda entry: entry.instance or 0)
    if all(entry.time_s is not None for entry in entries) and len(headers) in (
        len(entries),
        len({header.entries[0].time_s for header in headers}),
    ):
        entries.sort(key=lambda entry: entry.time_s or 0)
    shot, first = entries[0].shot, headers[0]
    isocenter_mm = None if shot is None or isinstance(shot, str) else shot.isocenter_mm
    return Recording(name, isocenter_mm, first.position, first.frame_of_reference, entries)
