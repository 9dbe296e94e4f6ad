"""Writing a patient to a `.drrsim` file."""

import json
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from drrsim.anatomy.patient import Patient
from drrsim.anatomy.volume import Volume
from drrsim.errors import InputError
from drrsim.io.paths import PathName, new_file
from drrsim.io.saved import FORMAT, HEADER, SUFFIX, VERSION, box_at


def save(patient: Patient, path: PathName, *, overwrite: bool = False) -> None:
    """Write a `.drrsim` file, from which `load` gives the same patient."""
    from drrsim.io.output.staging import staged_file

    if not isinstance(patient, Patient):
        raise InputError(f"save takes a drrsim.Patient and then a path, not {type(patient).__name__}")
    with (
        staged_file(new_file(path, (SUFFIX,), overwrite, "overwrite=True")) as draft,
        ZipFile(draft, "w") as archive,
    ):
        writer = _Writer(archive)
        header = {
            "format": FORMAT,
            "version": VERSION,
            "isocenter_mm": patient.isocenter.tolist(),
            "is_isocenter_default": patient.is_isocenter_default,
            "position": patient.position,
            "ct": writer.add(patient.ct),
            "target": writer.add(patient.target, is_mask=True),
            "structures": {
                name: writer.add(mask, is_mask=True) for name, mask in patient.storable_structures.items()
            },
            "phases": [writer.add(phase) for phase in patient.phases],
            "phase_targets": [writer.add(mask, is_mask=True) for mask in patient.phase_targets],
            "carried_targets": [writer.add(mask, is_mask=True) for mask in patient.carried_targets],
            # The problem's own words may name the input's files.
            "is_cycle_broken": patient.cycle_problem is not None,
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
        archive.writestr(ZipInfo(HEADER), json.dumps(header, indent=1))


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
    return offset, mask[box_at(offset, box.shape)]
