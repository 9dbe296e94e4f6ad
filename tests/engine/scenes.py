"""Small patients with known answers."""

import numpy as np

from drrsim import Patient, Renderer, Volume
from drrsim.engine import reference
from drrsim.engine.attenuation import Attenuation

AIR = -1000
# NIST's value for water at the default 50 keV.
WATER_PER_MM = 0.02269


def centred(array, spacing=(1, 1, 1)):
    spacing = np.asarray(spacing, float)
    return Volume(array, spacing, -(np.array(array.shape[::-1]) - 1) / 2 * spacing)


def at_origin(hu, spacing=(1, 1, 1), target=None, position="HFS"):
    return Patient(centred(hu, spacing), target, (0, 0, 0), position)


def sphere(radius_mm, center_mm=(0, 0, 0), voxel_mm=1.0):
    """A partial-volume mask on a grid of its own."""
    side, fine = 2 * int(radius_mm / voxel_mm) + 5, 5
    line = (np.arange(side * fine) - (side * fine - 1) / 2) * voxel_mm / fine
    inside = line[:, None, None] ** 2 + line[:, None] ** 2 + line**2 <= radius_mm**2
    mask = centred(inside.reshape(side, fine, side, fine, side, fine).mean((1, 3, 5)), [voxel_mm] * 3)
    return Volume(mask.array, mask.spacing, mask.origin + center_mm)


def lumpy(shape=(26, 34, 30), seed=0):
    """White noise on a ramp, so that any wrong voxel shows."""
    noise = np.random.default_rng(seed).integers(-600, 600, shape)
    return (noise + 20 * np.indices(shape)[2]).astype(np.int16)


def project(patient, views, backend, method="trilinear"):
    return backend.to_numpy(Renderer(patient, method, backend).project(views))


def truth(patient, views, method="trilinear"):
    return reference.line_integrals(Attenuation().per_mm(patient.ct), views, patient, method)


def centroids_px(images):
    rows, columns = np.indices(images.shape[1:])
    return (
        np.stack([(images * index).sum((1, 2)) for index in (columns, rows)], -1)
        / images.sum((1, 2))[:, None]
    )
