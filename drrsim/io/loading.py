"""The two ways in: load a patient, or list what a path holds."""

from os import PathLike

from numpy.typing import ArrayLike

from drrsim.anatomy import Patient
from drrsim.errors import InputError
from drrsim.io.image_files import describe_image, read_ct
from drrsim.io.inventory import Inventory
from drrsim.io.masks import read_mask
from drrsim.io.paths import PathName, existing, names_image_file
from drrsim.io.saved import find_saved, read_saved


def load(
    path: PathName,
    target: PathName | None = None,
    *,
    series: int | str | None = None,
    label: int | None = None,
    isocenter: ArrayLike | None = None,
    position: str | None = None,
) -> Patient:
    """Read a DICOM folder tree, a multi-frame DICOM file, or a NIfTI, MetaImage or NRRD file.

    `target` is a structure's name or a mask file, and `label` chooses one value of that file. `series`
    chooses a CT by its number in `inspect`, its UID or its description. `isocenter` (LPS) and `position`
    replace what the files say. Image files record no position, and are HFS unless told otherwise.
    """
    source = existing(path)
    if not isinstance(target, str | PathLike | None):
        raise InputError(f"target must be a structure's name or a mask file, not {type(target).__name__}")
    structure = target if isinstance(target, str) and not names_image_file(target) else None
    mask_path = existing(target) if target is not None and structure is None else None
    if label is not None and mask_path is None:
        raise InputError("label chooses a value in a mask file, but the target is not a mask file")

    if saved := find_saved(source):
        patient = read_saved(saved)
        if structure is not None or series is not None:
            raise InputError(f"{saved} is a saved patient, with no series or structures to choose from")
        return Patient(
            patient.ct,
            patient.target if mask_path is None else read_mask(mask_path, label, patient.ct),
            patient.isocenter if isocenter is None else isocenter,
            position or patient.position,
            phases=patient.phases,
            phase_targets=patient.phase_targets if mask_path is None else None,
            phase_names=patient.phase_names,
            motion=patient.motion,
        )
    if names_image_file(source) and not source.is_dir():
        if structure is not None:
            raise InputError(
                f"{source} holds no structures, so the target must be a mask file, not {structure!r}"
            )
        if series not in (None, 1, "1"):
            raise InputError(f"{source} holds one volume, so there is no series {series!r}")
        ct, mask = read_ct(source), None
        position = "HFS" if position is None else position
    else:
        from drrsim.io.dicom.patient import read_patient

        ct, mask, isocenter, position = read_patient(source, structure, series, isocenter, position)
    if mask_path is not None:
        mask = read_mask(mask_path, label, ct)
    return Patient(ct, mask, isocenter, position)


def inspect(path: PathName) -> Inventory:
    """The CT series, structures and plan isocentres at `path`. No pixels are read."""
    source = existing(path)
    if names_image_file(source) and not source.is_dir():
        return Inventory((describe_image(source),))
    from drrsim.io.dicom.listing import list_contents

    return list_contents(source)
