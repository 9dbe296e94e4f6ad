"""A rigid match from coarse to fine, of the whole frames and then of any region, and whether to trust it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from drrsim.arguments import Floats
from drrsim.geometry import pose_parameters
from drrsim.geometry.transforms import moved_points_mm
from drrsim.registration.levels import Level, Pyramid, binned
from drrsim.registration.search import guesses, most_different
from drrsim.registration.similarity import PATCH_PX
from drrsim.registration.solver import Fit, RigidModel, Trials, ascend, covariance

Region = Callable[[Level, Floats], NDArray[np.bool_]]
"""The pixels `[N, H, W]` of a level that are to be matched, with the patient in a pose."""

NEAR_MM = 25.0
"""Shifts of up to this are always searched, since a first guess may be a whole rib or vertebra out."""
SOFTNESS, _FIRST_SOFTNESS = 0.1, 0.5
TOLERANCE_PX, LAST_TOLERANCE_PX, MOST_STEPS = 0.15, 0.05, 25
_NEAR_GUESSES, _FAR_GUESSES, _RIVALS = 6, 96, 4
# Trials that end closer than this have found the same match.
_SAME_PX = 1.5
# A trial with less than this share of the best one's score is given up.
_LEAST_RIVAL_SHARE = 0.4
# How far a region may have moved against the rest, and the size below which it cannot show a rotation.
_REGION_REACH_MM, _LEAST_TURNING_MM = 18.0, 80.0
_LEAST_REGION_PATCHES = 12

# These were set on 22 real chests, through wide and narrow imagers, at rest and breathing.
_UNLIKE, _CHANCE, _SURE = 0.3, 5.0, 0.7
_LEAST_PATCHES, _LEAST_SIGNAL_SHARE, _LEAST_VIEW_SHARE, _MOST_RIVAL_SHARE = 4, 0.04, 0.35, 0.93
# A view alone has moved clearly if by this many standard errors, and if that raises its score by this factor.
# A breath moves each view's match too, but then neither fits much better.
_CLEAR_GAIN = 1.45
_CLEAR_ERRORS, _MOST_DISCORD_MM, _FEW_PATCHES = 4, 3.0, 600

TOO_LITTLE = "the frames show too little of the patient, or of the region"
UNLIKE = "the frames are unlike this patient in every pose that was tried, and may be another patient's"
DISAGREEING = (
    "the views disagree, so check their angles and order, and that the patient kept still between them"
)
WEAK = "the best match is too weak to trust; the anatomy may have changed, or the pose lies beyond the search"
AMBIGUOUS = "another pose fits about as well"
UNCONVERGED = "the match has not converged"


class Match(NamedTuple):
    model: RigidModel
    fit: Fit
    """Of one trial, on the finest level."""
    level: Level
    covariance: Floats
    rival_share: float
    """The score of the best other match, over this one's."""
    discord_mm: float = 0.0
    """How far from it a view alone clearly puts the patient."""

    @property
    def pose(self) -> Floats:
        return self.fit.trials.poses[0]

    def similarity(self, view: int | None = None) -> float:
        """The patches' mean correlation, over the most that the frames' noise allows. It ends at 1."""
        correlations, patches = self.fit.likeness.correlations[0], self.level.patches
        counts = np.isfinite(correlations) & (view is None or patches.places[0] == view)
        if not counts.any():
            return 0.0
        most = math.sqrt(max(patches.signal_shares[counts].mean(), _LEAST_SIGNAL_SHARE))
        return float(np.clip(correlations[counts].mean() / most, 0, 1))

    @property
    def fault(self) -> str | None:
        """Why it is not to be trusted."""
        count = np.isfinite(self.fit.likeness.correlations[0]).sum()
        if count < _LEAST_PATCHES:
            return TOO_LITTLE
        # The fewer the patches, the better they can fit by chance.
        least = min(_UNLIKE + _CHANCE / math.sqrt(count), _SURE)
        each = [*map(self.similarity, np.unique(self.level.patches.places[0]))]
        if (similarity := self.similarity()) < _UNLIKE:
            return UNLIKE
        if min(each) < _LEAST_VIEW_SHARE * max(each) or self.discord_mm > _MOST_DISCORD_MM:
            return DISAGREEING
        if similarity < least:
            return WEAK
        if self.rival_share > _MOST_RIVAL_SHARE:
            return AMBIGUOUS
        return None if self.fit.has_converged[0] else UNCONVERGED


@dataclass(frozen=True)
class Matcher:
    pyramid: Pyramid
    rotates: bool

    def model_at(self, pose: Floats, rotates: bool = True) -> RigidModel:
        mm_per_deg, center_mm = math.radians(self.pyramid.side_mm / 3), self.pyramid.center_mm(pose[None])[0]
        return RigidModel(
            center_mm, np.repeat([1, mm_per_deg], 3), np.repeat([True, self.rotates and rotates], 3)
        )

    def whole(self, pose: Floats, reach_mm: float, reach_deg: float) -> Match:
        pyramid, levels = self.pyramid, self.pyramid.levels
        count = _FAR_GUESSES if reach_deg or reach_mm > NEAR_MM else _NEAR_GUESSES
        found = guesses(pyramid, levels[0], pose, reach_mm, reach_deg, count)
        poses, rival_share = np.concatenate([pose[None], found]), 0.0
        for place, level in enumerate([*levels, *levels[: len(levels) == 1]]):
            # An object that is much smaller than the frames leaves most of them empty.
            level = level.within(pyramid.shadow(level, poses))
            if place < min(2, len(levels) - 1):
                level = level.of_views(most_different(pyramid.beams))
            model, is_last = self.model_at(poses[0]), place >= max(len(levels) - 1, 1)
            softness, tolerance_px = (
                SOFTNESS if place else _FIRST_SOFTNESS,
                LAST_TOLERANCE_PX if is_last else TOLERANCE_PX,
            )
            fit = ascend(
                model, level, Trials(poses, np.zeros((len(poses), 0))), softness, tolerance_px, MOST_STEPS
            )
            fit = fit.taken(self._distinct(level, fit.trials.poses, fit.likeness.score))
            poses, scores = fit.trials.poses, fit.likeness.score
            if place == 1:
                poses, rival_share = poses[:1], _rival_share(scores)
        return Match(model, fit.taken([0]), level, covariance(model, level, fit.likeness), rival_share)

    def part(self, whole: Match, region: Region) -> Match:
        pyramid, pose = self.pyramid, whole.pose
        levels = [one for one in pyramid.levels if _patches_in(region(one, pose)) >= _LEAST_REGION_PATCHES]
        first, *finer = levels[-3:] or pyramid.levels[-1:]
        pixels = region(first, pose)
        lengths_px = [np.count_nonzero(pixels.any(axis=axis), axis=1).max() for axis in (1, 2)]
        model = self.model_at(pose, max(lengths_px) * first.pixel_mm >= _LEAST_TURNING_MM)

        def refined(level: Level, pose: Floats, tolerance_px: float) -> tuple[Level, Fit]:
            level = level.within(region(level, pose))
            return level, ascend(
                model, level, Trials(pose[None], np.zeros((1, 0))), SOFTNESS, tolerance_px, MOST_STEPS
            )

        found = guesses(pyramid, first, pose, _REGION_REACH_MM, 0, _RIVALS - 1, pixels)
        tried = [refined(first, one, TOLERANCE_PX) for one in (pose, *found)]
        # Each has its own patches, so their scores are compared as means.
        scores = np.array([fit.likeness.score[0] / max(len(level.patches), 1) for level, fit in tried])
        order = self._distinct(first, np.concatenate([fit.trials.poses for _, fit in tried]), scores)
        level, fit = tried[order[0]]
        for own in finer or [first]:
            is_last = own is pyramid.levels[-1]
            level, fit = refined(own, fit.trials.poses[0], LAST_TOLERANCE_PX if is_last else TOLERANCE_PX)
        is_held = np.outer(~model.is_free, ~model.is_free)
        spread = np.where(is_held, whole.covariance, covariance(model, level, fit.likeness))
        return Match(model, fit, level, spread, _rival_share(scores[order]))

    def cross_checked(self, match: Match) -> Match:
        """A compromise between views can look like a good match, so each is also matched alone from there."""
        level, model, moves = match.level, match.model, []
        if match.fault or len(level.views) < 2:
            return match
        if len(level.patches) > _FEW_PATCHES:
            frames, views = binned(level.frames, level.views, 2)
            level = Level(
                self.pyramid.renderer.coarsened(2 * level.pixel_mm), views, frames, 2 * level.pixel_mm
            )
        for view in most_different(self.pyramid.beams):
            own = level.of_views([view])
            own = own.within(np.isfinite(own.frames))
            if len(own.patches) < 2 * _LEAST_REGION_PATCHES:
                continue
            fit = ascend(model, own, match.fit.trials, SOFTNESS, TOLERANCE_PX, MOST_STEPS)
            move = np.concatenate(
                pose_parameters(np.linalg.inv(match.pose) @ fit.trials.poses[0], model.center_mm)
            )
            is_clear = move**2 > _CLEAR_ERRORS**2 * covariance(model, own, fit.likeness).diagonal()
            if is_clear.any():
                gain = fit.likeness.score[0] / model.likeness(own, match.fit.trials, SOFTNESS).score[0]
                moves += [move * is_clear] * bool(gain > _CLEAR_GAIN)
        if not moves:
            return match
        spread, discord_mm = (
            np.transpose(moves) @ moves / len(moves),
            np.linalg.norm(moves * model.mm_per_unit, axis=1).max(),
        )
        return match._replace(covariance=match.covariance + spread, discord_mm=float(discord_mm))

    def _distinct(self, level: Level, poses: Floats, scores: Floats) -> list[int]:
        """The best few trials that differ in their images, best first."""
        order, renderer = np.argsort(-scores, kind="stable").tolist(), level.renderer
        points_mm = (
            self.pyramid.center_mm(poses[order[:1]])
            + np.vstack([np.eye(3), -np.eye(3)]) * self.pyramid.side_mm / 4
        )
        pixels = level.views.project(
            moved_points_mm(poses, np.tile(points_mm, (len(poses), 1, 1))), renderer.setup
        )
        kept = order[:1]
        for place in order[1:]:
            gaps_px = np.linalg.norm(pixels[:, kept] - pixels[:, [place]], axis=-1).mean(axis=2).max(axis=0)
            if (
                len(kept) < _RIVALS
                and gaps_px.min() > _SAME_PX
                and scores[place] > _LEAST_RIVAL_SHARE * scores[order[0]]
            ):
                kept.append(place)
        return kept


def _rival_share(scores: Floats) -> float:
    return float(scores[1] / scores[0]) if len(scores) > 1 else 0.0


def _patches_in(pixels: NDArray[np.bool_]) -> float:
    return np.count_nonzero(pixels) / PATCH_PX**2
