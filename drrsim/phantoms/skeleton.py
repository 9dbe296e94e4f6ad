"""The spine, ribs, sternum and shoulder girdle."""

import numpy as np

from drrsim.arguments import Floats
from drrsim.phantoms.canvas import Canvas
from drrsim.phantoms.habitus import SIDES, Habitus
from drrsim.phantoms.shapes import Field, Loft, Piece, Shape, plate, tube

_CORTEX_HU, _MARROW_HU, _CARTILAGE_HU, _DISC_HU, _CORD_HU = 1050, 260, 110, 80, 20

# From the fourth cervical vertebra to the third lumbar.
_VERTEBRA_Z_MM = np.array(
    [69, 52, 35, 18, 0, -20, -41, -63, -85, -108, -132, -156, -181, -207, -234, -263, -294, -327, -361.0]
)
_THORACIC = slice(4, 16)

# For each rib: how far its front end lies below its head, the angle round the cage at which it ends, and
# the z at which its cartilage ends. The last two float.
_RIBS = (
    (44, 178, -52),
    (62, 176, -84),
    (72, 174, -110),
    (79, 171, -135),
    (85, 167, -158),
    (90, 161, -178),
    (94, 153, -194),
    (96, 143, -222),
    (94, 131, -254),
    (88, 117, -286),
    (70, 88, None),
    (44, 48, None),
)
# z, right x, left x, front y, back y.
_STERNUM_MM = (
    (-38, -13, 13, -45, -36),
    (-50, -26, 26, -57, -43),
    (-82, -14, 14, -74, -63),
    (-120, -15, 15, -87, -76),
    (-170, -17, 17, -96, -85),
    (-192, -8, 8, -97, -89),
    (-218, -3, 3, -96, -92),
)


def paint_skeleton(canvas: Canvas, habitus: Habitus) -> None:
    def paint_bone(shape: Shape, cortex_mm: float) -> None:
        density = habitus.bone_density
        canvas.paint(shape, _MARROW_HU * density, rind=(cortex_mm, _CORTEX_HU * density))

    centers = habitus.spine_mm(_VERTEBRA_Z_MM)
    radii = np.interp(_VERTEBRA_Z_MM, (-330, -130, 0, 40), (20, 15, 11.5, 9))
    canvas.paint(tube(np.column_stack([centers, radii])), _DISC_HU)
    canal = centers + np.outer(radii + 8, (0, 1, 0))
    canvas.paint(tube(np.column_stack([canal, np.full_like(radii, 7)])), _CORD_HU)
    steps = np.asarray(np.gradient(centers, axis=0))
    for center, radius, step in zip(centers, radii.tolist(), steps, strict=True):
        paint_bone(_vertebral_body(center, radius, step), cortex_mm=0.8)
        paint_bone(_vertebral_arch(center, radius, step), cortex_mm=1.0)

    for side in SIDES:
        for number, center in enumerate(centers[_THORACIC]):
            bone, cartilage = _rib(habitus, side, number, center)
            canvas.paint(cartilage, _CARTILAGE_HU)
            paint_bone(bone, cortex_mm=1.6)
        mirror = np.array([side, 1, 1, 1])
        clavicle = [(20, -40, -36, 9), (55, -39, -25, 6), (95, -18, -10, 5.5), (136, 8, 4, 6)]
        paint_bone(tube(clavicle * mirror, pieces_per_span=3), cortex_mm=2.0)
        paint_bone(_scapula(mirror), cortex_mm=1.2)
        humerus = [(161, 17, -22, 22), (168, 9, 14, 13), (174, 2, 45, 10.5), (186, -14, 100, 10)]
        paint_bone(tube(humerus * mirror), cortex_mm=1.6)
    paint_bone(Loft(_STERNUM_MM, squareness=3).shape, cortex_mm=0.8)


def _vertebral_body(center: Floats, radius_mm: float, step_mm: Floats) -> Shape:
    """A waisted drum, tipped to follow `step_mm`, the way to the next vertebra."""
    (x0, y0, z0), pitch_mm = center.tolist(), float(np.linalg.norm(step_mm))
    _, sine, cosine = (step_mm / pitch_mm).tolist()
    half_height_mm = 0.4 * pitch_mm

    def distance(x: Field, y: Field, z: Field) -> Field:
        along, back = (y - y0) * sine + (z - z0) * cosine, (y - y0) * cosine - (z - z0) * sine
        waist_mm = 2 * (1 - (along / half_height_mm) ** 2).clip(0)
        return np.maximum(np.hypot((x - x0) / 1.2, back) - radius_mm + waist_mm, abs(along) - half_height_mm)

    reach = np.array([1.2 * radius_mm, radius_mm + half_height_mm / 2, half_height_mm + radius_mm / 2])
    return [Piece(distance, center - reach, center + reach)]


def _vertebral_arch(center: Floats, radius_mm: float, step_mm: Floats) -> Shape:
    """Pedicles, laminae, and the transverse and spinous processes."""
    size = np.sqrt(radius_mm / 15)
    back_wall = np.array([*center, 0]) + np.array([0, radius_mm, step_mm[1] / -step_mm[2] * radius_mm, 0])
    junction = (0, 19, -5, 3.5)
    droop_mm = np.interp(center[2], (-280, -130, 20), (10, 26, 10))
    arch = tube(back_wall + size * np.array([junction, (0, 40, -droop_mm, 3)]), tallness=1.8)
    for side in SIDES:
        ring = np.array([(side * 11, -3, 3, 3.2), (side * 12, 11, 2, 3.4), junction])
        wing = np.array([(side * 12, 11, 2, 3), (side * 28, 21, 4, 3.2)])
        arch += tube(back_wall + size * ring, tallness=1.9) + tube(back_wall + size * wing, tallness=1.4)
    return arch


def _rib(habitus: Habitus, side: int, number: int, vertebra_mm: Floats) -> tuple[Shape, Shape]:
    """The bone and its cartilage; `number` counts from 0."""
    drop_mm, end_deg, cartilage_z_mm = _RIBS[number]
    along = np.linspace(0, 1, 15)
    z = vertebra_mm[2] + 4 - drop_mm * habitus.rib_slope * (0.25 * along + 0.75 * along**1.6)
    radius_mm = np.interp(number, (0, 2, 7, 11), (4.2, 4.0, 4.5, 3.2)) * np.interp(
        along, (0, 0.3, 1), (0.9, 1, 0.95)
    )
    shaft = habitus.cage[side].outline_mm(z, end_deg * along, side, radius_mm + 1.5)
    head = vertebra_mm + np.array([side * 17, 10, 5])
    bone = tube(np.vstack([(*head, 3.0), np.column_stack([shaft, radius_mm])]), tallness=1.45)
    if cartilage_z_mm is None:
        return bone, []
    # True ribs reach the sternum; the false ones end on the cartilage above.
    joint = habitus.cage[side].outline_mm(
        np.array([(z[-1] + cartilage_z_mm) / 2 - 4, cartilage_z_mm]),
        end_deg + np.array([0.5, 1]) * min(208 - end_deg, 48 if number < 7 else 34),
        side,
        6.0,
    )
    return bone, tube(np.column_stack([[shaft[-1], *joint], (4, 4, 3.5)]), tallness=1.4)


def _scapula(mirror: Floats) -> Shape:
    """Swung outwards, as it is with the arms raised."""
    top, tip, neck = (72, 81, -20), (112, 93, -152), (132, 38, -34)
    lateral_border = [(*tip, 3), (126, 66, -88, 4), (*neck, 7), (138, 28, -27, 11)]
    spine_and_acromion = [(79, 85, -42, 2.5), (115, 62, -16, 4), (143, 38, 5, 5), (146, 16, 8, 4.5)]
    return (
        plate(np.array([top, tip, neck]) * mirror[:3], thickness_mm=2)
        + tube(lateral_border * mirror)
        + tube(spine_and_acromion * mirror, pieces_per_span=2)
    )
