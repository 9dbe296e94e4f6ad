"""The lungs, the vessels that branch through them, and a tumour."""

import numpy as np

from drrsim.arguments import Floats
from drrsim.errors import InputError
from drrsim.phantoms.habitus import Habitus
from drrsim.phantoms.shapes import Field, Piece, Shape, bounds_mm, distance_mm, intersection

_HILUM_RADIUS_MM = 7.0
# A vessel's radius is this power of the share of the lung that it feeds (Murray's law).
_TAPER = 1 / 3
_PLEURA_GAP_MM = 3.0
_LOBES = 8
# Directions over which the tumour's volume is averaged.
_RAYS = 3500


class Lung:
    """`shape` is half the chest above the diaphragm. The `neighbours` take their own room out of it."""

    def __init__(self, habitus: Habitus, side: int, neighbours: Shape, rng: np.random.Generator) -> None:
        dome_z_mm = habitus.dome_z_mm[side]

        def diaphragm_and_midline(x: Field, y: Field, z: Field) -> Field:
            spread = ((side * x - 58) / 82) ** 2 + ((y + 18) / 104) ** 2
            slope = np.sqrt(spread) * (44 + 204 * spread**2) / 90
            below = (dome_z_mm - 22 * spread - 34 * spread**3 - z) / np.hypot(1, slope)
            return np.maximum(below, 1.5 - side * x)

        self.shape = intersection(habitus.cage[side].shape, diaphragm_and_midline)
        self._side, self._neighbours = side, neighbours
        scattered = rng.uniform(*bounds_mm(self.shape), (12000, 3))
        scattered = scattered[distance_mm(self.shape, scattered) < 0]
        self.points_mm = scattered[self.depth_mm(scattered) > _PLEURA_GAP_MM]

    def depth_mm(self, points_mm: Floats) -> Floats:
        """How far points `[..., 3]` lie inside the lung."""
        return np.minimum(-distance_mm(self.shape, points_mm), distance_mm(self._neighbours, points_mm))

    def vessels_mm(self, rng: np.random.Generator) -> Floats:
        """The arteries and the veins, as segments `[n, 2 ends, (x, y, z, radius)]`."""
        artery_mm, vein_mm = (self._side * 42, 4, -108 + 8 * self._side), (self._side * 30, 6, -146)
        return np.vstack(
            [_tree(artery_mm, self.points_mm[::2], rng), _tree(vein_mm, self.points_mm[1::2], rng)]
        )


def _tree(root_mm: tuple[float, float, float], tips_mm: Floats, rng: np.random.Generator) -> Floats:
    """Fill a volume: split each branch's tips in two, and grow part of the way to the middle of each half."""
    nodes, owner = np.array([[*root_mm, _HILUM_RADIUS_MM]]), np.zeros(len(tips_mm), int)
    segments = []

    def branch_means(values: Floats) -> Floats:
        sums = np.zeros((owner.max() + 1, *values.shape[1:]))
        np.add.at(sums, owner, values)
        return (sums.T / np.bincount(owner)).T

    for _ in range(int(np.log2(len(tips_mm)))):
        middles = branch_means(tips_mm)
        heading = middles - nodes[:, :3]
        heading /= np.linalg.norm(heading, axis=1, keepdims=True) + 1e-9
        offsets = tips_mm - middles[owner]
        sideways = offsets - 0.7 * heading[owner] * (offsets * heading[owner]).sum(1, keepdims=True)
        widest = np.linalg.eigh(branch_means(sideways[:, :, None] * sideways[:, None]))[1][..., -1]
        # An eigenvector's sign differs between LAPACK builds, and would reorder the random draws.
        widest *= np.sign(widest.sum(1, keepdims=True))
        halves, owner = np.unique(2 * owner + ((offsets * widest[owner]).sum(1) > 0), return_inverse=True)
        starts = nodes[halves // 2]
        growth = (branch_means(tips_mm) - starts[:, :3]) * rng.uniform(0.3, 0.55, (len(halves), 1))
        radii = _HILUM_RADIUS_MM * (np.bincount(owner) / len(tips_mm)) ** _TAPER
        nodes = np.column_stack([starts[:, :3] + growth, radii])
        starts[:, 3] = (starts[:, 3] + radii) / 2
        segments.append(np.stack([starts, nodes], axis=1))
    return np.vstack(segments)


def tumor(lungs: list[Lung], diameter_mm: float, scale: Floats, rng: np.random.Generator) -> Shape:
    """A lobulated mass clear of the pleura, with the volume of a sphere of `diameter_mm` once scaled."""
    lobes, heights = _directions(rng, _LOBES).tolist(), rng.uniform(0.15, 0.4, _LOBES).tolist()

    def relative_radius(x: Field, y: Field, z: Field) -> Field:
        nearness = (np.exp(7 * (a * x + b * y + c * z - 1)) for a, b, c in lobes)
        return 1 + np.max([height * near for height, near in zip(heights, nearness, strict=True)], axis=0)

    directions = _directions(rng, _RAYS)
    radii = relative_radius(*directions.T)
    unit_mm = diameter_mm / 2 / float(np.cbrt(np.mean(radii**3)))
    envelope_mm = (directions * (unit_mm * radii[:, None] + _PLEURA_GAP_MM) / scale)[:500]
    center = _roomy_place_mm(lungs, envelope_mm, rng)

    def distance(x: Field, y: Field, z: Field) -> Field:
        x, y, z = (
            (axis - middle) * stretch for axis, middle, stretch in zip((x, y, z), center, scale, strict=True)
        )
        length = np.sqrt(x * x + y * y + z * z) + 1e-9
        return length - unit_mm * relative_radius(x / length, y / length, z / length)

    reach = unit_mm * radii.max() / scale
    return [Piece(distance, center - reach, center + reach)]


def _directions(rng: np.random.Generator, count: int) -> Floats:
    vectors = rng.normal(size=(count, 3))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _roomy_place_mm(lungs: list[Lung], envelope_mm: Floats, rng: np.random.Generator) -> Floats:
    """A random point about which all of `envelope_mm` lies in one lung."""
    least_depth_mm = 0.8 * np.linalg.norm(envelope_mm, axis=1).min()
    for index in rng.permutation(len(lungs)):
        lung = lungs[index]
        for point in rng.permutation(lung.points_mm[lung.depth_mm(lung.points_mm) > least_depth_mm]):
            if (lung.depth_mm(point + envelope_mm) > 0).all():
                return point
    raise InputError("the tumour does not fit in this patient's lungs; lower tumor_diameter_mm")
