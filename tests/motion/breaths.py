"""A small chest whose breathing is known exactly, because each phase is computed from formulas."""

import numpy as np

from drrsim import Patient, Volume
from tests.motion.chests import like, places

TUMOUR_MM, TUMOUR_RADIUS_MM = np.array([-38.0, 4.0, -8.0]), 11.0
GRID = Volume(np.zeros((38, 36, 48), np.int16), (4, 4, 4), (-94, -70, -74))
# The exhale is the third phase, so that it is neither the first nor the middle one.
DEPTHS = (1.0, 0.4, 0.0, 0.7)


def _inside(distance_mm):
    return 1 / (1 + np.exp(np.clip(distance_mm / 1.2, -40, 40)))


def tumour(points):
    return _inside(np.linalg.norm(points - TUMOUR_MM, axis=-1) - TUMOUR_RADIUS_MM)


def exhale_hu(points):
    x, y, z = np.moveaxis(points, -1, 0)
    body = _inside((np.cbrt(abs(x / 86) ** 3 + abs(y / 61) ** 3) - 1) * 60)
    lungs = _inside((np.hypot((abs(x) - 38) / 30, y / 42) - 1) * 35) * _inside(z - 60 + x / 6)
    lungs *= _inside(-38 - (abs(x) - 38) ** 2 / 90 - y**2 / 200 - z) * (1 - tumour(points))
    vessels = np.sin(x / 3.7 + z / 9) * np.sin(y / 4.1 + x / 11) * np.sin(z / 3.9 + y / 13)
    spine = _inside(np.hypot(x, y - 38) - 9) * (450 + 250 * np.sin(z / 5))
    return -1000 + 1030 * body + lungs * (150 * vessels - 800) + spine


def pull_mm(points, depth):
    """Tissue at p, `depth` of the way to inhale, lay at p + this at exhale."""
    x, y, z = np.moveaxis(points, -1, 0)
    share = np.exp(-((x / 75) ** 4) - (y / 50) ** 4 - ((z + 45) / 75) ** 2)
    return depth * share[..., None] * (0, 2.5, 14)


def points(grid):
    return np.moveaxis(places(grid), 0, -1)


def field(depth, grid=GRID):
    return like(grid, pull_mm(points(grid), depth).astype(np.float32))


def scan(depth, grid=GRID, to_chest=None):
    """The CT and the mask. `to_chest` is the 4×4 map from the scanner's coordinates to the chest's."""
    where = points(grid) if to_chest is None else points(grid) @ to_chest[:3, :3].T + to_chest[:3, 3]
    where = where + pull_mm(where, depth)
    mask = tumour(where)
    return like(grid, exhale_hu(where).round().astype(np.int16)), like(grid, np.where(mask > 1e-3, mask, 0))


def four_d(contoured=(0,), **where):
    cts, masks = zip(*(scan(depth, **where) for depth in DEPTHS), strict=True)
    masks = [mask if index in contoured else None for index, mask in enumerate(masks)]
    return Patient(cts[0], masks[0], (1, 2, 3), "FFS", phases=cts, phase_targets=masks)


def arrival_mm(at_exhale_mm, depth):
    where = at_exhale_mm
    for _ in range(30):
        where = at_exhale_mm - pull_mm(where, depth)
    return where
