"""Writing through ITK, which knows only lower-case suffixes and does not notice a NIfTI file cut short."""

import gzip
import shutil
from pathlib import Path
from typing import Any

from drrsim.io.paths import NIFTI_SUFFIXES

_NIFTI_HEADER_BYTES = 352


def write_image(image: Any, draft: Path) -> None:
    """`draft` must be staged, since a file may be left beside it."""
    import SimpleITK as sitk

    is_nifti, suffix = draft.name.lower().endswith(NIFTI_SUFFIXES), draft.suffix.lower()
    plain = draft.with_name(f"plain{'.nii' if is_nifti else suffix}")
    try:
        sitk.WriteImage(image, plain)
    except RuntimeError as error:
        raise OSError(str(error).strip().splitlines()[-1]) from error
    if is_nifti and plain.stat().st_size < _NIFTI_HEADER_BYTES + sitk.GetArrayViewFromImage(image).nbytes:
        raise OSError("the disk took only part of it")
    if suffix == ".gz":
        with (
            plain.open("rb") as source,
            draft.open("wb") as file,
            gzip.GzipFile("", "wb", 1, file, 0) as packed,
        ):
            shutil.copyfileobj(source, packed)
    else:
        plain.rename(draft)
