"""Checking the fields that a user brings, and putting them on a grid that frames can blend quickly."""

from collections.abc import Sequence

import numpy as np

from drrsim.anatomy import Patient, Volume
from drrsim.anatomy.patient import MAX_PHASES
from drrsim.anatomy.resampling import resampled
from drrsim.engine.fields import as_deformation, smallest_jacobian
from drrsim.errors import InputError
from drrsim.motion.assessment import lung_errors_hu
from drrsim.motion.regions import model_grid
from drrsim.motion.warping import NO_MOTION, unfolded
from drrsim.progress import Progress

# Fields this close to the model's own step keep their grid.
_FINER_BELOW = 0.8
# A phase that hardly moves may be a little worse for its field: by this share of the largest error.
_TOLERANCE = 0.1


def adopted_fields(patient: Patient, fields: Sequence[Volume], progress: Progress) -> list[Volume]:
    count = len(patient.phases)
    if not isinstance(fields, Sequence) or isinstance(fields, str):
        raise InputError("fields must be a list of volumes; drrsim.io.read_fields reads a folder of them")
    if count > 1 and len(fields) != count:
        raise InputError(
            f"there are {count} phases but {len(fields)} fields; give one for each phase, "
            "and one of zeros for the phase that the others deform"
        )
    if not 2 <= len(fields) <= MAX_PHASES:
        raise InputError(f"a breath takes 2 to {MAX_PHASES} fields, not {len(fields)}")
    grid = model_grid(patient.ct)
    for index in progress(range(len(fields)), "Checking the fields"):
        as_deformation(f"field {index + 1}", fields[index])
        if not resampled(fields[index].with_array(np.ones(fields[index].shape, bool)), grid, 0).array.any():
            raise InputError(f"field {index + 1} lies outside the patient; check its origin")
    first = fields[0]
    if first.voxel_mm3 >= _FINER_BELOW**3 * grid.voxel_mm3 and all(map(first.shares_grid, fields)):
        fields = [field.with_array(field.array.astype(np.float32, copy=False)) for field in fields]
    else:
        # Fewer nodes can fold a field that did not fold on its own grid.
        fields = [resampled(field, grid) for field in fields]
        fields = [field if smallest_jacobian(field) > 0 else unfolded(field) for field in fields]
    if count > 1:
        _check_match(patient, fields, progress)
    return fields


def _check_match(patient: Patient, fields: list[Volume], progress: Progress) -> None:
    """Interpolation alone lowers the error of a noisy CT, so the opposite fields are tried as well."""
    errors = []
    for index in progress(range(len(fields)), "Comparing them with the phases"):
        field = fields[index]
        trials = [NO_MOTION, field, field.with_array(-field.array)]
        errors.append(lung_errors_hu(patient.ct, patient.phases[index], trials))
    before, after, opposite = np.transpose(errors)
    worst = int(np.argmax(after - before))
    is_reversed = opposite.mean() < after.mean()
    if is_reversed or after.mean() > before.mean() or after[worst] > before[worst] + _TOLERANCE * max(before):
        reference = [
            name for name, ct in zip(patient.phase_names, patient.phases, strict=True) if ct is patient.ct
        ]
        ct = f"phase {reference[0]}" if reference else "the CT"
        hint = (
            "They fit better negated, so they seem to be the inverses" if is_reversed else "Check their order"
        )
        raise InputError(
            f"the fields do not deform {ct} into the phases: field {worst + 1} takes the error in phase "
            f"{patient.phase_names[worst]} from {before[worst]:.0f} to {after[worst]:.0f} HU. {hint}. "
            f"A phase at p must be {ct} at p + u(p); phase= (--phase) picks another phase to deform"
        )
