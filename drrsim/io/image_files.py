"""NIfTI, MetaImage and NRRD volumes."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from gzip import BadGzipFile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drrsim.anatomy.patient import MAX_PHASES
from drrsim.anatomy.volume import Volume, check_size
from drrsim.arguments import Floats
from drrsim.errors import InputError
from drrsim.io.nifti import check_nifti, read_sform
from drrsim.io.paths import METAIMAGE_SUFFIXES, NIFTI_SUFFIXES, reading
from drrsim.io.quiet import silenced_stderr
from drrsim.io.text_headers import (
    check_metaimage_data,
    check_metaimage_header,
    check_nrrd_data,
    check_nrrd_header,
    nrrd_header,
)

NIFTI, METAIMAGE, NRRD = "NiftiImageIO", "MetaImageIO", "NrrdImageIO"
_HEADER_CHECKS = {METAIMAGE: check_metaimage_header, NRRD: check_nrrd_header}
_DATA_CHECKS = {METAIMAGE: check_metaimage_data, NRRD: check_nrrd_data}


class ImageFile:
    """`count` volumes on one `grid`: one, or the phases of a 4-D file. Voxels are read on first use."""

    def __init__(self, path: Path) -> None:
        self.path, self._reader = path, read_header(path)
        size, components = self._reader.GetSize(), self._reader.GetNumberOfComponents()
        if len(size) < 3 or any(side > 1 for side in size[4:]):
            raise InputError(f"{path} is a {len(size)}-D image ({'×'.join(map(str, size))}), not a volume")
        self.count = math.prod(size[3:])
        if components != 1:
            # ITK takes the axis of a NRRD sequence for a voxel's components.
            kinds = nrrd_header(path).get("kinds", "").split() if self._reader.GetImageIO() == NRRD else []
            if self.count > 1 or "list" not in kinds:
                raise InputError(f"{path} has {components} values in each voxel, not one")
            self.count = components
        if self.count > MAX_PHASES:
            raise InputError(f"{path} holds {self.count:,} volumes, past the limit of {MAX_PHASES} phases")
        self.grid = read_grid(path, self._reader)

    @classmethod
    def single(cls, path: Path) -> "ImageFile":
        file = cls(path)
        if file.count > 1:
            raise InputError(f"{path} is a 4-D image of {file.count} volumes, not one 3-D volume")
        return file

    def volume(self, index: int = 0) -> Volume:
        return self.grid.with_array(np.ascontiguousarray(self._arrays[index]))

    @cached_property
    def _arrays(self) -> NDArray[Any]:
        array = read_array(self.path, self._reader)
        if self._reader.GetNumberOfComponents() > 1:
            array = np.moveaxis(array, -1, 0)
        return array.reshape(self.count, *self.grid.shape)


def read_grid(path: Path, reader: Any) -> Volume:
    """The geometry alone."""
    with reading(path):
        shape = reader.GetSize()[2::-1]
        check_size(shape)
        return Volume(np.broadcast_to(0, shape), *_placement(path, reader))


def read_array(path: Path, reader: Any) -> NDArray[Any]:
    import SimpleITK as sitk

    with reading(path), _reading_voxels(path):
        check_size((*reader.GetSize()[::-1], reader.GetNumberOfComponents()))
        if reader.GetImageIO() == NIFTI:
            check_nifti(path, reader)
        with silenced_stderr():
            array = sitk.GetArrayFromImage(reader.Execute())
        if check_data := _DATA_CHECKS.get(reader.GetImageIO()):
            check_data(path, array.nbytes)
    return array


def _image_io(path: Path) -> str:
    """ITK's own choice of reader fails on upper-case suffixes."""
    name = path.name.lower()
    if name.endswith(NIFTI_SUFFIXES):
        return NIFTI
    return METAIMAGE if name.endswith(METAIMAGE_SUFFIXES) else NRRD


def read_header(path: Path) -> Any:
    import SimpleITK as sitk

    with reading(path):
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


@contextmanager
def _reading_voxels(path: Path) -> Iterator[None]:
    try:
        yield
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
