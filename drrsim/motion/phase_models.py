"""The two motion models of a 4D-CT: about its end-exhale phase, and about its mid-position."""

from collections.abc import Sequence

import numpy as np

from drrsim.anatomy import Volume
from drrsim.anatomy.resampling import reduced, resampled
from drrsim.motion.regions import lung_mask, model_grid
from drrsim.motion.registration import Registration, blurred_for, clamped
from drrsim.motion.warping import composed, inverted, unfolded, warped, zero_field
from drrsim.progress import Progress

_COARSE_SPACING_MM = 4.0
# As a share of the air in the lungs. Quiet breathing moves about a tenth of it.
_SAME_AIR = 0.01
_DARKEST_HU = -1024
_UNSEEN = np.iinfo(np.int16).max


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
    registration, fields = Registration(phases[exhale], grid), {exhale: zero_field(grid)}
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
