"""A patient in one file: a ZIP archive of `patient.json` and NumPy arrays, laid out in docs/input.md."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from drrsim.anatomy.patient import MAX_PHASES, Patient
from drrsim.anatomy.volume import Volume, check_size
from drrsim.errors import InputError
from drrsim.io.paths import PathName, new_file, reading

SUFFIX = ".drrsim"
NAME_IN_FOLDER = f"patient{SUFFIX}"
VERSION = 1

_FORMAT = "drrsim patient"
_HEADER = "patient.json"
_MAX_HEADER_BYTES = 1 << 20


def save(patient: Patient, path: PathName, *, overwrite: bool = False) -> None:
    """Write a `.drrsim` file, from which `load` gives the same patient."""
    from drrsim.io.output.staging import staged_file

    if not isinstance(patient, Patient):
        raise InputError(f"save takes a drrsim.Patient and then a path, not {type(patient).__name__}")
    with staged_file(new_file(path, (SUFFIX,), overwrite)) as draft, ZipFile(draft, "w") as archive:
        writer = _Writer(archive)
        header = {
            "format": _FORMAT,
            "version": VERSION,
            "isocenter_mm": patient.isocenter.tolist(),
            "position": patient.position,
            "ct": writer.add(patient.ct),
            "target": writer.add(patient.target, is_mask=True),
            "phases": [writer.add(phase) for phase in patient.phases],
            "phase_targets": [writer.add(mask, is_mask=True) for mask in patient.phase_targets],
            "phase_names": patient.phase_names,
            "motion": patient.motion
            and {
                "kind": patient.motion.kind,
                "fields": [writer.add(field) for field in patient.motion.fields],
                "mobility": writer.add(patient.motion.mobility),
                "heartbeat": writer.add(patient.motion.heartbeat),
            },
            "volumes": writer.records,
        }
        archive.writestr(ZipInfo(_HEADER), json.dumps(header, indent=1))


class _Writer:
    def __init__(self, archive: ZipFile) -> None:
        self.archive = archive
        self.volumes: list[Volume] = []
        self.records: list[dict[str, Any]] = []

    def add(self, volume: Volume | None, is_mask: bool = False) -> int | None:
        """The volume's number. One that has several roles is stored once."""
        if volume is None:
            return None
        if volume not in self.volumes:
            record = {name: getattr(volume, name).tolist() for name in ("spacing", "origin", "direction")}
            record["shape"], array = volume.shape, volume.array
            member = ZipInfo(f"{len(self.volumes)}.npy")
            # Deflating a CT would take seconds to halve it.
            member.compress_type = ZIP_DEFLATED if is_mask else ZIP_STORED
            if is_mask:
                record["offset"], array = _occupied_box(array)
            with self.archive.open(member, "w", force_zip64=True) as file:
                npy.write_array(file, np.ascontiguousarray(array), (1, 0), allow_pickle=False)
            self.volumes.append(volume)
            self.records.append(record)
        return self.volumes.index(volume)


def _occupied_box(mask: NDArray[Any]) -> tuple[list[int], NDArray[Any]]:
    """The first index (z, y, x) and the contents of the box outside which the mask is zero."""
    box = Volume(mask != 0, (1, 1, 1)).cropped()
    offset = box.origin[::-1].astype(int).tolist()
    return offset, mask[_box(offset, box.shape)]


def _box(offset: list[int], shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(first, first + side) for first, side in zip(offset, shape, strict=True))


def find_saved(path: Path) -> Path | None:
    """The saved patient that `path` is, or holds."""
    file = path / NAME_IN_FOLDER if path.is_dir() else path
    return file if file.suffix.lower() == SUFFIX and file.is_file() else None


class SavedPatient:
    """An open file. Each volume is read when it is first asked for."""

    def __init__(self, path: Path, archive: ZipFile) -> None:
        self._archive = archive
        self._volumes: dict[int, Volume] = {}
        is_ours = _HEADER in archive.namelist() and archive.getinfo(_HEADER).file_size <= _MAX_HEADER_BYTES
        self.header = json.loads(archive.read(_HEADER)) if is_ours else None
        if not isinstance(self.header, dict) or self.header.get("format") != _FORMAT:
            raise InputError(f"{path} is a ZIP archive, but not a patient that drrsim saved")
        if self.header["version"] != VERSION:
            raise InputError(
                f"{path} has format version {self.header['version']!r}, and this drrsim reads only version "
                f"{VERSION}; upgrade drrsim"
            )
        if len(self.header["volumes"]) > 3 * MAX_PHASES + 4:
            raise InputError(f"{path} is past the limit of {MAX_PHASES} phases")

    def grid(self, number: int) -> Volume:
        """A volume's geometry alone."""
        record = self.header["volumes"][number]
        check_size(record["shape"])
        zeros = np.broadcast_to(0, record["shape"])
        return Volume(zeros, record["spacing"], record["origin"], record["direction"])

    def volume(self, number: int) -> Volume:
        if number not in self._volumes:
            grid, array = self.grid(number), self._array(f"{number}.npy")
            if offset := self.header["volumes"][number].get("offset"):
                box, array = array, np.zeros(grid.shape, array.dtype)
                array[_box(offset, box.shape)] = box
            if array.shape[:3] != grid.shape:
                raise ValueError(f"volume {number} does not have its stated shape")
            self._volumes[number] = Volume(array, grid.spacing, grid.origin, grid.direction)
        return self._volumes[number]

    def optional(self, number: int | None) -> Volume | None:
        return None if number is None else self.volume(number)

    def patient(self) -> Patient:
        from drrsim.motion import MotionModel

        header, motion = self.header, self.header["motion"]
        return Patient(
            self.volume(header["ct"]),
            self.optional(header["target"]),
            header["isocenter_mm"],
            header["position"],
            phases=[self.volume(number) for number in header["phases"]],
            phase_targets=[self.optional(number) for number in header["phase_targets"]],
            phase_names=header["phase_names"],
            motion=motion
            and MotionModel(
                [self.volume(number) for number in motion["fields"]],
                motion["kind"],
                mobility=self.optional(motion["mobility"]),
                heartbeat=self.optional(motion["heartbeat"]),
            ),
        )

    def _array(self, name: str) -> NDArray[Any]:
        with self._archive.open(name) as file:
            npy.read_magic(file)
            shape, _, dtype = npy.read_array_header_1_0(file)
            check_size(shape[:3])
            # NumPy would allocate whatever the header claims.
            if file.tell() + math.prod(shape) * dtype.itemsize != self._archive.getinfo(name).file_size:
                raise ValueError(f"{name} does not have its stated size")
            file.seek(0)
            return npy.read_array(file, allow_pickle=False)


@contextmanager
def opened(path: Path) -> Iterator[SavedPatient]:
    with reading(path):
        try:
            with ZipFile(path) as archive:
                yield SavedPatient(path, archive)
        except BadZipFile as error:
            raise InputError(f"{path} is truncated or damaged, or not a patient that drrsim saved") from error
        except KeyError as error:
            raise InputError(f"{path} is damaged: it lacks an entry ({error.args[0]})") from error


def read_saved(path: Path) -> Patient:
    with opened(path) as saved:
        return saved.patient()
