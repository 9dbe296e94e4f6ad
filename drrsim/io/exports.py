"""Arrays that a program holds, saved for clinic tools and for RTK."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from drrsim.arguments import finite
from drrsim.errors import InputError
from drrsim.geometry import Placement, Views
from drrsim.io.paths import PathName, existing


def write_rt_images(
    folder: PathName,
    images: ArrayLike,
    views: Views,
    patient: Placement,
    *,
    time_s: ArrayLike | None = None,
    identity: PathName | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """An RT Image for each view of `[N, H, W]` bool, uint8, uint16 or floats that are not negative.

    The files name no patient, unless `identity` is the DICOM CT whose patient and study they are to join.
    """
    from drrsim.io.dicom.rt_geometry import check_views
    from drrsim.io.output.rt_images import RtImageWriter, identity_in
    from drrsim.io.output.staging import is_foreign_dicom, refuse_foreign_dicom, staged_folder

    stack = _checked(images, views)
    check_views(views)
    if stack.dtype not in (bool, np.uint8, np.uint16) and not (stack.dtype.kind == "f" and stack.min() >= 0):
        raise InputError(
            f"images must be bool, uint8, uint16 or floats that are not negative, not {stack.dtype}"
        )
    times_s = np.zeros(len(views)) if time_s is None else finite("time_s", time_s, (len(views),))
    writer = RtImageWriter(patient, None if identity is None else identity_in(existing(identity)))
    path, digits = Path(folder).expanduser(), max(4, len(str(len(views) - 1)))
    names = [f"image_{view:0{digits}}.dcm" for view in range(len(views))]

    def find_earlier() -> list[Path]:
        refuse_foreign_dicom(path / name for name in names if (path / name).is_file())
        numbered = sorted(path.glob("image_[0-9]*[0-9].dcm"))
        return _replaced([file for file in numbered if not is_foreign_dicom(file)], overwrite)

    with staged_folder(path, find_earlier) as draft:
        for view, name in enumerate(names):
            writer.write(draft / name, stack[view], views[view : view + 1], "image", times_s[view])
    return [path / name for name in names]


def write_rtk(folder: PathName, line_integrals: ArrayLike, views: Views, *, overwrite: bool = False) -> None:
    """`projections.mha` and `geometry.xml`, in the table's frame with the isocentre at its origin."""
    from drrsim.io.output import rtk
    from drrsim.io.output.staging import staged_folder

    stack, path = _checked(line_integrals, views), Path(folder).expanduser()
    if stack.dtype.kind != "f":
        raise InputError(f"RTK reconstructs from line integrals, which are floats, not {stack.dtype}")
    rtk.check_views(views)
    files = [path / rtk.STACK_NAME, path / rtk.GEOMETRY_NAME]
    with staged_folder(path, lambda: _replaced([*filter(Path.is_file, files)], overwrite)) as draft:
        rtk.save(stack, views, draft)


def _checked(images: ArrayLike, views: Views) -> NDArray[Any]:
    if not isinstance(views, Views):
        raise InputError(f"views must come from imager.views(...), not be {type(views).__name__}")
    if hasattr(images, "__cuda_array_interface__"):
        raise InputError("the images are on a GPU; copy them to the host first")
    stack = np.asarray(images)
    if stack.shape != (len(views), *views.shape) or stack.dtype.kind not in "biuf" or not len(views):
        raise InputError(f"{views} need an image each, and these are {stack.dtype} of shape {stack.shape}")
    if not np.isfinite(stack).all():
        raise InputError("the images hold NaN or infinity")
    return stack


def _replaced(files: list[Path], overwrite: bool) -> list[Path]:
    if files and not overwrite:
        raise InputError(f"{files[0]} exists; give overwrite=True to replace the earlier output")
    return files
