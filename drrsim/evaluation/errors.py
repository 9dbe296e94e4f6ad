"""The errors of estimated positions. A frame with no position is a row of NaN."""

from typing import Any

import numpy as np

from drrsim.arguments import Floats
from drrsim.geometry import Imager, Setup

Figures = dict[str, Any]

AXES = ("left", "posterior", "superior")
SUCCESS_MM, GROSS_MM = 2.0, 3.0
# Yan et al.'s grades end at these errors, in pixels of their 256 px SyncTraX frames.
GRADES = {"excellent": 3, "high": 8, "moderate": 13, "low": np.inf}
# A grade ignores lost frames, so a sequence that has lost more than this share gets the lowest.
_MOST_LOST_SHARE = 0.1
_PHASE_BINS = 5


def position_figures(errors_mm: Floats) -> Figures:
    """`errors_mm` is `[N, 3]`. Found and success are shares of all frames, and the rest of found ones."""
    found_mm = _found(errors_mm)
    lengths_mm, count = np.linalg.norm(found_mm, axis=1), len(errors_mm)
    shares = {
        "frames": count,
        "found_share": len(found_mm) / count,
        "success_share": float((lengths_mm <= SUCCESS_MM).sum() / count),
    }
    if not len(found_mm):
        return shares
    rms_mm, bias_mm = np.sqrt((found_mm**2).mean(axis=0)), found_mm.mean(axis=0)
    return {
        **shares,
        "beyond_3_mm_share": float((lengths_mm > GROSS_MM).mean()),
        **_sizes(found_mm),
        "rms_by_axis_mm": dict(zip(AXES, rms_mm.tolist(), strict=True)),
        "bias_by_axis_mm": dict(zip(AXES, bias_mm.tolist(), strict=True)),
        "mean_aligned": _sizes(found_mm - bias_mm),
    }


def by_phase(errors_mm: Floats, inhale: Floats) -> list[Figures]:
    """In even bins from exhale, 0, to inhale, 1. Empty bins are left out."""
    bins = np.minimum(inhale * _PHASE_BINS, _PHASE_BINS - 1).astype(int)
    return [
        {"inhale": [one / _PHASE_BINS, (one + 1) / _PHASE_BINS], **position_figures(errors_mm[bins == one])}
        for one in np.unique(bins).tolist()
    ]


def graded(errors_mm: Floats) -> Figures:
    """Of one sequence: the largest mean-aligned RMS error along a row or column of SyncTraX's two images."""
    found_mm = _found(errors_mm)
    if not len(found_mm):
        return {"grade": "low"}
    views = Imager.preset("synctrax").views()
    error_px = float(views.project(found_mm - found_mm.mean(axis=0), Setup(np.zeros(3))).std(axis=1).max())
    is_patchy = len(found_mm) < (1 - _MOST_LOST_SHARE) * len(errors_mm)
    grade = next(name for name, limit_px in GRADES.items() if error_px < limit_px)
    return {"grade": "low" if is_patchy else grade, "grade_error_px": error_px}


def _found(errors_mm: Floats) -> Floats:
    return errors_mm[np.isfinite(errors_mm).all(axis=1)]


def _sizes(errors_mm: Floats) -> Figures:
    lengths_mm = np.linalg.norm(errors_mm, axis=1)
    return {
        "rms_mm": float(np.sqrt((errors_mm**2).mean())),
        "euclidean_mean_mm": float(lengths_mm.mean()),
        "euclidean_median_mm": float(np.median(lengths_mm)),
        "euclidean_p95_mm": float(np.percentile(lengths_mm, 95)),
        "euclidean_max_mm": float(lengths_mm.max()),
    }
