"""What a path holds, and one-line errors about it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from drrsim.errors import InputError

PathName = str | PathLike[str]

NIFTI_SUFFIXES = (".nii", ".nii.gz")
METAIMAGE_SUFFIXES = (".mha", ".mhd")
IMAGE_SUFFIXES = (*NIFTI_SUFFIXES, *METAIMAGE_SUFFIXES, ".nrrd", ".nhdr")


def existing(path: PathName) -> Path:
    if not isinstance(path, str | PathLike) or path == "":
        raise InputError(f"expected the path of a file or folder, not {path!r}")
    with reading(Path(path)):
        found = Path(path).expanduser()
        if not found.exists():
            raise InputError(f"{found} does not exist")
    return found


def names_image_file(path: PathName) -> bool:
    return str(path).lower().endswith(IMAGE_SUFFIXES)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a parser raises on a bad file into one line that names the file."""
    try:
        # pydicom warns about each harmless departure from the standard.
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Exception as error:
        # ITK puts its source location first and the cause last.
        cause = (str(error).strip() or type(error).__name__).splitlines()[-1].split("): ")[-1]
        raise InputError(f"cannot read {path}: {cause[:200]}") from error
