"""The lungs, the vessels that branch through them, and a tumour."""

import numpy as np

from drrsim.arguments import Floats
from drrsim.phantoms.habitus import Habitus
from drrsim.phantoms.mass import PLEURA_GAP_MM, Mass, roomy_place_mm
from drrsim.phantoms.shapes import Field, Shape, bounds_mm, distance_mm, intersection

_HILUM_RADIUS_MM = 7.0
# A vessel's radius is this power of the share of the lung that it feeds (Murray's law).
_TAPER = 1 / 3


class Lung:
    """`shape` is half the chest above the diaphragm. The `neighbours` take their own room out of it."""

    def __init__(self, habitus: Habitus, side: int, neighbours: Shape, rng: np.random.Generator) -> None:
        dome_z_mm, fall_mm = habitus.dome_z_mm[side], habitus.dome_fall_mm[side]

        def diaphragm_and_midline(x: Field, y: Field, z: Field) -> Field:
            spread = ((side * x - 58) / 82) ** 2 + ((y + 18) / 104) ** 2
            slope = np.sqrt(spread) * (2 * fall_mm + 204 * spread**2) / 90
            below = (dome_z_mm - fall_mm * spread - 34 * spread**3 - z) / np.hypot(1, slope)
            return np.maximum(below, 1.5 - side * x)

        self.shape = intersection(habitus.cage[side].shape, diaphragm_and_midline)
        self._side, self._neighbours = side, neighbours
        scattered = rng.uniform(*bounds_mm(self.shape), (12000, 3))
        scattered = scattered[distance_mm(self.shape, scattered) < 0]
        self.points_mm = scattered[self.depth_mm(scattered) > PLEURA_GAP_MM]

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
    """A mass with the volume of a sphere of `diameter_mm` once scaled, clear of the pleura if it fits."""
    mass = Mass(diameter_mm, rng)
    return mass.shape(_place_mm(lungs, mass.envelope_mm(PLEURA_GAP_MM) / scale, rng), scale)


def _place_mm(lungs: list[Lung], envelope_mm: Floats, rng: np.random.Generator) -> Floats:
    """A random point about which all of `envelope_mm` lies in one lung, or else the deepest in the lungs."""
    for lung in (lungs[index] for index in rng.permutation(len(lungs))):
        if (place_mm := roomy_place_mm(lung.points_mm, lung.depth_mm, envelope_mm, rng)) is not None:
            return place_mm
    depths_mm = np.concatenate([lung.depth_mm(lung.points_mm) for lung in lungs])
    return np.vstack([lung.points_mm for lung in lungs])[depths_mm.argmax()]
