"""Bringing what depends on the target up to date, when a breathing patient gets another."""

import copy

import numpy as np

from drrsim.anatomy import Patient, Volume
from drrsim.anatomy.resampling import resampled
from drrsim.motion.assessment import follows_phases
from drrsim.motion.contours import deformed_target
from drrsim.motion.model import MotionModel
from drrsim.motion.single_ct import single_ct_model
from drrsim.motion.solid import solid_model

_MOVING_SHARE = 0.1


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


def _freed_for(target: Volume, motion: MotionModel) -> MotionModel:
    """The model, less a stored mobility that would hold part of the new target back."""
    if motion.mobility is None:
        return motion
    box = target.cropped()
    if resampled(motion.mobility, box, outside=0).array[box.array > 0].min() > 0.999:
        return motion
    freed = copy.copy(motion)
    freed.mobility = None
    return freed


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
