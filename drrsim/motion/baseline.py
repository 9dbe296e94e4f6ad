"""Which tissue takes part when the target's baseline shifts."""

import numpy as np

from drrsim.anatomy import Patient, Volume
from drrsim.anatomy.resampling import resampled
from drrsim.motion.landmarks import STEP_MM, Landmarks, distance_mm, ramp, smoothed

# The share changes no faster than by 1 over this length, which keeps a shift of 8 mm from folding.
_STEEPEST_MM = 24.0
_LEAST_TARGET_SHARE = 0.55


def mobility(patient: Patient, grid: Volume) -> Volume:
    """The share of a baseline shift that each node of `grid` takes, in 0 … 1.

    It is 1 round the target and within the chest, and 0 at the spine, the couch, the skin and the scan's
    ends. A target that lies against one of those takes it along, so as to keep over half of the shift.
    """
    at = Landmarks(patient)
    shares = ramp(at.from_path_mm, 48, STEP_MM)
    if at.lungs.any():
        dome, apex = at.lung_span_mm
        chest = (
            np.clip((at.inside_ribs_mm + STEP_MM) / 36, 0, 1)
            * ramp(at.z, dome - 60, dome)
            * ramp(at.z, apex + 15, apex - 45)
        )
        shares += chest * (1 - shares)
    elif patient.target is None:
        shares += 1

    under_skin_mm = smoothed(distance_mm(~at.body), 4) - STEP_MM - 2
    for free_mm in (under_skin_mm, at.from_spine_mm, at.from_couch_mm - STEP_MM, *at.from_ends_mm):
        shares = np.minimum(shares, np.maximum(free_mm / _STEEPEST_MM, 0))

    if patient.target is not None:
        cone = smoothed(at.from_target_mm, 4) / _STEEPEST_MM
        cone -= cone.min()
        for peak in np.linspace(0, 1, 41):
            shares = np.maximum(shares, peak - cone)
            if at.target_mean(shares) >= _LEAST_TARGET_SHARE:
                break
    return resampled(at.placed(np.clip(shares, 0, 1)), grid)
