"""Gauss-Newton steps that raise the likeness, for several trials at once."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from drrsim.arguments import Floats
from drrsim.geometry import rigid_pose
from drrsim.registration.levels import Level
from drrsim.registration.similarity import Images, Likeness

RIGID = 6
# A patch's score counts one observation where it has dozens of pixels, so a prior is weakened likewise.
PRIOR_WEIGHT = 1 / 32
# In pixels: how far a step may move the image, and one that is short enough to stop at.
_LONGEST_STEP_PX = 2.5
# Of the mean curvature. It holds still what the frames cannot see.
_DAMPING = 1e-6
# The standard error that is given for such a direction.
_UNSEEN_MM = 1000.0
_BLOCKS = 4


class Trials(NamedTuple):
    poses: Floats
    """`[K, 4, 4]`."""
    weights: Floats
    """`[K, M]`, of whatever else moves."""

    def taken(self, which: NDArray[np.intp]) -> "Trials":
        return Trials(self.poses[which], self.weights[which])


@dataclass(frozen=True)
class RigidModel:
    """What the parameters do. The first six shift the CT in mm, and turn it about `center_mm` in degrees."""

    center_mm: Floats
    mm_per_unit: Floats
    """`[P]`: about how far each parameter moves the anatomy."""
    is_free: NDArray[np.bool_]
    """`[P]`."""

    def images(self, level: Level, trials: Trials) -> tuple[Images, Images]:
        """`[K, N, H, W]` and their Jacobians `[K, N, P, H, W]`."""
        renderer, count = level.renderer, len(level.views)
        views, poses = (
            level.views[np.tile(np.arange(count), len(trials.poses))],
            trials.poses.repeat(count, 0),
        )
        drrs, jacobians = map(
            renderer.backend.to_numpy, renderer.pose_jacobian(views, pose=poses, center_mm=self.center_mm)
        )
        return drrs.reshape(-1, count, *views.shape), jacobians.reshape(-1, count, RIGID, *views.shape)

    def likeness(self, level: Level, trials: Trials, softness: float) -> Likeness:
        return level.patches.likeness(*self.images(level, trials), softness)

    def prior_curvature(self) -> Floats:
        """`[P]`: the part of the curvature that comes from no frame."""
        return np.zeros(len(self.is_free))

    def moved(self, trials: Trials, steps: Floats) -> Trials:
        poses = trials.poses @ rigid_pose(steps[:, :3], steps[:, 3:RIGID], self.center_mm)
        return Trials(poses, trials.weights + steps[:, RIGID:])

    def inverse(self, curvature: Floats) -> tuple[Floats, Floats]:
        """The damped inverse of `[K, P, P]` among the free parameters, and each one's damping `[K, P]`."""
        per_mm = self.is_free / self.mm_per_unit
        scaled = curvature * np.outer(per_mm, per_mm)
        damping = _DAMPING * scaled.diagonal(0, 1, 2).mean(axis=1, keepdims=True) + 1e-12
        inverse = np.linalg.inv(scaled + damping[..., None] * np.eye(len(per_mm)))
        return inverse * np.outer(per_mm, per_mm), damping * self.mm_per_unit


class Fit(NamedTuple):
    trials: Trials
    likeness: Likeness
    """From before the last step, if that was too short to count."""
    has_converged: NDArray[np.bool_]

    def taken(self, which: list[int]) -> "Fit":
        likeness = Likeness(*(part[which] for part in self.likeness))
        return Fit(self.trials.taken(np.array(which)), likeness, self.has_converged[which])


def ascend(
    model: RigidModel, level: Level, trials: Trials, softness: float, tolerance_px: float, most_steps: int
) -> Fit:
    """A step that lowers the score is taken back, and a shorter one is tried."""
    trials = Trials(trials.poses.copy(), trials.weights.copy())
    best = model.likeness(level, trials, softness)
    reach_px, is_done = np.full(len(trials.poses), _LONGEST_STEP_PX), np.zeros(len(trials.poses), bool)
    for taken in range(most_steps + 1):
        own = np.flatnonzero(~is_done)
        steps = (model.inverse(best.curvature[own])[0] @ best.gradients[own].sum(axis=1)[..., None])[..., 0]
        lengths_px = _lengths_mm(model, steps, best.curvature[own]) / level.pixel_mm
        steps *= np.minimum(reach_px[own] / (lengths_px + 1e-12), 1)[:, None]
        lengths_px = np.minimum(lengths_px, reach_px[own])
        tried = model.moved(trials.taken(own), steps)
        is_kept = is_done[own] = lengths_px < tolerance_px
        if taken < most_steps and (open_ := np.flatnonzero(~is_kept)).size:
            found = model.likeness(level, tried.taken(open_), softness)
            is_better = is_kept[open_] = found.score > best.score[own[open_]]
            for kept, new in zip(best, found, strict=True):
                kept[own[open_[is_better]]] = new[is_better]
            reach_px[own] = np.where(is_kept, np.minimum(2 * reach_px[own], _LONGEST_STEP_PX), lengths_px / 3)
        for kept, new in zip(trials, tried, strict=True):
            kept[own[is_kept]] = new[is_kept]
        if is_done.all():
            break
    return Fit(trials, best, is_done)


def _lengths_mm(model: RigidModel, steps: Floats, curvature: Floats) -> Floats:
    """How far steps move the images. One along a lone beam hardly does, and so may be longer."""
    stiffest = (curvature.diagonal(0, 1, 2) / model.mm_per_unit**2).max(axis=1) + 1e-12
    seen_mm = np.sqrt(np.abs(np.vecdot(steps, (curvature @ steps[..., None])[..., 0])) / stiffest)
    return np.maximum(seen_mm, np.linalg.norm(steps * model.mm_per_unit, axis=1) / 3)


def covariance(model: RigidModel, level: Level, likeness: Likeness) -> Floats:
    """`[P, P]` of the first trial, from how much its patches disagree.

    What a DRR lacks, such as a breath, pulls neighbouring patches alike. So blocks of them are compared too.
    """
    (inverse,), (damping,) = model.inverse(likeness.curvature[:1])
    view, *places = level.patches.places
    down, across = (_BLOCKS * place // (place.max(initial=0) + 1) for place in places)
    blocks = np.zeros((len(level.views), _BLOCKS, _BLOCKS, len(inverse)))
    np.add.at(blocks, (view, down, across), likeness.gradients[0])
    gradients = np.concatenate([likeness.gradients[0], blocks.reshape(-1, len(inverse))])
    unseen = (damping * _UNSEEN_MM) ** 2 + model.prior_curvature() * PRIOR_WEIGHT
    return inverse @ (gradients.T @ gradients + np.diag(unseen)) @ inverse
