"""Following an implanted marker by optical flow, as a reference for a tracker."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage, signal

from drrsim.arguments import Floats, finite, positive
from drrsim.errors import InputError
from drrsim.geometry import Views
from drrsim.geometry.views import nearest_to_rays
from drrsim.io.frame_files import Greys
from drrsim.progress import Progress, unreported
from drrsim.recorded.conversion import Converter
from drrsim.recorded.depth import fitted_to_rays, rays_of
from drrsim.recorded.normalising import is_featureless
from drrsim.recorded.session import Session
from drrsim.recorded.timing import MISSING

LOST, DISAGREE = "marker not seen", "views disagree"
# How far the user's pixel may be off, how fast a marker goes, and how far it is looked for.
_CLICK_MM, _SPEED_MM_PER_S, _FARTHEST_MM = 3.0, 40.0, 14.0
_LEAST_MATCH, _LEAST_STRENGTH, _LEAST_SPREADS = 0.55, 0.3, 4.0
_MOST_MISS_MM = 3.0
_COARSE_SIDE = 128
_FLOW_STEPS, _RIVAL_MATCH, _LONGEST_GUESS_S = 6, 0.75, 0.2


class MarkerTrack(NamedTuple):
    time_s: Floats
    position_mm: Floats
    """`[N, 3]` in LPS, with NaN where there is none."""
    pixels: Floats
    """`[N, tubes, 2]`: the column and row in the files."""
    reasons: list[str | None]
    beams: Floats | None = None
    depth_sd_mm: Floats | None = None
    """With one tube: the rays along which the position is only estimated, and how well."""


def follow_marker(
    session: Session, pixels: ArrayLike, diameter_mm: float = 2.0, progress: Progress = unreported
) -> MarkerTrack:
    """`pixels` is the marker's column and row in each tube's first frame, as a viewer shows the file."""
    named = finite("the marker's pixels", np.atleast_2d(pixels), (len(session.tubes), 2))
    diameter_mm = float(positive("diameter_mm", diameter_mm, ()))
    flows = [
        _Flow(converter, pixel, diameter_mm, float(views[:1].pixel_at_isocenter_mm()[0]))
        for converter, pixel, views in zip(session.converters, named, session.file_views, strict=True)
    ]
    found = np.full((len(session), len(flows), 2), np.nan)
    for step in progress(range(len(session)), "Following the marker"):
        for place, (flow, frame) in enumerate(zip(flows, session.frames[step], strict=True)):
            if frame != MISSING:
                found[step, place] = flow(frame, float(session.time_s[step]))
    seen = np.flatnonzero(np.isfinite(found).all(axis=(1, 2)))
    if not len(seen):
        raise InputError("the marker is never seen by all tubes at once")
    reasons = [session.absence(step) or LOST for step in range(len(session))]
    position_mm, depth_sd_mm = np.full((len(session), 3), np.nan), np.full(len(session), np.nan)
    views = [one[seen] for one in session.file_views]
    if len(flows) == 1:
        beams = position_mm.copy()
        position_mm[seen], beams[seen], depth_sd_mm[seen] = fitted_to_rays(
            views[0], found[seen, 0], session.setup
        )
        return MarkerTrack(
            session.time_s, position_mm, found, _unless(reasons, position_mm), beams, depth_sd_mm
        )

    points_mm, misses_mm = _triangulated(views, found[seen], session)
    if misses_mm[0] > _MOST_MISS_MM:
        raise InputError(
            f"the rays through the named pixels pass {misses_mm[0]:.1f} mm apart, so they are not one "
            "marker, or the geometry is wrong"
        )
    position_mm[seen] = np.where(misses_mm[:, None] > _MOST_MISS_MM, np.nan, points_mm)
    for step in seen:
        reasons[step] = DISAGREE
    return MarkerTrack(session.time_s, position_mm, found, _unless(reasons, position_mm))


def _unless(reasons: list[str], position_mm: Floats) -> list[str | None]:
    return [reason if np.isnan(x) else None for reason, x in zip(reasons, position_mm[:, 0], strict=True)]


def _triangulated(views: list[Views], pixels: Floats, session: Session) -> tuple[Floats, Floats]:
    """With how far apart the rays pass."""
    rays = np.array([rays_of(own, pixels[:, place], session.setup) for place, own in enumerate(views)])
    points_mm = nearest_to_rays(rays[:, 0], rays[:, 1])
    return points_mm, 2 * np.linalg.norm(np.cross(points_mm - rays[:, 0], rays[:, 1]), axis=-1).max(axis=0)


class _Flow:
    """One tube's. A block match takes the large steps, and Lucas and Kanade's method the fraction of a pixel.

    Both compare with the first frame, so that errors do not add up, and see only detail of the marker's size.
    """

    def __init__(self, converter: Converter, pixel: Floats, diameter_mm: float, pixel_mm: float) -> None:
        self._converter, self._pixel_mm = converter, pixel_mm
        self._sigma_px = max(0.3 * diameter_mm / pixel_mm, 0.7)
        self._half_px = int(np.ceil(3.5 * self._sigma_px))
        recording, click_px = converter.recording, int(np.ceil(_CLICK_MM / pixel_mm))
        if (pixel < 0).any() or (pixel > np.subtract(recording.shape[::-1], 1)).any():
            raise InputError(
                "column {:g} and row {:g} lie outside frames of {}×{}".format(*pixel, *recording.shape)
            )
        reach_px = int(_FARTHEST_MM / pixel_mm) + click_px + self._half_px
        detail, corner_px = self._detail(recording[0], pixel, reach_px)
        near = detail[(slice(reach_px - click_px, reach_px + click_px + 1),) * 2]
        if near.max() <= _LEAST_SPREADS * 1.5 * np.median(np.abs(detail)):
            raise InputError(
                f"no marker shows near column {pixel[0]:g} and row {pixel[1]:g} of {recording.name(0)}"
            )
        place_px = np.array(np.unravel_index(near.argmax(), near.shape)[::-1], float) + reach_px - click_px
        # A template that is symmetric about its centre has that centre in the marker's.
        for _ in range(3):
            patch = self._patch(detail, place_px)
            self._template = (patch + np.flip(patch)) / 2
            place_px = self._refined(detail, place_px)
        self._template -= self._template.mean()
        self._pixel, self._velocity, self._strength = place_px + corner_px, np.zeros(2), 1.0
        self._time_s: float | None = None
        self._is_lost = False
        self._reach_px, self._rivals_px = int(1.5 * _FARTHEST_MM / pixel_mm), np.zeros((0, 2))

    def __call__(self, frame: int, time_s: float) -> Floats:
        elapsed_s = 0 if self._time_s is None else time_s - self._time_s
        move_px = self._velocity * min(elapsed_s, _LONGEST_GUESS_S)
        spread_px = min(1.5 + _SPEED_MM_PER_S * elapsed_s / 2, _FARTHEST_MM / 2) / self._pixel_mm
        greys = self._converter.recording[frame]
        detail, corner_px = self._detail(greys, self._pixel + move_px, self._reach_px + self._half_px)
        places_px, matches, strengths = self._spots(detail)
        rim_px = self._pixel + move_px + 2 * spread_px * np.vstack([np.eye(2), -np.eye(2)])
        is_rim_lit, is_lit = np.split(self._are_lit(greys, np.vstack([rim_px, places_px + corner_px])), [4])
        places_px, matches, strengths = places_px[is_lit], matches[is_lit], strengths[is_lit]
        spots_px = places_px + corner_px
        gaps_px = np.linalg.norm(spots_px - self._pixel - move_px, axis=1)
        # Where this marker is hidden, its neighbour must not be taken for it.
        to_rivals_px = np.linalg.norm(spots_px[:, None] - self._rivals_px - move_px, axis=2)
        may_be = (gaps_px < 2 * spread_px) & (gaps_px <= to_rivals_px.min(axis=1, initial=np.inf))
        if not is_rim_lit.all() or (self._is_lost and elapsed_s > _LONGEST_GUESS_S):
            # It may be hidden, so it must be the only spot that is plainly like it.
            is_alike = (matches > _RIVAL_MATCH) & (np.abs(np.log2(strengths / self._strength)) < 1)
            may_be &= is_alike & ((is_alike & may_be).sum() == 1)
        merits = (
            may_be
            * matches
            * np.minimum(strengths / self._strength, 1)
            * np.exp(-((gaps_px / spread_px) ** 2) / 8)
        )
        self._is_lost = not merits.any()
        if self._is_lost:
            return np.full(2, np.nan)
        best = merits.argmax()
        pixel = self._refined(detail, places_px[best]) + corner_px
        if elapsed_s:
            self._velocity = (self._velocity + (pixel - self._pixel) / elapsed_s) / 2
        is_rival = (matches > _RIVAL_MATCH) & (np.linalg.norm(spots_px - pixel, axis=1) > self._half_px)
        self._pixel, self._time_s, self._rivals_px = pixel, time_s, spots_px[is_rival]
        # Its contrast changes with the tissue round it as the gantry turns.
        self._strength = 0.8 * self._strength + 0.2 * strengths[best]
        return pixel

    def _are_lit(self, greys: Greys, pixels: Floats) -> NDArray[np.bool_]:
        """Behind a blade or with the beam off, the logarithm turns noise into strong spots."""
        top, left, *shape = self._converter.box_px
        binning = max(min(shape) // _COARSE_SIDE, 1)
        shown = self._converter.shown(greys, binning)
        is_open = np.isfinite(shown)
        if is_featureless(shown[None], is_open):
            return np.zeros(len(pixels), bool)
        bins = (pixels[:, ::-1].T - np.array([[top], [left]]) + 0.5) / binning - 0.5
        # An edge spoils the detail that is near it.
        is_open = ndimage.minimum_filter(is_open, 2 * int(np.ceil(self._half_px / binning)) + 1)
        return ndimage.map_coordinates(is_open, bins, order=0, mode="grid-constant")

    def _spots(self, detail: Floats) -> tuple[Floats, Floats, Floats]:
        """The columns and rows of all that looks like the marker, how much it does, and its contrast."""
        template = self._template
        products, sums, squares = (
            signal.correlate(values, weights, "valid")
            for values, weights in (
                (detail, template),
                (detail, template * 0 + 1),
                (detail**2, template * 0 + 1),
            )
        )
        strengths = products / np.sum(template**2)
        matches = products / np.sqrt(
            np.maximum(squares - sums**2 / template.size, 1e-20) * np.sum(template**2)
        )
        is_spot = (strengths == ndimage.maximum_filter(strengths, 3)) & (matches > _LEAST_MATCH)
        is_spot &= strengths > _LEAST_STRENGTH * self._strength
        return (
            (np.argwhere(is_spot)[:, ::-1] + self._half_px).astype(np.float64),
            matches[is_spot],
            strengths[is_spot],
        )

    def _detail(self, greys: Greys, center_px: Floats, reach_px: int) -> tuple[Floats, Floats]:
        """A square about `center_px`, and the column and row of its corner."""
        margin_px, converter = int(np.ceil(6 * self._sigma_px)), self._converter
        middle_px = np.rint(center_px).astype(int)
        lines = (
            (middle + np.arange(-reach_px - margin_px, reach_px + margin_px + 1)).clip(0, side - 1)
            for middle, side in zip(middle_px[::-1], greys.shape, strict=True)
        )
        patch = converter.attenuation(converter.brightness(greys[np.ix_(*lines)])).astype(float)
        detail = ndimage.gaussian_filter(patch, self._sigma_px) - ndimage.gaussian_filter(
            patch, 2 * self._sigma_px
        )
        return detail[margin_px:-margin_px, margin_px:-margin_px], middle_px - reach_px

    def _patch(self, detail: Floats, place_px: Floats) -> Floats:
        grid = np.indices((2 * self._half_px + 1,) * 2) - self._half_px + place_px[::-1, None, None]
        return ndimage.map_coordinates(detail, grid, order=1, mode="nearest")

    def _refined(self, detail: Floats, place_px: Floats) -> Floats:
        """The patch is the template times a gain, moved a little, plus a level."""
        down, right = np.gradient(self._template)
        terms = np.stack([right, down, self._template, np.ones_like(right)]).reshape(4, -1)
        solver, start_px = np.linalg.pinv(terms.T), place_px
        for _ in range(_FLOW_STEPS):
            *moves, gain, _ = solver @ self._patch(detail, place_px).ravel()
            place_px = np.clip(
                place_px - 0.8 * np.divide(moves, max(gain, 1e-6)), start_px - 1.5, start_px + 1.5
            )
        return place_px
