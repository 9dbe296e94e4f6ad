"""NIfTI, MetaImage and NRRD volumes."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from gzip import BadGzipFile
from pathlib import Path
from typing import Any

import numpy as np

from drrsim.anatomy.volume import Volume, check_size
from drrsim.arguments import Floats
from drrsim.errors import InputError
from drrsim.io.hounsfield import check_hounsfield, compact
from drrsim.io.inventory import SeriesInfo
from drrsim.io.nifti import check_nifti, read_sform
from drrsim.io.paths import METAIMAGE_SUFFIXES, NIFTI_SUFFIXES, reading
from drrsim.io.quiet import silenced_stderr
from drrsim.io.text_headers import (
    check_metaimage_data,
    check_metaimage_header,
    check_nrrd_data,
    check_nrrd_header,
)

NIFTI, METAIMAGE, NRRD = "NiftiImageIO", "MetaImageIO", "NrrdImageIO"
_HEADER_CHECKS = {METAIMAGE: check_metaimage_header, NRRD: check_nrrd_header}
_DATA_CHECKS = {METAIMAGE: check_metaimage_data, NRRD: check_nrrd_data}


def read_ct(path: Path) -> Volume:
    volume = read_volume(path)
    hounsfield = compact(volume.array)
    check_hounsfield(hounsfield, path)
    return Volume(hounsfield, volume.spacing, volume.origin, volume.direction)


def read_volume(path: Path) -> Volume:
    return read_voxels(path, _scalar_header(path))


def read_voxels(path: Path, reader: Any) -> Volume:
    import SimpleITK as sitk

    with reading(path):
        shape = reader.GetSize()[2::-1]
        check_size(shape)
        components = reader.GetNumberOfComponents()
        with _reading_voxels(path):
            if reader.GetImageIO() == NIFTI:
                check_nifti(path, reader)
            with silenced_stderr():
                array = sitk.GetArrayFromImage(reader.Execute())
            if check_data := _DATA_CHECKS.get(reader.GetImageIO()):
                check_data(path, array.nbytes)
        array = array.reshape(shape if components == 1 else (*shape, components))
        return Volume(array, *_placement(path, reader))


def describe_image(path: Path) -> SeriesInfo:
    with reading(path):
        reader = _scalar_header(path)
        spacing_mm, _, _ = _placement(path, reader)
    return SeriesInfo(1, path.name, reader.GetSize()[:3], tuple(spacing_mm.tolist()))


def _image_io(path: Path) -> str:
    """ITK's own choice of reader fails on upper-case suffixes."""
    name = path.name.lower()
    if name.endswith(NIFTI_SUFFIXES):
        return NIFTI
    return METAIMAGE if name.endswith(METAIMAGE_SUFFIXES) else NRRD


def read_header(path: Path) -> Any:
    with reading(path):
        return _read_header(path)


def _read_header(path: Path) -> Any:
    import SimpleITK as sitk

    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.SetImageIO(_image_io(path))
    if check_header := _HEADER_CHECKS.get(reader.GetImageIO()):
        check_header(path)
    try:
        with silenced_stderr():
            reader.ReadImageInformation()
    except RuntimeError as error:
        if reader.GetImageIO() != METAIMAGE:
            raise
        # The only reason that this reader gives is a stale errno.
        raise InputError(f"the header of {path} is malformed") from error
    return reader


def _scalar_header(path: Path) -> Any:
    reader = read_header(path)
    size = reader.GetSize()
    if len(size) < 3 or any(side > 1 for side in size[3:]):
        raise InputError(f"{path} is a {len(size)}-D image ({'×'.join(map(str, size))}), not one 3-D volume")
    if reader.GetNumberOfComponents() != 1:
        raise InputError(f"{path} has {reader.GetNumberOfComponents()} values in each voxel, not one")
    return reader


@contextmanager
def _reading_voxels(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (RuntimeError, EOFError, BadGzipFile, zlib.error) as error:
        # ITK's own reason is often a stale errno.
        raise InputError(f"the voxel data of {path} is truncated, damaged or absent") from error


def _placement(path: Path, reader: Any) -> tuple[Floats, Floats, Floats]:
    """A Volume's spacing, origin and direction."""
    if reader.GetImageIO() == NIFTI and (sform := read_sform(path, reader)) is not None:
        spacing_mm = np.linalg.norm(sform[:, :3], axis=0)
        return spacing_mm, sform[:, 3], sform[:, :3] / spacing_mm
    direction = np.reshape(reader.GetDirection(), (reader.GetDimension(), -1))[:3, :3]
    return np.array(reader.GetSpacing()[:3]), np.array(reader.GetOrigin()[:3]), direction
