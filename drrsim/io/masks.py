"""A target from a mask file, or from a folder with one for each phase."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drrsim.anatomy import Volume
from drrsim.arguments import whole
from drrsim.errors import InputError
from drrsim.io.bounds import lies_inside
from drrsim.io.image_files import ImageFile
from drrsim.io.image_scans import MASK_NAME, files_of_phases, numbered_sets
from drrsim.io.paths import IMAGE_SUFFIXES, names_image_file
from drrsim.io.phase_names import Naming, numbers_in, phase_key
from drrsim.io.scans import Phase, Scan

# Resampling a mask with a smooth kernel overshoots 0 … 1 by up to this much.
_OVERSHOOT = 0.25
_LABELS_SHOWN = 20
_CHOOSE_LABEL = "choose one with label=N (--label N)"


def attach_masks(scan: Scan, path: Path, label: int | None, phase: object | None) -> None:
    """Give the scan's phases the masks at `path`, in place of any that they had."""
    sources: dict[Phase, tuple[ImageFile, int]]
    if path.is_dir():
        sources = {one: (ImageFile.single(file), 0) for one, file in _files_by_phase(scan, path).items()}
    elif not names_image_file(path):
        raise InputError(f"the mask {path} must be one of {', '.join(IMAGE_SUFFIXES)}")
    elif (file := ImageFile(path)).count > 1:
        if file.count != len(scan.phases):
            raise InputError(f"the mask {path} is a 4-D image of {file.count} volumes, {_beside(scan)}")
        sources = {one: (file, index) for index, one in enumerate(scan.phases)}
    elif phase is not None:
        sources = {scan.find(phase): (file, 0)}
    elif len(scan.phases) == 1:
        sources = {scan.reference or scan.phases[0]: (file, 0)}
    else:
        raise InputError(f"the mask {path} does not say which phase it was drawn on; {scan.how_to_choose}")
    for one in filter(None, [*scan.phases, scan.reference]):
        one.mask = partial(read_mask, *sources[one], label, one) if one in sources else None
        one.carried = None
    scan.needs_target = True
    if scan.is_isocenter_default:
        scan.isocenter = lambda grid: None


def _beside(scan: Scan) -> str:
    names = ", ".join(one.name for one in scan.phases)
    return f"but the CT has the phases {names}" if len(scan.phases) > 1 else "but the CT has one phase"


def _files_by_phase(scan: Scan, folder: Path) -> dict[Phase, Path]:
    sets = numbered_sets(folder, files_of_phases(folder))
    # The folder may be the one that holds the phases too.
    sets = [one for one in sets if MASK_NAME.search(str(one[0][0].relative_to(folder)))] or sets
    if len(sets) != 1:
        found = " and ".join(str(files[0].relative_to(folder)) for files, _ in sets) or "none"
        raise InputError(
            f"{folder} must hold one set of masks numbered by phase, such as mask_00.nii.gz, "
            f"but has {found}; or name one mask file"
        )
    files, naming = sets[0]
    by_key = {phase_key(one.name): one for one in scan.phases}
    if all(phase_key(name) in by_key for name in naming.names):
        return {by_key[phase_key(name)]: file for name, file in zip(naming.names, files, strict=True)}
    if not _matches_in_order(naming, scan):
        raise InputError(f"the masks in {folder} are numbered {', '.join(naming.names)}, {_beside(scan)}")
    return dict(zip(scan.phases, files, strict=True))


def _matches_in_order(masks: Naming, scan: Scan) -> bool:
    """Whether there is a mask for each phase, and one of the two is merely counted."""
    names = [one.name for one in scan.phases]
    numbers = [[number for name in one for number in numbers_in(name)] for one in (masks.names, names)]
    is_counted = any((np.diff(one) == 1).all() for one in numbers)
    return is_counted and len(masks.names) == len(names) and not masks.gap


def read_mask(
    file: ImageFile, index: int, label: int | None, phase: Phase, how_to_choose: str = _CHOOSE_LABEL
) -> Volume:
    """A float32 mask in 0 … 1, on the file's own grid."""
    path, stored, ct = file.path, file.volume(index), phase.grid()
    shares = _shares(stored.array, label, path, how_to_choose).astype(np.float32, copy=False)
    mask = stored.with_array(shares)
    centroid_mm = mask.centroid_mm()
    if not lies_inside(centroid_mm, ct):
        place = ", ".join(f"{value:.1f}" for value in centroid_mm)
        raise InputError(f"the mask {path} lies outside the CT, around ({place}) mm; has it lost its origin?")
    return mask


def _shares(values: NDArray[Any], label: int | None, path: Path, how_to_choose: str) -> NDArray[Any]:
    used = np.unique(values[values != 0])
    if not np.isfinite(used).all():
        raise InputError(f"the mask {path} holds NaN or infinity")
    if not used.size:
        raise InputError(f"the mask {path} is empty")
    labels = ", ".join(f"{value:g}" for value in used[:_LABELS_SHOWN])
    if used.size > _LABELS_SHOWN:
        labels += f" and {used.size - _LABELS_SHOWN} more"
    if label is not None:
        if whole("label", label, 1, 2**32) not in used:
            raise InputError(f"the mask {path} has no label {label}; it has {labels}")
        return values == label
    if used[0] >= -_OVERSHOOT and 0 < used[-1] <= 1 + _OVERSHOOT:
        return np.clip(values, 0, 1)
    if used[0] < 0 or (used != np.round(used)).any():
        raise InputError(
            f"{path} is not a mask: it runs from {values.min():g} to {values.max():g}, "
            "where a mask holds labels or shares in 0 … 1"
        )
    if used.size > 1:
        raise InputError(f"the mask {path} has several labels ({labels}); {how_to_choose}")
    return values != 0
