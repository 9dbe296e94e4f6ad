"""Deformable registration of two CTs of one patient, by SimpleITK's demons."""

from typing import Any

import numpy as np

from drrsim.anatomy import Volume
from drrsim.anatomy.patient import AIR_HU, Patient
from drrsim.anatomy.resampling import reduced, resampled
from drrsim.errors import InputError
from drrsim.motion.regions import model_grid
from drrsim.motion.warping import empty_grid, on_grid, unfolded, zero_field

# Metal and dense bone would otherwise outweigh the lungs' vessels.
_BRIGHTEST_HU = 1000
# Coarse to fine: the voxel in steps of the model's grid, the iterations, and the field's smoothing in voxels.
_LEVELS = ((4, 40, 1.5), (2, 40, 1.25), (1, 20, 1.25), (0.5, 10, 1.5))
_BLUR_VOXELS = 0.4
_FEWEST_VOXELS = 4


def register(fixed: Volume, moving: Volume) -> Volume:
    """The field u with `fixed` at p close to `moving` at p + u(p), on a 6 mm grid round `fixed`'s body.

    It never folds. The two CTs may be on different grids, but must lie within a few centimetres already.
    """
    # A patient checks its CT.
    fixed, moving = Patient(fixed).ct, Patient(moving).ct
    grid = model_grid(fixed)
    if np.any(np.abs(moving.to_index(grid.center_mm) / moving.shape[::-1] - 0.5) > 0.5):
        raise InputError("the moving CT does not reach the middle of the fixed one; align them rigidly first")
    return Registration(moving, grid).field_of(fixed)


class Registration:
    """Registers any number of CTs with one `moving` CT, which it prepares once."""

    def __init__(self, moving: Volume, grid: Volume) -> None:
        self._grid = grid
        self._moving = self._pyramid(moving)

    def field_of(self, fixed: Volume) -> Volume:
        import SimpleITK as sitk

        field = zero_field(self._grid)
        for goal, moving, level in zip(self._pyramid(fixed), self._moving, _LEVELS, strict=True):
            demons = sitk.FastSymmetricForcesDemonsRegistrationFilter()
            demons.SetNumberOfIterations(level[1])
            demons.SetStandardDeviations(level[2])
            # The default stops once the mean step is small, while the diaphragm still has far to go.
            demons.SetMaximumRMSError(0)
            start = on_grid(resampled(field, goal).array.astype(np.float64), goal)
            found = demons.Execute(to_image(goal), to_image(moving), to_image(start))
            field = on_grid(sitk.GetArrayFromImage(found).astype(np.float32), goal)
        return unfolded(resampled(field, self._grid))

    def _pyramid(self, ct: Volume) -> list[Volume]:
        """Every level spans the model's grid exactly, so the finest has a voxel on each of its nodes."""
        grid = self._grid
        cells = np.subtract(grid.shape[::-1], 1)
        levels = [reduced(clamped(ct), grid.spacing.min() * _LEVELS[-1][0] / 1.5)]
        for steps, *_ in reversed(_LEVELS):
            size = np.maximum(np.rint(cells / steps).astype(int) + 1, _FEWEST_VOXELS)
            spacing = cells * grid.spacing / (size - 1)
            level = empty_grid(size, spacing, grid.origin, grid.direction)
            levels.append(resampled(blurred_for(levels[-1], grid.spacing.min() * steps), level))
        return levels[:0:-1]


def clamped(ct: Volume) -> Volume:
    """Without the padding outside the scanner's circle, and without metal."""
    return on_grid(ct.array.clip(np.int16(AIR_HU), np.int16(_BRIGHTEST_HU)), ct)


def blurred_for(volume: Volume, spacing_mm: float) -> Volume:
    """Smooth enough to be read every `spacing_mm`."""
    from scipy.ndimage import gaussian_filter

    sigmas = _BLUR_VOXELS * np.sqrt(np.maximum((spacing_mm / volume.spacing) ** 2 - 1, 0))
    return on_grid(gaussian_filter(volume.array, sigmas[::-1], output=np.float32, mode="nearest"), volume)


def to_image(volume: Volume) -> Any:
    import SimpleITK as sitk

    image = sitk.GetImageFromArray(volume.array, isVector=volume.array.ndim == 4)
    image.SetSpacing(volume.spacing.tolist())
    image.SetOrigin(volume.origin.tolist())
    image.SetDirection(volume.direction.ravel().tolist())
    return image
