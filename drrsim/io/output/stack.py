"""All views in one file: NPZ with every array, or TIFF, MetaImage or NIfTI with one layer."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drrsim.arguments import Floats, one_of
from drrsim.engine.backends import CpuBackend
from drrsim.errors import InputError
from drrsim.geometry import Views
from drrsim.io.output.batch import LAYERS, Batch
from drrsim.io.output.itk_files import write_image

_SUFFIXES = (".npz", ".tif", ".tiff", ".mha", ".nii", ".nii.gz", ".dcm")
# Such a name surely means a file, so it must not quietly become a folder.
_ANY_FILE_SUFFIX = re.compile(r"\.(h5|mp4|[a-z]{2,5})", re.IGNORECASE)
# Every layer at once for NPZ; for the others one float32 layer and SimpleITK's copy of it.
_BYTES_PER_PIXEL = 11
_NIFTI_MAX_SIDE = 32_767


def stack_suffix(path: Path) -> str | None:
    return next((suffix for suffix in _SUFFIXES if path.name.lower().endswith(suffix)), None)


def check_stack(path: Path, views: Views, layer: str | None) -> None:
    suffix = stack_suffix(path)
    if layer is not None:
        one_of("layer", layer, LAYERS)
        if suffix == ".npz":
            raise InputError("--layer picks one array, and an NPZ file holds them all")
    if suffix == ".dcm" and len(views) > 1:
        raise InputError(
            f"a .dcm file holds one view, not {len(views):,}; name a folder, with --format dicom"
        )
    if suffix is None:
        if _ANY_FILE_SUFFIX.fullmatch(path.suffix) and not path.is_dir():
            raise InputError(
                f"cannot write {path.suffix}; name a folder for PNG, or a {', '.join(_SUFFIXES)} file"
            )
        return
    check_memory(views)
    if suffix.startswith(".nii") and len(views) > _NIFTI_MAX_SIDE:
        raise InputError(f"a NIfTI file holds at most {_NIFTI_MAX_SIDE:,} views, not {len(views):,}")


def check_memory(views: Views) -> None:
    size_bytes = len(views) * views.shape[0] * views.shape[1] * _BYTES_PER_PIXEL
    if size_bytes > CpuBackend().memory_bytes:
        raise InputError(f"{views} need {size_bytes / 2**30:,.0f} GiB as one file; write them as PNG files")


def write_stack(
    batches: Iterable[Batch], views: Views, path: Path, layer: str | None, settings_json: str
) -> None:
    suffix = stack_suffix(path)
    if suffix == ".npz":
        arrays: dict[str, Any] = _join(({**batch.layers, **batch.facts} for batch in batches), len(views))
        with path.open("wb") as file:
            np.savez(file, settings=settings_json, **arrays)
        return
    stack = _join(({"layer": batch.layer(layer)} for batch in batches), len(views))["layer"]
    stack = stack.view(np.uint8) if stack.dtype == bool else stack
    if suffix in (".tif", ".tiff"):
        import tifffile

        per_cm = tuple(10 / _pixel_mm(views))
        tifffile.imwrite(
            path, stack, photometric="minisblack", resolution=per_cm, resolutionunit="CENTIMETER"
        )
    else:
        write_itk_stack(stack, views, path)


def _pixel_mm(views: Views) -> Floats:
    return np.linalg.norm(views.vectors[0, 2:], axis=1)


def write_itk_stack(stack: NDArray[Any], views: Views, path: Path) -> None:
    """Channels, where there are any, become the components of a vector image."""
    import SimpleITK as sitk

    has_channels, pixel_mm = stack.ndim == 4, _pixel_mm(views)
    image = sitk.GetImageFromArray(
        np.moveaxis(stack, 1, -1) if has_channels else stack, isVector=has_channels
    )
    image.SetSpacing([*pixel_mm, 1])
    image.SetOrigin([*(-pixel_mm * views.center_px), 0])
    write_image(image, path)


def _join(parts: Iterable[dict[str, NDArray[Any]]], count: int) -> dict[str, NDArray[Any]]:
    """Concatenates as the parts arrive, so that each array is held only once."""
    joined: dict[str, NDArray[Any]] = {}
    first = 0
    for part in parts:
        for name, values in part.items():
            if name not in joined:
                joined[name] = np.empty((count, *values.shape[1:]), values.dtype)
            joined[name][first : first + len(values)] = values
        first += len(values)
    return joined
