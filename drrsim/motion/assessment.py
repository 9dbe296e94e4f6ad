"""How well a motion model reproduces the scanned phases."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drrsim.anatomy import Patient, Volume
from drrsim.anatomy.resampling import resampled
from drrsim.engine.fields import deformed_centroids_mm
from drrsim.errors import InputError
from drrsim.motion.regions import Regions
from drrsim.motion.registration import clamped
from drrsim.motion.warping import NO_MOTION, warped
from drrsim.progress import Progress, unreported

# Finer voxels are skipped, not averaged, so the error is still that of the voxels as scanned.
_SAMPLE_SPACING_MM = 2.0


@dataclass(frozen=True)
class PhaseFit:
    """The errors are root mean squares inside the phase's lungs, or its body if it shows none."""

    name: str
    smallest_jacobian: float
    largest_move_mm: float
    error_before_hu: float | None
    error_after_hu: float | None
    target_mm: list[float] | None
    # From the deformed target's centroid to that of the contour drawn on this phase.
    contour_distance_mm: float | None


def assess(patient: Patient, *, progress: Progress | None = None) -> list[PhaseFit]:
    """One entry for each of the model's fields. What the patient gives no means to measure is None."""
    if not isinstance(patient, Patient) or patient.motion is None:
        raise InputError("assess takes a patient with a motion model; call drrsim.motion.build first")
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
    return [_rms((clamped(warped(ct, field, inside)).array - scanned)[inside.array]) for field in fields]


def _rms(values: NDArray[Any]) -> float:
    return float(np.sqrt(np.square(values, dtype=np.float64).sum() / max(values.size, 1)))
