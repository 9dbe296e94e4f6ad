"""First guesses from far away: wide DRRs at many rotations, slid over the frames."""

import math

import numpy as np
from numpy.typing import NDArray

from drrsim.arguments import Floats
from drrsim.geometry import Views, rigid_pose
from drrsim.geometry.transforms import moved_points_mm
from drrsim.registration.levels import Level, window_of
from drrsim.registration.similarity import Images

_STEP_DEG = 15.0
_MOST_VIEWS = 4
# The blur that is taken away from an image, and the square over which its contrast is levelled.
_BROAD_PX, _CONTRAST_PX = 5, 9
_MOST_SHIFTS_ALONG, _MOST_MARGIN_PX = 41, 160
_PIXELS_AT_ONCE = 2_000_000
_LEAST_GUESSES_PER_ROTATION = 3


def rotation_vectors_deg(reach_deg: float) -> Floats:
    """A lattice that holds every turn of up to this much about each axis. The least comes first."""
    count = math.ceil(reach_deg / _STEP_DEG - 0.5)
    line = np.arange(-count, count + 1) * _STEP_DEG
    vectors = np.stack(np.meshgrid(line, line, line), axis=-1).reshape(-1, 3)
    angles_deg = np.linalg.norm(vectors, axis=1)
    return vectors[np.argsort(angles_deg, kind="stable")][np.sort(angles_deg) <= 180]


def guesses(
    level: Level,
    beams: Floats,
    pose: Floats,
    center_mm: Floats,
    reach_mm: float,
    reach_deg: float,
    count: int,
    region: NDArray[np.bool_] | None = None,
) -> Floats:
    """The best `[count, 4, 4]` that turn the patient about `center_mm` of the CT, and shift them, from `pose`.

    `region` is the part `[N, H, W]` of the DRRs in that pose to look for. It goes with no rotation.
    """
    from scipy import fft, ndimage

    renderer, chosen = level.renderer, _most_different(beams)
    views, frames = level.views[chosen], _detail(level.frames[chosen])
    pivot_mm = moved_points_mm(pose[None], center_mm)
    step_mm = max(2 * level.pixel_mm, 2 * reach_mm / (_MOST_SHIFTS_ALONG - 1))
    line_mm = np.arange(-(half := math.ceil(reach_mm / step_mm)), half + 1) * step_mm
    shifts_mm = np.stack(np.meshgrid(*[line_mm] * 3, indexing="ij"), axis=-1).reshape(-1, 3)
    slides_px = views.project(pivot_mm + shifts_mm, renderer.setup) - views.project(
        pivot_mm[None], renderer.setup
    )
    slides_px = (
        np.rint(np.nan_to_num(slides_px, nan=_MOST_MARGIN_PX))
        .clip(-_MOST_MARGIN_PX, _MOST_MARGIN_PX)
        .astype(int)
    )
    left, top = np.abs(slides_px).max(axis=(0, 1)).tolist()
    wide = window_of(views, -top, -left, (views.shape[0] + 2 * top, views.shape[1] + 2 * left))
    # Where the frame's corner lies in a wide DRR, for each view and shift.
    places = (top - slides_px[..., 1]) * (2 * left + 1) + left - slides_px[..., 0]
    size = [fft.next_fast_len(side, real=True) for side in wide.shape]
    spectra = fft.rfft2(frames, size).conj()

    turned = rigid_pose(rotation=rotation_vectors_deg(reach_deg), center_mm=pivot_mm) @ pose
    at_once, pooled_px = (
        max(_PIXELS_AT_ONCE // (len(views) * math.prod(size)), 1),
        2 * round(step_mm / level.pixel_mm / 2) + 1,
    )
    # Among equals, as along a lone beam, the shortest shift wins.
    penalties = (1e-4 * np.abs(frames).sum() * np.linalg.norm(shifts_mm, axis=1) / max(reach_mm, 1)).astype(
        np.float32
    )
    scores, found_mm = [], []
    for poses in np.split(turned, range(at_once, len(turned), at_once)):
        drrs = _detail(_drrs(level, wide, poses))
        if region is not None:
            drrs *= np.pad(region[chosen], ((0, 0), (top, top), (left, left)))
        sums = fft.irfft2(fft.rfft2(drrs, size) * spectra, size)[..., : 2 * top + 1, : 2 * left + 1]
        sums = ndimage.maximum_filter(sums, pooled_px, axes=(2, 3)).reshape(len(poses), len(views), -1)
        totals = sum(sums[:, view].take(own, axis=1) for view, own in enumerate(places)) - penalties
        for _ in range(max(_LEAST_GUESSES_PER_ROTATION, count // len(turned))):
            best = totals.argmax(axis=1)
            scores.append(totals[np.arange(len(poses)), best])
            found_mm.append(rigid_pose(shifts_mm[best]) @ poses)
            for own, place in zip(totals.reshape(len(poses), *[len(line_mm)] * 3), best, strict=True):
                own[
                    tuple(slice(max(at - 1, 0), at + 2) for at in np.unravel_index(place, own.shape))
                ] = -np.inf
    return np.concatenate(found_mm)[np.argsort(-np.concatenate(scores), kind="stable")[:count]]


def _drrs(level: Level, views: Views, poses: Floats) -> Images:
    renderer, each = level.renderer, np.tile(np.arange(len(views)), len(poses))
    drrs = renderer.backend.to_numpy(renderer.project(views[each], pose=poses.repeat(len(views), axis=0)))
    return drrs.reshape(len(poses), len(views), *views.shape)


def _detail(images: Images) -> Images:
    """With the same contrast everywhere, and zero where it is unknown or flat."""
    from scipy.ndimage import uniform_filter

    known = np.isfinite(images)

    def mean(values: Images, side_px: int) -> Images:
        if known.all():
            return uniform_filter(values, side_px, axes=(-2, -1))
        sums, counts = (
            uniform_filter(one, side_px, axes=(-2, -1)) for one in (values, known.astype(np.float32))
        )
        return sums / np.maximum(counts, np.float32(0.01))

    values = np.nan_to_num(images)
    detail = (values - mean(values, _BROAD_PX)) * known
    power = mean(detail * detail, _CONTRAST_PX).clip(0)
    return detail / np.sqrt(power + 0.01 * power.mean(axis=(-2, -1), keepdims=True) + np.float32(1e-20))


def _most_different(beams: Floats) -> list[int]:
    chosen = [0]
    while len(chosen) < min(len(beams), _MOST_VIEWS):
        likeness = np.abs(beams @ beams[chosen].T).max(axis=1)
        likeness[chosen] = np.inf
        chosen.append(int(likeness.argmin()))
    return chosen
