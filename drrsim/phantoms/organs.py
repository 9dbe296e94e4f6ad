"""The body's outline, the upper abdomen, the mediastinum and the airways."""

import numpy as np

from drrsim.anatomy.patient import AIR_HU
from drrsim.arguments import Floats
from drrsim.phantoms.canvas import Canvas
from drrsim.phantoms.habitus import LEFT, SIDES, Habitus
from drrsim.phantoms.shapes import Loft, Shape, ellipsoid, intersection, tube

BLOOD_HU = 45
_FAT_HU, _MUSCLE_HU, _LIVER_HU, _BOWEL_HU, _MEDIASTINUM_HU = -100, 50, 60, -20, -30
_BREAST_HU = -60

# The trunk and neck beneath the fat: z, half width, front y, back y.
_TRUNK_MM = (
    (110, 48, -54, 54),
    (55, 50, -48, 56),
    (32, 64, -44, 64),
    (14, 112, -42, 74),
    (-8, 158, -44, 86),
    (-40, 170, -60, 100),
    (-85, 162, -86, 113),
    (-140, 157, -104, 118),
    (-200, 157, -107, 116),
    (-260, 157, -106, 108),
    (-330, 151, -102, 97),
    (-420, 148, -100, 86),
)
# z, right x, left x, front y, back y.
_MEDIASTINUM_MM = (
    (10, -22, 22, -35, 40),
    (-35, -25, 27, -46, 48),
    (-75, -29, 27, -58, 58),
    (-120, -27, 30, -66, 62),
    (-185, -22, 28, -90, 64),
    (-215, -20, 24, -84, 62),
    (-245, -18, 26, -4, 60),
    (-290, -16, 22, 10, 50),
)


def scan_bounds_mm(habitus: Habitus) -> tuple[Floats, Floats]:
    """The corners of a box that leaves a little air round the body."""
    half_width, front = 220 + 0.8 * habitus.fat_mm, -117 - 0.85 * habitus.breast_mm
    low, high = (-half_width, front - habitus.fat_mm, -350), (half_width, 128 + habitus.fat_mm, 55)
    return np.array(low), np.array(high)


def paint_body(canvas: Canvas, habitus: Habitus) -> None:
    fat_mm, breast_mm = habitus.fat_mm, habitus.breast_mm
    for side in SIDES if breast_mm else ():
        # On a supine patient they lie flat against the chest wall.
        center, radii = (
            (side * 84, -72 - fat_mm, -145),
            (62 + breast_mm / 3, 22 + breast_mm, 58 + breast_mm / 2),
        )
        canvas.paint(ellipsoid(center, radii, long_axis=(1, side * 0.45, 0)), _BREAST_HU)
    rows = [
        (z, -half - fat_mm, half + fat_mm, front - fat_mm, back + fat_mm)
        for z, half, front, back in _TRUNK_MM
    ]
    body = Loft(rows, squareness=2.7).shape
    for side in SIDES:
        # The arms are raised, as for a planning scan, which keeps them out of the lateral view.
        arm = [(side * 126, 22, -110, 32), (side * 155, 18, -16, 42), (side * 186, -14, 100, 33)]
        body = body + tube(np.add(arm, (0, 0, 0, 0.8 * fat_mm)))
    canvas.paint(body, _MUSCLE_HU, rind=(fat_mm, _FAT_HU))


def paint_abdomen(canvas: Canvas, habitus: Habitus, rng: np.random.Generator) -> None:
    """The organs reach up into the chest, and the lungs then cut the domes from them."""
    cavity = Loft([(-168, -124, 124, -80, 80), (-260, -133, 133, -86, 74), (-400, -126, 126, -82, 50)], 2.7)
    canvas.paint(cavity.shape, _BOWEL_HU)
    dome_z_mm = habitus.dome_z_mm[LEFT]
    liver = ellipsoid((-68, 0, dome_z_mm - 30), (85, 92, 90))
    liver += ellipsoid((-10, -42, dome_z_mm - 22), (80, 46, 44))
    spleen = ellipsoid((95, 42, dome_z_mm - 45), (54, 30, 56), long_axis=(1, -1, 0))
    canvas.paint(intersection(liver + spleen, cavity.distance_mm), _LIVER_HU)
    for side in SIDES:
        canvas.paint(ellipsoid((side * 62, 36, -325 + side * 8), (27, 22, 52)), 35, rind=(4, _FAT_HU))

    fundus = np.array([rng.uniform(54, 68), rng.uniform(-26, -12), dome_z_mm - 34])
    stomach = [(*fundus, 31), (fundus[0] - 6, -36, fundus[2] - 50, 28), (8, -50, fundus[2] - 78, 16)]
    canvas.paint(tube(stomach), 15, rind=(4, _MUSCLE_HU))
    canvas.paint(ellipsoid(np.add(fundus, (0, -2, 9)), np.array([24, 21, 15]) * rng.uniform(0.55, 1)), AIR_HU)
    # Pockets of gas along the transverse colon, which hangs between its two flexures.
    for x_mm in rng.uniform(-85, 95, rng.integers(2, 9)):
        center = (x_mm, -58 + (x_mm / 17) ** 2, -312 + (x_mm / 19) ** 2 + rng.uniform(-8, 8))
        canvas.paint(ellipsoid(center, rng.uniform(7, 15, 3)), AIR_HU)


def mediastinum(habitus: Habitus) -> list[tuple[Shape, float]]:
    """All that lies between the lungs and presses into them, with its HU, in the order to paint it."""
    spine = habitus.spine_mm(np.linspace(-300, 10, 7))
    radii = np.linspace(25, 18, len(spine))
    around_spine = tube(np.column_stack([spine, radii]))
    for side in SIDES:
        around_spine += tube(np.column_stack([np.add(spine, (side * 13, 32, 0)), radii]))

    size, floor_z_mm = habitus.heart_size, habitus.dome_z_mm[LEFT]
    heart_z_mm = floor_z_mm + 42
    # A large heart grows backwards and sideways, as the sternum is in its way.
    center = (26 * size, -81 + 45 * size, heart_z_mm - 4)
    heart = ellipsoid(center, np.array([72, 45, 48]) * size, long_axis=(1, -0.55, -habitus.heart_droop))
    heart += ellipsoid((-18, -24, heart_z_mm + 4), np.array([31, 36, 46]) * size)
    heart += ellipsoid((8, -4, heart_z_mm + 34), (38, 30, 36))
    fat_pad = ellipsoid((14, -44, floor_z_mm + 2), (52, 38, 36))
    aorta = [
        (2, -26, -160, 16),
        (-13, -34, -108, 16),
        (-4, -24, -72, 15),
        (19, 4, -59, 14),
        (30, 31, -74, 14),
        (26, 40, -125, 12.5),
        (21, 31, -200, 12),
        (10, 10, -280, 11),
        (5, -12, -380, 10),
    ]
    width = habitus.mediastinum_width
    widen = np.array([width, 1, 1, np.sqrt(width)])
    vessels = tube(aorta * widen, pieces_per_span=3)
    vessels += tube(
        [(-30, -18, -22, 7), (-24, -17, -60, 10), (-25, -16, -150, 11)] * widen
    )  # superior vena cava
    vessels += tube([(-22, -2, -180, 13), (-22, 0, -250, 13)])  # inferior vena cava
    # The pulmonary trunk and the left artery, then the right artery.
    vessels += tube(
        [(24, -46, -156, 19), (25, -22, -106, 14), (42, 4, -100, 9), (52, 20, -122, 5)], pieces_per_span=2
    )
    vessels += tube([(20, -14, -106, 11), (-12, -6, -112, 10), (-42, 1, -116, 9), (-52, 10, -145, 5)])
    return [
        (Loft(np.multiply(_MEDIASTINUM_MM, (1, width, width, 1, 1))).shape + fat_pad, _MEDIASTINUM_HU),
        (around_spine, _MUSCLE_HU),
        (heart, BLOOD_HU),
        (vessels, BLOOD_HU),
    ]


def airways() -> Shape:
    """The trachea and the main and lobar bronchi, with their walls."""
    carina = (-3, 12, -90, 9)
    right_fork, left_fork = (-26, 14, -111, 7.5), (36, 17, -122, 6.5)
    branches = (
        [(0, -22, 100, 10), (0, -20, 20, 10), (-1, -8, -30, 10.5), carina],
        [carina, right_fork, (-40, 18, -142, 5.5), (-54, 30, -172, 3)],
        [right_fork, (-46, 13, -102, 5), (-58, 14, -80, 3)],
        [carina, (16, 15, -110, 7), left_fork, (50, 28, -150, 4.5), (58, 38, -174, 3)],
        [left_fork, (54, 8, -115, 4.5), (64, 4, -94, 3)],
    )
    return [piece for branch in branches for piece in tube(branch)]
