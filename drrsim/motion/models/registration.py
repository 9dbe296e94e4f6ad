"""Deformable registration by SimpleITK's demons, and the two motion models that it gives a 4D-CT."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from drrsim.anatomy import Volume
from drrsim.anatomy.patient import AIR_HU, Patient
from drrsim.anatomy.volume import reduced, resampled, to_image
from drrsim.arguments import Floats
from drrsim.errors import InputError
from drrsim.motion import warping
from drrsim.motion.regions import Regions, lung_mask, model_grid
from drrsim.motion.warping import NO_MOTION, composed, inverted, unfolded, warped
from drrsim.progress import Progress

# A coarse CT has nothing more to show to finer passes.
_COARSE_FROM_MM = 3.5

# Metal and dense bone would otherwise outweigh the lungs' vessels.
_BRIGHTEST_HU = 1000
# Demons follows faint gradients as hard as steep ones, so noise would set the air adrift.
_FLAT_BELOW_HU = -960
_LUNG_MARGIN_MM = 18.0
_BLUR_VOXELS = 0.4
_FEWEST_VOXELS = 4

_COARSE_SPACING_MM = 4.0
# As a share of the air in the lungs. Quiet breathing moves about a tenth of it.
_SAME_AIR = 0.01
_DARKEST_HU = -1024
_UNSEEN = np.iinfo(np.int16).max


class _Pass(NamedTuple):
    voxel_mm: float
    iterations: int
    smoothing_voxels: float
    step_voxels: float
    lungs_only: bool = False


# Demons smooths its whole field at every step, which flattens the shear along the chest wall. So each pass
# starts from zero, on the CT as the earlier passes have warped it, and finds only what they left.
_PASSES = (
    _Pass(24, 30, 1.5, 0.5),
    _Pass(12, 40, 1.5, 0.5),
    _Pass(6, 30, 1.5, 1),
    _Pass(3, 15, 2, 1.5, lungs_only=True),
    _Pass(3, 15, 2, 1.5, lungs_only=True),
    _Pass(2, 8, 2, 1.5, lungs_only=True),
    _Pass(2, 8, 2, 1.5, lungs_only=True),
)
_COARSE_PASSES = (*_PASSES[:3], *[_Pass(4, 12, 1.5, 1, lungs_only=True)] * 2)


def register(fixed: Volume, moving: Volume) -> Volume:
    """Register two CTs deformably, with SimpleITK's demons.

    The CTs may be on different grids, but must lie within a few centimetres of each other already.

    Args:
        fixed: A CT in HU.
        moving: The CT in HU that is deformed to match it.

    Returns:
        The field u, `[z, y, x, 3]` in mm LPS, for which `fixed` at p is close to `moving` at p + u(p). It
        lies on a 6 mm grid round the body in `fixed`, and never folds.

    Example:
        >>> inhale, exhale = drrsim.phantoms.dynamic(spacing_mm=6, phase_count=2, phases=True).phases
        >>> drrsim.motion.register(inhale, exhale).spacing.tolist()
        [6.0, 6.0, 6.0]
    """
    # A patient checks its CT.
    fixed, moving = Patient(fixed).ct, Patient(moving).ct
    grid = model_grid(fixed)
    if np.any(np.abs((moving.to_index(grid.center_mm) + 0.5) / moving.shape[::-1] - 0.5) > 0.5):
        raise InputError("the moving CT does not reach the middle of the fixed one; align them rigidly first")
    return DeformableRegistration(moving, grid).field_of(fixed)


class DeformableRegistration:
    """Registers any number of CTs with one `moving` CT, which it prepares once."""

    def __init__(self, moving: Volume, grid: Volume) -> None:
        self._grid = grid
        self._passes = _PASSES if np.median(moving.spacing) < _COARSE_FROM_MM else _COARSE_PASSES
        self._moving = self._pyramid(moving)

    def field_of(self, fixed: Volume, start: Volume | None = None) -> Volume:
        field, pyramid = start or warping.zero_field(self._grid), self._pyramid(fixed)
        regions = Regions(fixed)
        body = self._grid.corners_mm()
        lungs = regions.lungs.cropped().corners_mm() if regions.lungs.array.any() else body
        low, high = lungs.min(axis=0) - _LUNG_MARGIN_MM, lungs.max(axis=0) + _LUNG_MARGIN_MM
        nodes = warping.nodes_mm(field)
        depths = np.minimum(nodes - low, high - nodes) / _LUNG_MARGIN_MM
        fading = depths.clip(0, 1).prod(axis=-1, keepdims=True, dtype=np.float32)
        whole = body.min(axis=0), body.max(axis=0)
        for one in self._passes:
            box = np.clip([low, high], *whole) if one.lungs_only else whole
            grid = _grid_between(box[0], box[1], one.voxel_mm)
            images = _comparable(pyramid[one.voxel_mm], self._moving[one.voxel_mm], field, grid)
            rest = resampled(_demons(*images, one), field)
            field = composed(field.with_array(rest.array * fading) if one.lungs_only else rest, field)
        return unfolded(field)

    def _pyramid(self, ct: Volume) -> dict[float, Volume]:
        sizes_mm = {one.voxel_mm for one in self._passes}
        finest = reduced(clamped(ct), min(sizes_mm))
        return {mm: blurred_for(reduced(finest, mm / 2.5), mm) for mm in sizes_mm}


def _grid_between(low_mm: Floats, high_mm: Floats, voxel_mm: float) -> Volume:
    size = np.maximum(np.rint((high_mm - low_mm) / voxel_mm).astype(int) + 1, _FEWEST_VOXELS)
    return warping.empty_grid(size, (voxel_mm,) * 3, (low_mm + high_mm - (size - 1) * voxel_mm) / 2)


def _comparable(fixed: Volume, moving: Volume, field: Volume, grid: Volume) -> tuple[Volume, Volume]:
    """Both on `grid`. Where either was not scanned they are made equal, so that nothing pulls there."""
    goal = warped(fixed, NO_MOTION, grid, cubic=True).array
    so_far = warped(moving, field, grid, marks_outside=True, cubic=True).array
    is_unseen = np.isnan(so_far + warped(fixed, NO_MOTION, grid, marks_outside=True).array)
    so_far[is_unseen] = goal[is_unseen]
    return grid.with_array(goal.clip(_FLAT_BELOW_HU)), grid.with_array(so_far.clip(_FLAT_BELOW_HU))


def _demons(fixed: Volume, moving: Volume, settings: _Pass) -> Volume:
    import SimpleITK as sitk

    demons = sitk.FastSymmetricForcesDemonsRegistrationFilter()
    demons.SetNumberOfIterations(settings.iterations)
    demons.SetStandardDeviations(settings.smoothing_voxels)
    demons.SetMaximumUpdateStepLength(settings.step_voxels)
    # The default stops once the mean step is small, while the diaphragm still has far to go.
    demons.SetMaximumRMSError(0)
    return fixed.with_array(sitk.GetArrayFromImage(demons.Execute(to_image(fixed), to_image(moving))))


def clamped(ct: Volume) -> Volume:
    """Without the padding outside the scanner's circle, and without metal."""
    return ct.with_array(ct.array.clip(np.int16(AIR_HU), np.int16(_BRIGHTEST_HU)))


def blurred_for(volume: Volume, spacing_mm: float) -> Volume:
    """Smooth enough to be read every `spacing_mm`."""
    from scipy.ndimage import gaussian_filter

    sigmas = _BLUR_VOXELS * np.sqrt(np.maximum((spacing_mm / volume.spacing) ** 2 - 1, 0))
    return volume.with_array(gaussian_filter(volume.array, sigmas[::-1], output=np.float32, mode="nearest"))


def end_exhale_index(phases: Sequence[Volume]) -> int:
    """Of the phases with the least air in their lungs, which may be all, the one that lies highest."""
    small = [clamped(reduced(phase.upright(), _COARSE_SPACING_MM)) for phase in phases]
    images = np.stack([blurred_for(image, 2 * _COARSE_SPACING_MM).array for image in small])
    # The darkest value of each voxel gives lungs that hold those of every phase.
    deepest = small[0].with_array(np.min([image.array for image in small], axis=0))
    in_lungs = resampled(lung_mask(deepest), deepest, outside=0).array > 0.5
    air = -np.array([image.array[in_lungs].sum(dtype=np.float64) for image in small])
    emptiest = np.flatnonzero(air <= air.min() + _SAME_AIR * abs(air.min()))
    # To first order, raising an image by h changes it by −h times its upward slope.
    slope = np.gradient(np.pad(images.mean(axis=0), ((1, 1), (0, 0), (0, 0)), "edge"), axis=0)[1:-1]
    return int(min(emptiest, key=lambda index: np.sum(images[index] * slope, dtype=np.float64)))


def end_exhale_model(phases: Sequence[Volume], progress: Progress) -> tuple[Volume, list[Volume]]:
    """The end-exhale phase, and the field that deforms it into each phase."""
    count, exhale = len(phases), end_exhale_index(phases)
    grid = model_grid(phases[exhale])
    registration, fields = DeformableRegistration(phases[exhale], grid), {exhale: warping.zero_field(grid)}
    # Each phase starts from its neighbour's field, or a target that travels more than its own width is lost.
    offsets = [*range(1, count // 2 + 1), *range(-1, -((count + 1) // 2), -1)]
    for offset in progress(offsets, "Registering the phases"):
        index, neighbour = (exhale + offset) % count, (exhale + offset - np.sign(offset)) % count
        fields[index] = registration.field_of(phases[index], start=fields[neighbour])
    return phases[exhale], [fields[index] for index in range(count)]


def mid_position_model(phases: Sequence[Volume], progress: Progress) -> tuple[Volume, list[Volume]]:
    """The CT with every point at its mean position, and the field that deforms it into each phase."""
    _, from_exhale = end_exhale_model(phases, progress)
    to_mean = mean_path(from_exhale)
    fields = [unfolded(composed(field, to_mean)) for field in from_exhale]
    return _median_ct(phases, fields, progress), fields


def mean_path(fields: Sequence[Volume]) -> Volume:
    """The move of each point of the CT to its mean position.

    A field is indexed by where a point arrives, so only the inverses follow one point through the phases.
    """
    return fields[0].with_array(np.mean([inverted(field).array for field in fields], axis=0))


def _median_ct(phases: Sequence[Volume], fields: Sequence[Volume], progress: Progress) -> Volume:
    """A phase has no say about tissue that it carried out through the scan's cut ends."""
    grid = phases[0]
    opinions = np.empty((len(phases), *grid.shape), np.int16)
    for index in progress(range(len(phases)), "Moving them to the mid-position"):
        # Padding far below air would ring. Linear interpolation would blur the vessels of every frame.
        phase = grid.with_array(np.maximum(phases[index].array, np.float32(_DARKEST_HU), dtype=np.float32))
        hu = warped(phase, inverted(fields[index]), grid, marks_outside=True, cubic=True).array
        np.rint(hu.clip(_DARKEST_HU, _UNSEEN - 1, out=hu), out=hu)
        opinions[index] = np.fmin(hu, _UNSEEN, out=hu)
    median = np.empty(grid.shape, np.int16)
    for z in range(len(median)):
        ordered = np.sort(np.moveaxis(opinions[:, z], 0, -1))
        seen = np.count_nonzero(ordered < _UNSEEN, axis=-1, keepdims=True)
        middle = np.take_along_axis(ordered, np.concatenate([(seen - 1) // 2, seen // 2], axis=-1), axis=-1)
        median[z] = np.where(seen[..., 0], np.rint(middle.mean(axis=-1)), grid.array[z])
    return grid.with_array(median)
