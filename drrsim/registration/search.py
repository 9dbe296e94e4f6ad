"""First guesses from far away: wide DRRs at many rotations, slid over the frames."""

import math

import numpy as np
from numpy.typing import NDArray

from drrsim.arguments import Floats
from drrsim.geometry import rigid_pose
from drrsim.geometry.transforms import moved_points_mm
from drrsim.registration.levels import Level, Pyramid, window_of
from drrsim.registration.similarity import Images

_STEP_DEG = 15.0
_MOST_VIEWS = 4
# The blur that is taken away from an image, and the square over which its contrast is levelled.
_BROAD_PX, _CONTRAST_PX = 5, 9
_MOST_SHIFTS_ALONG, _MOST_MARGIN_PX = 41, 160
_FAR_PX = 1e6
_NUMBERS_AT_ONCE = 1_000_000
_LEAST_GUESSES_PER_ROTATION = 3


def rotation_vectors_deg(reach_deg: float) -> Floats:
    """A lattice that holds every turn of up to this much about each axis. The least comes first."""
    count = math.ceil(reach_deg / _STEP_DEG - 0.5)
    line = np.arange(-count, count + 1) * _STEP_DEG
    vectors = np.stack(np.meshgrid(line, line, line), axis=-1).reshape(-1, 3)
    angles_deg = np.linalg.norm(vectors, axis=1)
    return vectors[np.argsort(angles_deg, kind="stable")][np.sort(angles_deg) <= 180]


class _Slider:
    """Correlates one view's frame with DRRs, for each of a lattice of shifts.

    The DRRs are only as wide as the shifts need, and as the object can be in any rotation.
    """

    def __init__(
        self,
        level: Level,
        view: int,
        pivot_mm: Floats,
        radius_mm: float,
        shifts_mm: Floats,
        region: NDArray[np.bool_] | None,
    ) -> None:
        from scipy import fft

        views, self._renderer = level.views[view], level.renderer
        pixels = views.project(np.vstack([pivot_mm, pivot_mm + shifts_mm]), level.renderer.setup)[0, :, ::-1]
        pixels = np.nan_to_num(pixels, nan=-_FAR_PX).clip(-_FAR_PX, _FAR_PX)
        slides = np.rint(pixels[1:] - pixels[0]).clip(-_MOST_MARGIN_PX, _MOST_MARGIN_PX).astype(int)
        margin, radius_px = np.abs(slides).max(axis=0), 1.1 * radius_mm / level.pixel_mm + _BROAD_PX
        # Each is the first row and column, and those after the last.
        own = (pixels[0] + [[-radius_px], [radius_px]]).astype(int)
        seen = np.add(own, [-margin, margin]).clip(0, views.shape)
        own = own.clip(seen[0] - margin, seen[1] + margin)
        own[1] = np.maximum(own[1], own[0] + 1)
        self.views = window_of(views, own[0, 0], own[0, 1], own[1] - own[0])
        frame, lags = _detail(level.frames[view])[*map(slice, *seen)], seen[0] - own[0] - slides
        sides = np.max(
            [
                own[1] - own[0] - lags.min(axis=0),
                seen[1] - seen[0] + lags.max(axis=0),
                own[1] - own[0],
                seen[1] - seen[0],
            ],
            axis=0,
        )
        self.size = [fft.next_fast_len(side, real=True) for side in sides.tolist()]
        self._spectrum = fft.rfft2(np.pad(frame, (0, not frame.size)), self.size).conj()
        self._lines = [
            np.arange(low, high + 1) % side
            for low, high, side in zip(lags.min(axis=0), lags.max(axis=0), self.size, strict=True)
        ]
        self._places = (lags - lags.min(axis=0)) @ (len(self._lines[1]), 1)
        self._wanted = None
        if region is not None:
            self._wanted = np.pad(region[view], _MOST_MARGIN_PX + 1)[*map(slice, *own + _MOST_MARGIN_PX + 1)]

    def scores(self, poses: Floats, pooled_px: int) -> Images:
        """`[poses, shifts]`. Each is the best in a square, since the lattice is coarser than the pixels."""
        from scipy import fft, ndimage

        renderer = self._renderer
        drrs = _detail(renderer.backend.to_numpy(renderer.project(self.views[[0] * len(poses)], pose=poses)))
        if self._wanted is not None:
            drrs *= self._wanted
        drrs /= np.sqrt(np.square(drrs).sum(axis=(1, 2), keepdims=True)) + np.float32(1e-6)
        sums = fft.irfft2(fft.rfft2(drrs, self.size) * self._spectrum, self.size)[:, self._lines[0]][
            ..., self._lines[1]
        ]
        return (
            ndimage.maximum_filter(sums, pooled_px, axes=(1, 2))
            .reshape(len(poses), -1)
            .take(self._places, axis=1)
        )


def guesses(
    pyramid: Pyramid,
    level: Level,
    pose: Floats,
    reach_mm: float,
    reach_deg: float,
    count: int,
    region: NDArray[np.bool_] | None = None,
) -> Floats:
    """The best `[count, 4, 4]` that turn and shift the patient from `pose`, by up to this much on each axis.

    `region` is the part `[N, H, W]` of the DRRs in that pose to look for. It goes with no rotation.
    """
    center_mm = pyramid.center_mm(pose[None])[0]
    pivot_mm = moved_points_mm(pose[None], center_mm)
    radius_mm = float(np.linalg.norm(pyramid.box_mm - center_mm, axis=1).max())
    step_mm = max(2 * level.pixel_mm, 2 * reach_mm / (_MOST_SHIFTS_ALONG - 1))
    line_mm = np.arange(-(half := math.ceil(reach_mm / step_mm)), half + 1) * step_mm
    shifts_mm = np.stack(np.meshgrid(*[line_mm] * 3, indexing="ij"), axis=-1).reshape(-1, 3)
    sliders = [
        _Slider(level, view, pivot_mm, radius_mm, shifts_mm, region) for view in most_different(pyramid.beams)
    ]
    turned = rigid_pose(rotation=rotation_vectors_deg(reach_deg), center_mm=pivot_mm) @ pose
    at_once = max(_NUMBERS_AT_ONCE // max(len(shifts_mm), *(math.prod(one.size) for one in sliders)), 1)
    pooled_px = 2 * round(step_mm / level.pixel_mm / 2) + 1
    # Among equals, as along a lone beam, the shortest shift wins.
    penalties = (1e-3 * np.linalg.norm(shifts_mm, axis=1) / max(reach_mm, 1)).astype(np.float32)
    scores, found = [], []
    for poses in np.split(turned, range(at_once, len(turned), at_once)):
        totals = sum(slider.scores(poses, pooled_px) for slider in sliders) - penalties
        for _ in range(max(_LEAST_GUESSES_PER_ROTATION, count // len(turned))):
            best = totals.argmax(axis=1)
            scores.append(totals[np.arange(len(poses)), best])
            found.append(rigid_pose(shifts_mm[best]) @ poses)
            places = np.transpose(np.unravel_index(best, [len(line_mm)] * 3)).tolist()
            for own, place in zip(totals.reshape(len(poses), *[len(line_mm)] * 3), places, strict=True):
                own[*(slice(max(at - 1, 0), at + 2) for at in place)] = -np.inf
    return np.concatenate(found)[np.argsort(-np.concatenate(scores), kind="stable")[:count]]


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


def most_different(beams: Floats) -> list[int]:
    chosen = [0]
    while len(chosen) < min(len(beams), _MOST_VIEWS):
        likeness = np.abs(beams @ beams[chosen].T).max(axis=1)
        likeness[chosen] = np.inf
        chosen.append(int(likeness.argmin()))
    return chosen
