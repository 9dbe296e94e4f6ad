"""The heart's contraction."""

import numpy as np

from drrsim.anatomy import Patient, Volume
from drrsim.anatomy.resampling import resampled
from drrsim.arguments import Floats
from drrsim.errors import InputError
from drrsim.motion.landmarks import STEP_MM, Landmarks, distance_mm, ramp, smoothed
from drrsim.motion.regions import Mask

_FADE_MM = 42.0
# A heart is no ball: it reaches this many times as far as the largest ball that fits it.
_REACH = 1.4


def heartbeat_field(patient: Patient, grid: Volume) -> Volume:
    """The field on `grid` at peak systole, scaled so that the heart's wall moves in by at most 1 mm."""
    at = Landmarks(patient)
    at.require_lungs("a heartbeat")
    dome, _ = at.lung_span_mm
    mediastinum = (at.inside_ribs_mm > 0) & (at.from_spine_mm > 0) & (at.z >= dome) & ~at.lungs
    center, radius_mm = _largest_ball(mediastinum & (np.minimum(*at.from_ends_mm) >= 0), at)

    outwards = np.stack(np.broadcast_arrays(at.x, at.y, at.z), axis=-1) - center
    from_center_mm = np.linalg.norm(outwards, axis=-1)
    heart = mediastinum & (from_center_mm <= _REACH * radius_mm)
    strength = ramp(smoothed(distance_mm(heart), 4), _FADE_MM, 0) / np.maximum(from_center_mm, radius_mm)
    for free_mm in (at.inside_ribs_mm, at.from_spine_mm, at.from_couch_mm - STEP_MM, *at.from_ends_mm):
        strength *= ramp(free_mm, 0, 36)
    strength /= (strength * from_center_mm).max()
    # Each point shows tissue from further out, so the heart looks smaller.
    return resampled(at.placed(strength[..., None] * outwards), grid)


def _largest_ball(mediastinum: Mask, at: Landmarks) -> tuple[Floats, float]:
    radii_mm = distance_mm(~mediastinum)
    if not mediastinum.any():
        raise InputError("a heartbeat needs a CT that shows the heart between the lungs")
    index = np.unravel_index(smoothed(radii_mm, 9).argmax(), radii_mm.shape)
    return at.grid.to_lps(index[::-1]), max(float(radii_mm[index]), STEP_MM)
