"""Giving a patient a motion model, keeping it up to date, and measuring how well it fits the phases."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from drrsim.anatomy import Patient, Volume
from drrsim.anatomy.patient import MAX_PHASES, MotionFields, check_patient
from drrsim.anatomy.volume import resampled
from drrsim.arguments import one_of
from drrsim.engine.deformation import as_deformation, smallest_jacobian
from drrsim.engine.target import deformed_centroids_mm
from drrsim.errors import InputError
from drrsim.motion.carrying import resting_landmarks, shown_landmarks, warped_masks
from drrsim.motion.models.model import MotionModel, SolidTarget, solid_model
from drrsim.motion.models.registration import (
    DeformableRegistration,
    clamped,
    end_exhale_model,
    mid_position_model,
)
from drrsim.motion.models.single_ct import single_ct_model
from drrsim.motion.regions import Regions, model_grid
from drrsim.motion.warping import NO_MOTION, carried_target, deformed_target, inverted, unfolded, warped
from drrsim.progress import Progress, unreported

_MOVING_SHARE = 0.1
# Finer voxels are skipped, not averaged, so the error is still that of the voxels as scanned.
_SAMPLE_SPACING_MM = 2.0

# Fields this close to the model's own step keep their grid.
_FINER_BELOW = 0.8
# A phase that hardly moves may be a little worse for its field: by this share of the largest error.
_TOLERANCE = 0.1

_PHASE_MODELS = {"mid-position": mid_position_model, "end-exhale": end_exhale_model}
MODELS = ("auto", *_PHASE_MODELS, "single-ct")


def refitted(patient: Patient, old_target: Volume | None) -> Patient:
    """`patient`, whose motion was made for `old_target`, with the same breath for its own target."""
    motion = patient.motion
    if motion is None or patient.target is None:
        return patient
    if motion.kind != "single-ct":
        # A user's own fields stay as they were given.
        motion = motion if motion.kind == "custom" else solid_model(motion, patient.target)
        return with_carried_targets(patient.replace(motion=_freed_for(patient.target, motion)))
    # Away from its target, this model's fields are in proportion to its amplitude.
    unit = single_ct_model(patient.replace(target=old_target), 1)
    return patient.replace(motion=single_ct_model(patient, _usual_ratio(motion.fields[0], unit.fields[0])))


def _freed_for(target: Volume, motion: MotionFields) -> MotionFields:
    """The model, less a stored mobility that would hold part of the new target back."""
    box, mobility = target.cropped(), motion.mobility
    if mobility is not None and resampled(mobility, box, outside=0).array[box.array > 0].min() <= 0.999:
        motion = copy.copy(motion)
        motion.mobility = None
    return motion


def with_carried_targets(patient: Patient) -> Patient:
    """`patient`, with its target deformed into each scanned phase that has no drawn contour."""
    if patient.motion is None or patient.target is None or not follows_phases(patient):
        return patient
    pairs = zip(patient.phase_targets, solid_model(patient.motion, patient.target).fields, strict=True)
    carried = [None if drawn else deformed_target(patient.target, field) for drawn, field in pairs]
    return patient.replace(carried_targets=carried)


def _usual_ratio(field: Volume, unit: Volume) -> float:
    lengths_mm, units_mm = (np.linalg.norm(one.array, axis=-1) for one in (resampled(field, unit), unit))
    moves = units_mm > _MOVING_SHARE * units_mm.max()
    return float(np.median(lengths_mm[moves] / units_mm[moves]))


def build(
    patient: Patient,
    model: str = "auto",
    *,
    fields: Sequence[Volume] | None = None,
    amplitude_mm: float | None = None,
    progress: Progress | None = None,
) -> Patient:
    """Give a patient a motion model, which deforms its CT and its masks through a breath.

    Args:
        patient: A 4D-CT or a single CT.
        model: "mid-position" and "end-exhale" register the phases, and replace `ct`, its masks and its
            landmarks by those of that state. "single-ct" models a breath from the anatomy. "auto" keeps a
            model that the patient has, and is otherwise "mid-position" for a 4D-CT and "single-ct" for one
            phase.
        fields: Your own fields `[z, y, x, 3]` in mm LPS, in place of a model. Phase i at p must be
            `patient.ct` at p + fields[i](p). Give one for each phase, or 2 to 100 for a single CT.
        amplitude_mm: The diaphragm's travel, 16 by default. Only "single-ct" takes it.
        progress: A function of `(items, description)`, such as `tqdm`, that wraps each slow loop.

    Returns:
        A new patient with `motion`. The isocentre and the phases stay as they are, and a phase with no drawn
        contour gets the deformed target in `carried_targets`.

    Example:
        >>> drrsim.motion.build(drrsim.phantoms.thorax(spacing_mm=4), amplitude_mm=12).motion.kind
        'single-ct'
    """
    check_patient("build", patient)
    model, progress = one_of("motion model", model, MODELS), progress or unreported
    if fields is not None and (model != "auto" or amplitude_mm is not None):
        raise InputError("fields are a motion model already, so they take no model or amplitude")
    if model == "auto" and fields is None and patient.motion is not None:
        if amplitude_mm is None:
            return patient.replace()
        if patient.motion.kind != "single-ct":
            raise InputError(
                f"only single-ct takes an amplitude, and this patient has a {patient.motion.kind} model; "
                'to replace that, pass `model="single-ct"`'
            )
        model = "single-ct"
    if fields is None and model != "single-ct":
        patient.check_cycle()
        if model == "auto":
            model = "mid-position" if len(patient.phases) > 1 else "single-ct"
    if model == "single-ct":
        return patient.replace(motion=single_ct_model(patient, amplitude_mm))
    motion: MotionFields
    if fields is not None:
        ct, motion = patient.ct, MotionModel(adopted_fields(patient, fields, progress), "custom")
    elif amplitude_mm is not None:
        raise InputError(f"the {model} model breathes as the phases do; only single-ct takes an amplitude")
    elif len(patient.phases) < 2:
        raise InputError(
            f'the {model} model needs a 4D-CT, but this patient has one phase; use `model="single-ct"`'
        )
    else:
        ct, fields = _PHASE_MODELS[model](patient.phases, progress)
        motion = MotionModel(fields, model)
    target, carrier = _target_on(ct, patient, motion)
    if motion.kind != "custom":
        motion = solid_model(carrier, target)
    built = patient.replace(ct=ct, target=target, motion=motion)
    if ct is not patient.ct and (patient.structures or patient.landmarks):
        field = _field_to_own_ct(ct, patient, carrier.fields)
        # The final field takes the landmarks back to exactly where they were set.
        final = _field_to_own_ct(ct, patient, motion.fields) if patient.ct in patient.phases else field
        landmarks = resting_landmarks(patient.landmarks, final)
        built = built.replace(structures=_resting_structures(patient, field), landmarks=landmarks)
    return with_carried_targets(built)


def _resting_structures(patient: Patient, field: Volume) -> dict[str, Volume]:
    """Partial volumes place a contour to less than a voxel, and it keeps that, as the target does."""
    masks, inverse = patient.structures, inverted(field)
    contours = {
        name: carried_target([mask], [field], [inverse])
        for name, mask in masks.items()
        if mask.array.dtype != bool and mask.array.any()
    }
    others = {name: mask for name, mask in masks.items() if name not in contours}
    return masks | contours | warped_masks(others, inverse, patient.ct)


def at_phase(patient: Patient, index: int) -> Patient:
    """Take one phase of a 4D-CT as a still patient, with the structures and the landmarks carried there.

    Args:
        patient: A 4D-CT. If it has structures or landmarks, it needs a motion model of its phases.
        index: The phase's place in `patient.phases`. Negative numbers count from the end.

    Returns:
        `patient.phase(index)` with every structure and landmark. Each mask is a box on the lattice that it
        had. Bool masks stay bool, and so lie within half a voxel of where the model takes them.

    Example:
        >>> scan = drrsim.phantoms.dynamic(spacing_mm=5, phase_count=2, phases=True, anatomy=True)
        >>> round(float(drrsim.motion.at_phase(scan, 0).landmarks["sphere"][2]), 1)
        -10.0
    """
    check_patient("at_phase", patient)
    phase = patient.phase(index)
    if phase.ct is patient.ct or not (patient.structures or patient.landmarks):
        return phase
    if patient.motion is None or not follows_phases(patient):
        raise InputError(
            "the structures and landmarks reach the other phases only through a motion model of those; "
            'make one with `drrsim.motion.build` and `model="mid-position"`'
        )
    field = patient.motion.fields[index]
    structures = warped_masks(patient.structures, field, phase.ct)
    return phase.replace(structures=structures, landmarks=shown_landmarks(patient.landmarks, field))


def _field_to_own_ct(ct: Volume, patient: Patient, fields: list[Volume]) -> Volume:
    """What deforms the model's `ct` into the patient's."""
    if patient.ct in patient.phases:
        return fields[patient.phases.index(patient.ct)]
    return DeformableRegistration(ct, fields[0]).field_of(patient.ct)


def _target_on(ct: Volume, patient: Patient, motion: MotionFields) -> tuple[Volume | None, MotionFields]:
    """The target, and the model that carried it there.

    A contour drawn on `ct` itself is kept as it is. Otherwise every drawn contour has a say.
    """
    drawn = {index: mask for index, mask in enumerate(patient.phase_targets) if mask is not None}
    is_carried = bool(drawn) and patient.target in patient.carried_targets
    own = None if is_carried else patient.target
    for scan, mask in zip([patient.ct, *patient.phases], [own, *patient.phase_targets], strict=True):
        if scan is ct and mask is not None:
            return mask, motion
    if not drawn and patient.target is not None and patient.ct in patient.phases:
        drawn = {patient.phases.index(patient.ct): patient.target}
    # Registered fields swell the tumour with the lung round it, so carrying it tells at first only its place.
    if drawn:
        masks = list(drawn.values())
        motion = solid_model(motion, carried_target(masks, [motion.fields[index] for index in drawn]))
        return carried_target(masks, [motion.fields[index] for index in drawn]), motion
    if patient.target is None:
        return None, motion
    field = _field_to_own_ct(ct, patient, motion.fields)
    solid = SolidTarget(carried_target([patient.target], [field]), field)
    return carried_target([patient.target], [solid.holder(field)(field)]), motion


@dataclass(frozen=True)
class PhaseFit:
    """How well a motion model reproduces one phase. What the patient gives no means to measure is None.

    Attributes:
        name: The phase's name, or the field's index if the fields stand for no scanned phases.
        smallest_jacobian: The field's least local ratio of volumes. Values near 0 are close to folding.
        largest_move_mm: The length of the field's longest vector.
        error_before_hu: The RMS difference between the phase and the model's CT, inside the phase's lungs, or
            its body if it shows none.
        error_after_hu: The same once the field has deformed that CT.
        target_mm: The deformed target's centroid, as (x, y, z) in LPS.
        contour_distance_mm: From there to the centroid of the contour that was drawn on this phase.

    Example:
        >>> fit = drrsim.motion.assess(drrsim.phantoms.dynamic(spacing_mm=5, phase_count=2))[0]
        >>> fit.name, round(fit.largest_move_mm), fit.error_after_hu
        ('0', 10, None)
    """

    name: str
    smallest_jacobian: float
    largest_move_mm: float
    error_before_hu: float | None
    error_after_hu: float | None
    target_mm: list[float] | None
    contour_distance_mm: float | None


def assess(patient: Patient, *, progress: Progress | None = None) -> list[PhaseFit]:
    """Measure how well a patient's motion model reproduces the scanned phases.

    Args:
        patient: A patient with `motion`, such as `build` returns.
        progress: A function of `(items, description)`, such as `tqdm`, that wraps the loop over phases.

    Returns:
        A `PhaseFit` for each of the model's fields.

    Example:
        >>> fits = drrsim.motion.assess(drrsim.phantoms.dynamic(spacing_mm=5, phase_count=2, phases=True))
        >>> [fit.error_after_hu < fit.error_before_hu for fit in fits]
        [True, True]
    """
    if not isinstance(patient, Patient) or patient.motion is None:
        raise InputError("assess takes a patient with a motion model; use `drrsim.motion.build` first")
    fields, fits = patient.motion.fields, []
    path_mm = None if patient.target is None else deformed_centroids_mm(patient.target, fields)
    for index, field in (progress or unreported)([*enumerate(fields)], "Measuring the fit"):
        name, before, after, distance = str(index), None, None, None
        if follows_phases(patient):
            name, drawn = patient.phase_names[index], patient.phase_targets[index]
            before, after = lung_errors_hu(patient.ct, patient.phases[index], [NO_MOTION, field])
            if path_mm is not None and drawn is not None:
                distance = float(np.linalg.norm(path_mm[index] - drawn.centroid_mm()))
        largest = float(np.linalg.norm(field.array, axis=-1).max())
        target = None if path_mm is None else path_mm[index].tolist()
        jacobian = patient.motion.smallest_jacobians[index]
        fits.append(PhaseFit(name, jacobian, largest, before, after, target, distance))
    return fits


def follows_phases(patient: Patient) -> bool:
    """Whether each field stands for a scanned phase."""
    motion = patient.motion
    return motion is not None and motion.kind != "single-ct" and len(motion.fields) == len(patient.phases)


def lung_errors_hu(ct: Volume, phase: Volume, fields: list[Volume]) -> list[float]:
    """The difference from `phase` of `ct` under each field, as a root mean square inside the lungs."""
    x, y, z = steps = np.maximum(np.rint(_SAMPLE_SPACING_MM / phase.spacing), 1).astype(int)
    samples = Volume(phase.array[::z, ::y, ::x], phase.spacing * steps, phase.origin, phase.direction)
    regions = Regions(phase)
    region = (regions.lungs if regions.lungs.array.any() else regions.body).cropped()
    inside = samples.with_array(resampled(region, samples, outside=0).array > 0.5).cropped()
    scanned = clamped(resampled(samples, inside)).array
    misses = ((clamped(warped(ct, field, inside)).array - scanned)[inside.array] for field in fields)
    return [float(np.sqrt(np.square(hu, dtype=np.float64).sum() / max(hu.size, 1))) for hu in misses]


def adopted_fields(patient: Patient, fields: Sequence[Volume], progress: Progress) -> list[Volume]:
    count = len(patient.phases)
    if not isinstance(fields, Sequence) or isinstance(fields, str):
        raise InputError("fields must be a list of volumes; `drrsim.io.read_fields` reads a folder of them")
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
        candidates = [NO_MOTION, field, field.with_array(-field.array)]
        errors.append(lung_errors_hu(patient.ct, patient.phases[index], candidates))
    before, after, opposite = np.transpose(errors)
    worst = int(np.argmax(after - before))
    is_reversed = opposite.mean() < after.mean()
    if is_reversed or after.mean() > before.mean() or after[worst] > before[worst] + _TOLERANCE * max(before):
        names, ct = patient.phase_names, "the CT"
        if patient.ct in patient.phases:
            ct = f"phase {names[patient.phases.index(patient.ct)]}"
        hint = "Check their order"
        if is_reversed:
            hint = "They fit better negated, so they seem to be the inverses"
        raise InputError(
            f"the fields do not deform {ct} into the phases: field {worst + 1} takes the error in phase "
            f"{names[worst]} from {before[worst]:.0f} to {after[worst]:.0f} HU. {hint}. "
            f"A phase at p must be {ct} at p + u(p); `phase=` picks another phase to deform"
        )
