"""NIfTI, MetaImage and NRRD volumes."""

import gzip
from pathlib import Path
from typing import Any

import numpy as np

from drrsim.anatomy.volume import Volume, check_size
from drrsim.errors import InputError
from drrsim.io.hounsfield import check_hounsfield, compact
from drrsim.io.inventory import SeriesInfo
from drrsim.io.paths import NIFTI_SUFFIXES, reading

_NIFTI_FLOATS = {"16": "f4", "64": "f8"}
_NIFTI_HEADER_BYTES = (348, 540)
_CHUNK_BYTES = 1 << 24


def read_ct(path: Path) -> Volume:
    volume = read_volume(path)
    hounsfield = compact(volume.array)
    check_hounsfield(hounsfield, path)
    return Volume(hounsfield, volume.spacing, volume.origin, volume.direction)


def read_volume(path: Path) -> Volume:
    import SimpleITK as sitk

    with reading(path):
        reader = _read_header(path)
        shape = reader.GetSize()[2::-1]
        check_size(shape)
        if path.name.lower().endswith(NIFTI_SUFFIXES):
            _check_nifti(path, reader)
        try:
            array = sitk.GetArrayFromImage(reader.Execute()).reshape(shape)
        except RuntimeError as error:
            # ITK's own reason is often a stale errno.
            raise InputError(f"the voxel data of {path} is truncated, damaged or absent") from error
    direction = np.reshape(reader.GetDirection(), (reader.GetDimension(), -1))[:3, :3]
    return Volume(array, reader.GetSpacing()[:3], reader.GetOrigin()[:3], direction)


def describe_image(path: Path) -> SeriesInfo:
    with reading(path):
        reader = _read_header(path)
    return SeriesInfo(1, path.name, reader.GetSize()[:3], reader.GetSpacing()[:3])


def _read_header(path: Path) -> Any:
    import SimpleITK as sitk

    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    size = reader.GetSize()
    if len(size) < 3 or any(side > 1 for side in size[3:]):
        raise InputError(f"{path} is a {len(size)}-D image ({'×'.join(map(str, size))}), not one 3-D volume")
    if reader.GetNumberOfComponents() != 1:
        raise InputError(f"{path} has {reader.GetNumberOfComponents()} values in each voxel, not one")
    return reader


def _check_nifti(path: Path, reader: Any) -> None:
    """ITK reads NaN, and whatever a truncated file lacks, as zeros, which are water in a CT."""
    if reader.GetMetaData("qform_code") == reader.GetMetaData("sform_code") == "0":
        raise InputError(f"{path} has neither a qform nor a sform, so its left and right are unknown")
    float_type = _NIFTI_FLOATS.get(reader.GetMetaData("datatype"))
    unread_bytes = int(np.prod(reader.GetSize())) * int(reader.GetMetaData("bitpix")) // 8
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        byte_order = "<" if int.from_bytes(file.read(4), "little") in _NIFTI_HEADER_BYTES else ">"
        file.seek(int(float(reader.GetMetaData("vox_offset"))))
        while unread_bytes:
            wanted_bytes = min(unread_bytes, _CHUNK_BYTES)
            chunk = file.read(wanted_bytes)
            if len(chunk) < wanted_bytes:
                raise InputError(f"{path} is truncated")
            if float_type and not np.isfinite(np.frombuffer(chunk, byte_order + float_type)).all():
                raise InputError(f"{path} holds NaN or infinity")
            unread_bytes -= wanted_bytes
