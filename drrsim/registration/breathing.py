"""`fit_motion`: a motion model's weights, a baseline shift and the pose, from the frames of one instant."""

from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from drrsim.anatomy import Patient, Volume
from drrsim.arguments import Floats, whole
from drrsim.engine import Renderer
from drrsim.engine.deformation import Deformation, Deformations, FieldBasis
from drrsim.errors import InputError
from drrsim.geometry import Views, rigid_pose
from drrsim.geometry.transforms import moved_points_mm
from drrsim.io.atomic import reserved
from drrsim.io.paths import PathName
from drrsim.motion import Breathing
from drrsim.motion.warping import warped
from drrsim.registration.frames import Shots, open_shots
from drrsim.registration.levels import Level
from drrsim.registration.matching import LAST_TOLERANCE_PX, MOST_STEPS, SOFTNESS, TOLERANCE_PX, Match, Matcher
from drrsim.registration.results import Registration, described, result_files
from drrsim.registration.rigid import best_match, explained, first_guess, pose_files, pyramid_of, search_reach
from drrsim.registration.similarity import Images, Likeness
from drrsim.registration.solver import PRIOR_WEIGHT, RIGID, RigidModel, Trials, ascend, covariance

# With the mean field and a shift, the kernel has terms for this many.
MAX_MODES = 3
# A mode that moves tissue less than this share of the first is left out.
_LEAST_MODE_SHARE = 0.05
# The prior's standard deviations: of a mode, in those of its phases, and of the baseline.
_MODE_SPREADS, _BASELINE_SD_MM = 3.0, 10.0
# The first mode starts from each of these shares of its greatest value among the phases.
_FIRST_DEPTHS = (-1.5, -0.75, 0, 0.75, 1.5)
_KEPT_TRIALS = 3
_NUDGE_PX = 0.25
FOLDING = "the breath that fits best folds tissue, so the frames show more motion than the model can make"


class BreathSpace:
    """The mean of a model's phases, plus their principal modes, plus a baseline shift.

    A mode's weight is the farthest that it moves any tissue, in mm, and rises towards inhale.
    """

    def __init__(self, breathing: Breathing, most_modes: int) -> None:
        fields, self._space = breathing.model.fields, breathing.surrogate.space
        self.rest_mm = self._space.locator.mask.centroid_mm()
        phases = np.stack([one.array.ravel() for one in fields]).astype(np.float32)
        mean = phases.mean(axis=0)
        phases -= mean
        powers, mixes = np.linalg.eigh(np.einsum("ik,jk->ij", phases, phases, dtype=float))
        if not powers[-1] > 0:
            raise InputError("this motion model does not move")
        count = min(most_modes, int(np.count_nonzero(powers > _LEAST_MODE_SHARE**2 * powers[-1])))
        mixes = mixes[:, ::-1][:, :count].T
        heights_mm = breathing.path_mm[:, 2] - breathing.path_mm[:, 2].mean()
        mixes *= np.where(mixes @ heights_mm > 0, -1, 1)[:, None]
        modes = np.einsum("ij,jk->ik", mixes.astype(np.float32), phases).reshape(count, -1, 3)
        sizes_mm = np.sqrt(np.vecdot(modes, modes).max(axis=1))
        self.phases_per_mm: Floats = mixes / sizes_mm[:, None]
        """`[modes, phases]`: how much of each phase's field a mode adds."""
        self.of_phases_mm: Floats = mixes * sizes_mm[:, None]
        """`[modes, phases]`: each mode's weight in each phase."""
        volumes = [
            fields[0].with_array(one.reshape(fields[0].array.shape))
            for one in (mean, *modes / sizes_mm[:, None, None])
        ]
        self._basis, self.modes = FieldBasis([*volumes, *self._space.shifter.planes]), count

    def fields(self, weights: Floats) -> Deformations:
        """For `[K, modes + 3]`, of which the last three are the baseline in LPS."""
        planes = np.zeros((len(weights), self._basis.plane_count, 3))
        for axis in range(3):
            planes[:, axis:-2:3, axis] = np.column_stack([np.ones(len(weights)), weights[:, : self.modes]])
        planes[:, -2:] = self._space.shifter.weights(weights[:, self.modes :] @ self._space.axes_from_lps.T)
        return Deformations.blended(self._basis, planes)

    def centroids_mm(self, fields: Deformations) -> Floats:
        return self._space.locator.centroids_mm(fields)


_SPACES: WeakKeyDictionary[Breathing, dict[int, BreathSpace]] = WeakKeyDictionary()


@dataclass(frozen=True)
class BreathingModel(RigidModel):
    """After the pose come the weights of a `BreathSpace`."""

    space: BreathSpace
    prior_sd: Floats
    """`[P]`."""

    def images(self, level: Level, trials: Trials) -> tuple[Images, Images]:
        """By differences, since a few more images cost less than one pass that gives a field's gradient."""
        renderer, views, count = level.renderer, level.views, len(trials.poses)
        free = np.flatnonzero(self.is_free)
        nudges = _NUDGE_PX * level.pixel_mm / self.mm_per_unit[free]
        steps = np.zeros((1 + len(free), len(self.is_free)))
        steps[1 + np.arange(len(free)), free] = nudges
        each = self.moved(trials.taken(np.arange(count).repeat(len(steps))), np.tile(steps, (count, 1)))
        # Poses share their trial's field, which is then evaluated once.
        is_new = np.tile(np.append(True, free >= RIGID), count)
        fields = self.space.fields(each.weights[is_new])[is_new.cumsum() - 1].repeated(len(views))
        every = views[np.tile(np.arange(len(views)), len(each.poses))]
        drrs = renderer.backend.to_numpy(
            renderer.project(every, fields, pose=each.poses.repeat(len(views), axis=0))
        )
        drrs = drrs.reshape(count, len(steps), len(views), *views.shape).swapaxes(1, 2)
        jacobians = np.zeros((count, len(views), len(self.is_free), *views.shape), np.float32)
        jacobians[:, :, free] = (drrs[:, :, 1:] - drrs[:, :, :1]) / nudges[:, None, None].astype(np.float32)
        return drrs[:, :, 0], jacobians

    def likeness(self, level: Level, trials: Trials, softness: float) -> Likeness:
        """With the prior, which holds what the frames hardly show."""
        score, gradients, curvature, correlations = super().likeness(level, trials, softness)
        offsets, pull = np.pad(trials.weights, ((0, 0), (RIGID, 0))), self.prior_curvature()
        gradients -= (offsets * pull / max(gradients.shape[1], 1))[:, None]
        return Likeness(score - offsets**2 @ pull / 2, gradients, curvature + np.diag(pull), correlations)

    def prior_curvature(self) -> Floats:
        return PRIOR_WEIGHT / self.prior_sd**2


@dataclass(frozen=True, eq=False)
class MotionFit(Registration):
    """What `drrsim.fit_motion` finds: a `Registration`, with the breath that goes with its pose.

    Attributes:
        weights_mm: `[modes]`: the weight of each principal mode of the model's phases about their mean, as
            the farthest that it moves any tissue. The first rises towards inhale.
        phase_weights: `[phases]`: the same as a share of each phase's field. They add up to 1.
        inhale: The first mode on the model's own scale: 0 at its exhale, and 1 at its inhale.
        baseline_mm: `[3]`: the further shift of the target and the inside of the chest, in the CT's LPS.
        target_mm: `[3]`: the target's centroid after the breath and the pose, or None without a target.
        displacement: The field, for `Renderer.project` together with `pose`.

    Example:
        >>> patient = drrsim.phantoms.thorax(spacing_mm=4)
        >>> fit = drrsim.fit_motion(patient, drrsim.simulate(patient, size_px=128, duration_s=1))
        >>> fit.deformed_ct().shape == patient.ct.shape
        True
    """

    weights_mm: Floats
    phase_weights: Floats
    inhale: float
    baseline_mm: Floats
    target_mm: Floats | None
    displacement: Deformation = field(repr=False)
    _ct: Volume = field(repr=False)

    def deformed_ct(self) -> Volume:
        """Make the CT of that instant.

        Returns:
            The CT under `displacement`, on its own grid, in HU. The pose is not applied.
        """
        return warped(self._ct, self.displacement, self._ct)


def fit_motion(
    patient: Patient | Breathing,
    images: Any,
    views: Views | None = None,
    pose: ArrayLike | PathName | Registration | None = None,
    *,
    renderer: Renderer | None = None,
    fits_pose: bool = True,
    fits_baseline: bool = True,
    modes: int = 2,
    frame: int | None = None,
    output: PathName | None = None,
    overwrite: bool = False,
    **recorded: Any,
) -> MotionFit:
    """Find the state of breathing that X-rays of one instant show. Nothing is trained.

    Args:
        patient: A `Patient` with a motion model, or a single CT. To fit many frames, keep its `Breathing`.
        images: As for `drrsim.register`.
        views: Those of an array.
        pose: A first guess of the pose, or the pose itself without `fits_pose`.
        renderer: A `Renderer` of that patient, on any backend. By default one is made.
        fits_pose: Whether to fit the set-up error too.
        fits_baseline: Whether to fit a shift of the target against the bones.
        modes: The most principal modes of the model's phases to fit, from 1 to 3.
        frame: The time step of a sequence. By default the first.
        output: A JSON file to save the result to, with the overlay beside it.
        overwrite: Whether `output` may replace earlier files.
        **recorded: The options of `drrsim.register` for files, such as `imager`, `gantry_deg` and `profile`.

    Returns:
        The weights, the baseline, the target's place and the field, with all that `register` gives.

    Example:
        >>> patient = drrsim.phantoms.thorax(spacing_mm=4)
        >>> sequence = drrsim.simulate(patient, size_px=128, duration_s=2, fps=1)
        >>> fit = drrsim.fit_motion(patient, sequence, frame=1)
        >>> bool(np.linalg.norm(fit.target_mm - sequence.target_mm[1]) < 1)
        True
    """
    files = [] if output is None else result_files(output, overwrite)
    modes, first_pose = whole("modes", modes, 1, MAX_MODES), first_guess(pose)
    breathing = patient if isinstance(patient, Breathing) else Breathing(patient)
    renderer = Renderer(breathing.patient) if renderer is None else renderer
    if not isinstance(renderer, Renderer) or not renderer.ct.shares_grid(breathing.patient.ct):
        raise InputError("`renderer=` must be a Renderer of the same patient")
    is_array = views is not None or hasattr(images, "line_integral")
    step = frame if is_array else whole("`frame=`", frame or 0, -(2**31), 2**31)
    shots = open_shots(images, views, renderer.setup, step, **recorded)
    shots = shots._replace(inputs=[*shots.inputs, *pose_files(pose)])
    with reserved(files, shots.inputs):
        reach = search_reach(pose, None, None, True) if fits_pose else None
        result = _fitted(breathing, modes, renderer, shots, first_pose, reach, bool(fits_baseline))
        if output is not None:
            result.save(output, overwrite=overwrite)
    return result


def _fitted(
    breathing: Breathing,
    modes: int,
    renderer: Renderer,
    shots: Shots,
    first_pose: Floats,
    reach: tuple[float, float] | None,
    fits_baseline: bool,
) -> MotionFit:
    """Without a `reach`, the pose is held."""
    spaces = _SPACES.setdefault(breathing, {})
    space = spaces.get(modes) or spaces.setdefault(modes, BreathSpace(breathing, modes))

    pyramid = pyramid_of(renderer, shots, first_pose)
    matcher = Matcher(pyramid, True)
    start = best_match(matcher, first_pose, reach, None).pose if reach else first_pose
    rigid = matcher.model_at(start)
    model = BreathingModel(
        rigid.center_mm,
        np.concatenate([rigid.mm_per_unit, np.full(space.modes + 3, 0.5)]),
        np.repeat([bool(reach), True, fits_baseline], [RIGID, space.modes, 3]),
        space,
        np.concatenate(
            [[np.inf] * RIGID, _MODE_SPREADS * space.of_phases_mm.std(axis=1), [_BASELINE_SD_MM] * 3]
        ),
    )
    weights = np.zeros((len(_FIRST_DEPTHS), space.modes + 3))
    weights[:, 0] = np.multiply(_FIRST_DEPTHS, np.abs(space.of_phases_mm[0]).max())
    poses = np.tile(start, (len(weights), 1, 1))
    if reach:
        # The rigid match may have followed the bones, or else what breathes.
        moves_mm = space.centroids_mm(space.fields(weights)) - space.rest_mm
        poses, weights = np.concatenate([poses, start @ rigid_pose(-moves_mm)]), np.tile(weights, (2, 1))
    trials = Trials(poses, weights)
    # Coarse pixels cannot tell a baseline from a breath, so the depth of the breath is found first.
    depth_only = replace(model, is_free=model.is_free & (np.arange(len(model.is_free)) <= RIGID))
    for place, level in enumerate([pyramid.levels[0], *(pyramid.levels[1:] or pyramid.levels)]):
        tolerance_px = LAST_TOLERANCE_PX if place and level is pyramid.levels[-1] else TOLERANCE_PX
        level = level.within(pyramid.shadow(level, trials.poses))
        fit = ascend(model if place else depth_only, level, trials, SOFTNESS, tolerance_px, MOST_STEPS)
        trials = (
            fit := fit.taken(np.argsort(-fit.likeness.score)[: 1 if place else _KEPT_TRIALS].tolist())
        ).trials

    match = Match(model, fit, level, covariance(model, level, fit.likeness), 0)
    fields, (of_modes, baseline_mm) = space.fields(trials.weights), np.split(trials.weights[0], [space.modes])
    displacement, depths_mm = fields[0], space.of_phases_mm[0]
    reason = explained(match, renderer, shots, first_pose) or (
        None if displacement.field_stats.jacobian > 0 else FOLDING
    )
    has_target = breathing.patient.target is not None
    return MotionFit(
        **described(match, reason, shots, pyramid, first_pose, displacement),
        weights_mm=of_modes,
        phase_weights=1 / len(depths_mm) + of_modes @ space.phases_per_mm,
        inhale=float((of_modes[0] - depths_mm.min()) / np.ptp(depths_mm)),
        baseline_mm=baseline_mm,
        target_mm=moved_points_mm(trials.poses, space.centroids_mm(fields))[0] if has_target else None,
        displacement=displacement,
        _ct=breathing.patient.ct,
    )
