"""Small scans for the tests of edits."""

import numpy as np
from scipy.spatial.transform import Rotation

from drrsim import Patient, Volume

DIRECTIONS = {
    "upright": np.eye(3),
    "flipped": np.diag([-1.0, 1, -1]),
    "permuted": np.eye(3)[:, [2, 0, 1]],
    "rotated": Rotation.from_euler("zx", (30, 20), degrees=True).as_matrix(),
    "tilted": np.array([[1, 0, 0], [0, np.cos(0.4), 0], [0, np.sin(0.4), 1]]),
}


def uniform(hu=0, direction=None, spacing=(1, 1.2, 3), dtype=np.int16):
    """A read-only block about 72 mm wide, centred on the origin."""
    array = np.full(np.rint(72 / np.array(spacing[::-1])).astype(int), hu, dtype)
    array.flags.writeable = False
    return Patient(Volume(array, spacing, -Volume(array, spacing, direction=direction).center_mm, direction))


def like(volume, array):
    return Volume(array, volume.spacing, volume.origin, volume.direction)


def voxels_mm(volume):
    return volume.to_lps(np.moveaxis(np.indices(volume.shape)[::-1], 0, -1))


def total(volume):
    return volume.array.sum(dtype=float) * volume.voxel_mm3


def added(after, before):
    return like(after.ct, after.ct.array.astype(float) - before.ct.array)


def ball_mm3(diameter_mm):
    return np.pi / 6 * diameter_mm**3
