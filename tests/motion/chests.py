"""What the tests of anatomy-derived motion share."""

import numpy as np
import SimpleITK as sitk
from scipy.ndimage import map_coordinates

from drrsim import Volume


def places(volume):
    """The x, y and z of every voxel."""
    return np.moveaxis(volume.to_lps(np.moveaxis(np.indices(volume.shape)[::-1], 0, -1)), -1, 0)


def like(volume, array):
    return Volume(array, volume.spacing, volume.origin, volume.direction)


def read(volume, points_mm):
    indices = volume.to_index(points_mm).T[::-1]
    parts = volume.array.astype(np.float32).reshape(*volume.shape, -1).T
    return np.squeeze([map_coordinates(part.T, indices, order=1, mode="nearest") for part in parts]).T


def ball(center_mm, radius_mm):
    inside = np.linalg.norm(np.indices((17, 17, 17)) - 8, axis=0) <= 8
    return Volume(inside, [radius_mm / 8] * 3, np.subtract(center_mm, radius_mm))


def points_of(mask):
    return mask.to_lps(np.argwhere(mask.array > 0.5)[:, ::-1])


def warped(ct, field):
    """`ct` deformed by SimpleITK. Both must lie along the LPS axes."""
    images = []
    for volume in (ct, field):
        images.append(sitk.GetImageFromArray(volume.array.astype(float), isVector=volume is field))
        images[-1].SetSpacing(volume.spacing)
        images[-1].SetOrigin(volume.origin)
    moved = sitk.Resample(images[0], sitk.DisplacementFieldTransform(images[1]), sitk.sitkLinear, -1000)
    return like(ct, sitk.GetArrayFromImage(moved))


class Chest:
    """A CT of simple solids, whose parts are known exactly. It lies on a board that touches its back."""

    HEART_MM, HEART_RADIUS_MM = np.array([12, -25, -150]), 46
    DOME_MM = -190

    def __init__(self, board_mm=12):
        grid = Volume(np.zeros((84, 66, 104)), (4, 4, 4), (-206, -130, -310))
        x, y, z = self.x, self.y, self.z = places(grid)
        self.body = (np.hypot(x / 160, y / 110) <= 1) & (y <= 100)
        self.board = (y > 100) & (y <= 100 + board_mm) & (abs(x) < 200)
        taper = np.sqrt(np.clip(1 - (np.maximum(z + 120, 0) / 115) ** 2, 1e-6, 1))
        cage = np.hypot(x / 130, y / 80) / taper
        self.ribs = (cage > 1.04) & (cage < 1.12) & (z % 28 < 12) & (z < -40) & (abs(x) > 30)
        self.spine = (np.hypot(x, y - 50) < 19) | ((abs(x) < 8) & (y > 50) & (y < 92))
        self.heart = np.linalg.norm(np.stack([x, y, z], -1) - self.HEART_MM, axis=-1) < self.HEART_RADIUS_MM
        self.lungs = (cage < 1) & (z > self.DOME_MM) & (abs(x) > 24) & ~self.heart
        self.trachea = (np.hypot(x, y) < 9) & (z > -80) | (np.hypot(y, z + 80) < 7) & (abs(x) < 30)
        # One thin wall parts this gas from the lung.
        self.gas = np.sqrt((x - 70) ** 2 + y**2 + (z + 232) ** 2) < 38
        parts = [self.trachea | self.gas, self.lungs, self.spine | self.ribs, self.body, self.board]
        self.ct = like(grid, np.select(parts, [-1000, -830, 400, 30, 100], -1000).astype(np.int16))

    def points(self, part):
        return points_of(like(self.ct, part))
