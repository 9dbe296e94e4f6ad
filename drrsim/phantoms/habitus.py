"""One patient's build: the few measures on which the bones and organs all hang.

Anatomy is laid out for an average adult, in mm LPS, with x = 0 on the midline, y = 0 in the middle of the
chest and z = 0 at the first thoracic vertebra. `Habitus.scale` then stretches it to the patient's size.
"""

import numpy as np

from drrsim.arguments import Floats
from drrsim.phantoms.shapes import Loft, spline

RIGHT, LEFT = SIDES = (-1, 1)

# The inside of the left half of the rib cage: z, medial x, lateral x, front y, back y.
_CAGE_MM = (
    (1, 35, 43, 17, 27),
    (-4, 21, 60, 0, 40),
    (-15, 10, 79, -15, 53),
    (-35, -6, 100, -34, 67),
    (-60, -20, 115, -53, 78),
    (-100, -32, 127, -72, 88),
    (-150, -36, 134, -86, 93),
    (-200, -38, 138, -92, 92),
    (-260, -38, 141, -92, 85),
    (-380, -38, 132, -86, 64),
)
# The line through the vertebral bodies: z, y.
_SPINE_MM = np.array([(-380, 16), (-263, 41), (-200, 51), (-132, 53), (-63, 42), (0, 19), (40, 8), (90, 6)])


class Habitus:
    def __init__(self, rng: np.random.Generator) -> None:
        self.scale: Floats = rng.uniform(0.9, 1.05) * rng.uniform((0.93, 0.88, 0.95), (1.08, 1.14, 1.04))
        self.fat_mm = rng.triangular(3, 10, 32)
        self.lung_hu = rng.uniform(-890, -790)
        self.bone_density = rng.uniform(0.84, 1.14)
        self.rib_slope = rng.uniform(0.72, 1.1)
        self.heart_size = rng.uniform(0.85, 1.18)
        right_dome_z_mm = rng.uniform(-222, -170)
        self.dome_z_mm = {RIGHT: right_dome_z_mm, LEFT: right_dome_z_mm - rng.uniform(8, 24)}
        self._scoliosis_mm, self._kyphosis_mm = rng.uniform(-8, 8), rng.uniform(-5, 5)

        cage = np.array(_CAGE_MM, float)
        cage[:, 2] *= 1 + rng.uniform(-0.07, 0.07) * np.interp(cage[:, 0], (-250, -30), (1, -1))
        self.dome_fall_mm = {side: rng.uniform(12, 36) for side in SIDES}
        # A high diaphragm lays the heart on its side.
        self.heart_droop = np.interp(right_dome_z_mm, (-222, -170), (0.8, 0.3)) * rng.uniform(0.8, 1.2)
        self.mediastinum_width = rng.uniform(0.9, 1.3)
        self.breast_mm = rng.choice([rng.uniform(12, 36), 0])
        self.cage = {side: Loft(cage * (1, side, side, 1, 1), squareness=2.3) for side in SIDES}

    def spine_mm(self, z: Floats) -> Floats:
        """Points `[n, 3]` on the line through the vertebral bodies."""
        (y,) = spline(_SPINE_MM[:, 0], _SPINE_MM[:, 1:], z)
        return np.column_stack(
            [self._scoliosis_mm * np.sin(z / 55), y - self._kyphosis_mm * np.sin(z / 90), z]
        )
