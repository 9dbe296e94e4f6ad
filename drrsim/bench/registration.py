"""Test cases for 2D/3D registration, and their errors."""

from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from drrsim.anatomy import Patient, Volume
from drrsim.arguments import Floats
from drrsim.geometry import Imager, Views, rigid_pose

_CUBE_MM = np.array([*product((-50, 0, 50), repeat=3)], float)


def random_pose(rng: np.random.Generator, reach_mm: float, reach_deg: float, center_mm: Floats) -> Floats:
    shift_mm, angles_deg = rng.uniform(-1, 1, (2, 3)) * [[reach_mm], [reach_deg]]
    return rigid_pose(shift_mm, angles_deg, center_mm, form="euler")


def exposed(integrals: NDArray[np.float32], seed: int, photons: float = 20_000) -> NDArray[np.float32]:
    """With the noise of this many photons in a pixel of the open beam."""
    counts = np.random.default_rng(seed).poisson(photons * np.exp(-integrals))
    return -np.log(counts.clip(0.5) / photons).astype(np.float32)


def error_mm(found: Floats, true: Floats, center_mm: Floats) -> float:
    """The mean target error, at 27 points that fill a 100 mm cube."""
    gap = found - true
    return float(np.linalg.norm((center_mm + _CUBE_MM) @ gap[:3, :3].T + gap[:3, 3], axis=1).mean())


def wrist(folder: Path) -> tuple[Patient, Views, NDArray[np.uint8]]:
    """Autoscoper's sample data: the radius, its two cameras, and `[3, 2, H, W]` radiographs."""
    import tifffile
    from PIL import Image

    hu = tifffile.imread(folder / "rad_dcm_cropped.tif").astype(np.int16) - 1000
    patient, matrices = Patient(Volume(hu, (0.39625, 0.39625, 0.625)), isocenter=(0, 0, 0)), []
    for camera in (1, 2):
        lines = (folder / f"xr_calib_wrist_cam0{camera}.txt").read_text().split()
        numbers = np.array(",".join(line for line in lines if not line.isalpha()).split(","), float)
        matrices.append(
            numbers[2:11].reshape(3, 3) @ np.column_stack([numbers[11:20].reshape(3, 3), numbers[20:]])
        )
    frames = np.array(
        [[Image.open(path) for path in sorted(folder.glob(f"xr_*_cam0{camera}_*.tif"))] for camera in (1, 2)]
    )
    return (
        patient,
        Imager.from_matrices(matrices, frames.shape[2:], patient=patient).views(),
        frames.swapaxes(0, 1),
    )
