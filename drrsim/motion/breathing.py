"""A breathing patient, as a source of displacement fields for the renderer."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from drrsim.anatomy import Patient, Volume
from drrsim.arguments import Floats, finite
from drrsim.engine.deformation import Deformation, FieldBasis, Shrinkage
from drrsim.engine.fields import refuse_folding
from drrsim.engine.locator import Locator
from drrsim.errors import InputError
from drrsim.motion.baseline import mobility
from drrsim.motion.course import Course
from drrsim.motion.cycle import Cycle
from drrsim.motion.heartbeat import heartbeat_field
from drrsim.motion.hybrid import HybridDraws
from drrsim.motion.regions import body_mask
from drrsim.motion.single_ct import single_ct_model
from drrsim.motion.timeline import Signal

Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]

_TOLERANCE_MM = 0.05
_ROUNDS = 12
_BLOCK_FRAMES = 512
# The path passes from one branch of the cycle to the other over this time, so that it never jumps.
_TURN_S = 0.6
_MAX_SHIFT_MM = 50


class Breathing:
    """Render its fields with a `Renderer` of the same patient. A single CT needs no `patient.motion`."""

    def __init__(self, patient: Patient) -> None:
        if not isinstance(patient, Patient):
            raise InputError(f"Breathing takes a drrsim.Patient, not {type(patient).__name__}")
        if patient.motion is None and len(patient.phases) > 1:
            raise InputError("this 4D-CT has no motion model yet; make one with drrsim.motion.build")
        self.patient = patient
        self.model = patient.motion or single_ct_model(patient)
        self._bases: dict[tuple[int, bool], FieldBasis] = {}

    @property
    def path_mm(self) -> Floats:
        """The target's centroid in each phase, `[phases, 3]`. With no target, the point that moves most."""
        return self._cycle.path_mm

    @property
    def middle_mm(self) -> Floats:
        """The middle of the path's range, from which a signal is measured."""
        return (self.path_mm.min(axis=0) + self.path_mm.max(axis=0)) / 2

    @property
    def amplitude_mm(self) -> float:
        """The path's range along the superior axis."""
        return float(np.ptp(self.path_mm[:, 2]))

    def hybrid(
        self,
        seed: int,
        index: int = 0,
        *,
        points: tuple[int, int] = (20, 60),
        max_shift_mm: float = 30,
        smoothing_mm: float = 0,
        weights: ArrayLike | None = None,
    ) -> Deformation:
        """Random deformation number `index`: w₁ × a blend of two phases + w₂ × a thin-plate spline.

        The spline has `points[0]` to `points[1]` control points, each moved by up to `max_shift_mm`.
        `weights` fixes (w₁, w₂), which are otherwise uniform in 0 … 1. One that nearly folds is redrawn.
        """
        return self._hybrids.draw(seed, index, points, max_shift_mm, smoothing_mm, weights)

    def follow(
        self,
        signal: Signal,
        *,
        baseline_mm: ArrayLike = (0, 0, 0),
        shrinkage: float = 0,
        heartbeat_mm: float = 0,
        heart_rate_bpm: float = 70,
    ) -> Course:
        """One field for each sample, which puts the target at `middle_mm` + the signal + `baseline_mm`.

        Under a signal of one dimension, the model decides the other two. `baseline_mm` is one LPS shift, or
        one for each sample. `shrinkage` is the share of its volume that the target has lost. The heart's
        wall moves by `heartbeat_mm`, and may jog the target off the signal.
        """
        if not isinstance(signal, Signal):
            raise InputError(f"follow takes a drrsim.motion.Signal, not {type(signal).__name__}")
        baseline = finite("baseline_mm", baseline_mm)
        if baseline.shape not in ((3,), (len(signal), 3)):
            raise InputError(
                f"baseline_mm must be 3 numbers or [{len(signal)}, 3], not of shape {baseline.shape}"
            )
        beats_mm = _beats_mm(signal.time_s, heartbeat_mm, heart_rate_bpm)
        shrinking = self._shrinkage(shrinkage)

        cycle, inhaling = self._cycle, _inhaling_share(signal)
        goals_mm = self.middle_mm[2] + signal.superior_mm
        levels_mm, shifts_mm = cycle.reached(goals_mm), np.zeros((len(signal), 3))

        def course(frames: Indices | slice, shrinkage: Shrinkage | None) -> Course:
            shares = cycle.shares(levels_mm[frames], inhaling[frames])
            return Course(self._basis(), shares, shifts_mm[frames], shrinkage, range(len(shares)))

        def deepen(frames: Indices, found_mm: Floats) -> Flags:
            before_mm = levels_mm[frames]
            wanted_mm = cycle.reached(before_mm + goals_mm[frames] - found_mm[:, 2])
            is_off = np.abs(wanted_mm - before_mm) > _TOLERANCE_MM
            levels_mm[frames[is_off]] = wanted_mm[is_off]
            return is_off

        # First the breath does what it can. A local shift then adds the rest.
        breathed_mm, _ = self._settle(np.arange(len(signal)), lambda frames: course(frames, None), deepen)
        wanted_mm = np.column_stack([breathed_mm[:, :2], goals_mm])
        if signal.position_mm.ndim == 2:
            wanted_mm = self.middle_mm + signal.position_mm
        wanted_mm += baseline

        def shift(frames: Indices, found_mm: Floats) -> Flags:
            misses_mm = wanted_mm[frames] - found_mm
            is_off = np.abs(misses_mm).max(axis=1) > _TOLERANCE_MM
            if is_off.any():
                moved_mm = shifts_mm[frames] + misses_mm / self._target_mobility
                shifts_mm[frames[is_off]] = moved_mm[is_off].clip(-_MAX_SHIFT_MM, _MAX_SHIFT_MM)
            return is_off

        is_off = shift(np.arange(len(signal)), breathed_mm) | (shrinking is not None)
        if self.patient.target is not None:
            _, lost = self._settle(np.flatnonzero(is_off), lambda frames: course(frames, shrinking), shift)
        else:
            lost = np.zeros(0, int)
        travel = f"the target travels {self.amplitude_mm:.1f} mm in the model"
        advice = f"{travel}, so weaken the signal or the baseline shift"
        if lost.size:
            raise InputError(f"the target cannot reach its place at {signal.time_s[lost[0]]:g} s: {advice}")

        found = course(slice(None), shrinking)
        if beats_mm.any():
            found = replace(found, basis=self._basis(True), shares=np.column_stack([found.shares, beats_mm]))
            advice += ", or the heartbeat"
        for frame in found.riskiest(np.column_stack([levels_mm, 2 * inhaling, shifts_mm, beats_mm])):
            refuse_folding(f"the motion at {signal.time_s[frame]:g} s", found[frame].survey, advice)
        return found

    def _settle(
        self,
        frames: Indices,
        course_of: Callable[[Indices], Course],
        correct: Callable[[Indices, Floats], Flags],
    ) -> tuple[Floats, Indices]:
        """Corrects frames until `correct` finds none off. Returns their centroids, and those still off."""
        centroids_mm, unsettled = np.empty((len(frames), 3)), [frames[:0]]
        for start in range(0, len(frames), _BLOCK_FRAMES):
            block = np.arange(start, min(start + _BLOCK_FRAMES, len(frames)))
            for _ in range(_ROUNDS):
                if block.size:
                    centroids_mm[block] = self._locator.find(list(course_of(frames[block])))[0]
                    block = block[correct(frames[block], centroids_mm[block])]
            unsettled.append(frames[block])
        return centroids_mm, np.concatenate(unsettled)

    @cached_property
    def _locator(self) -> Locator:
        if self.patient.target is not None:
            return Locator(self.patient.target)
        grid = self.model.fields[0]
        travel_mm = np.ptp([field.array[..., 2] for field in self.model.fields], axis=0)
        node = np.unravel_index(travel_mm.argmax(), grid.shape)
        return Locator(Volume(np.ones((1, 1, 1)), grid.spacing, grid.to_lps(node[::-1]), grid.direction))

    @cached_property
    def _cycle(self) -> Cycle:
        return Cycle(self.model.fields, self._locator)

    @cached_property
    def _hybrids(self) -> HybridDraws:
        return HybridDraws(self.model, FieldBasis(self.model.fields), body_mask(self.patient.ct))

    @cached_property
    def _mobility(self) -> Volume:
        return self.model.mobility or mobility(self.patient, self.model.fields[0])

    @cached_property
    def _target_mobility(self) -> float:
        """How far the target goes for each mm of shift."""
        if self.patient.target is None:
            return 1.0
        basis = FieldBasis([self._mobility])
        shifted = [Deformation(basis, sign * np.eye(3)[[axis]]) for sign in (-1, 1) for axis in range(3)]
        ahead_mm, behind_mm = self._locator.find(shifted)[0].reshape(2, 3, 3)
        return max(float(np.trace(ahead_mm - behind_mm)) / 6, 0.1)

    def _basis(self, beats: bool = False) -> FieldBasis:
        fields = self._cycle.fields
        if (len(fields), beats) not in self._bases:
            heart = [self.model.heartbeat or heartbeat_field(self.patient, fields[0])] if beats else []
            self._bases = {key: basis for key, basis in self._bases.items() if key[0] == len(fields)}
            self._bases[len(fields), beats] = FieldBasis([*fields, *heart, self._mobility])
        return self._bases[len(fields), beats]

    def _shrinkage(self, lost_share: float) -> Shrinkage | None:
        if not 0 <= finite("shrinkage", lost_share, ()) <= 0.9:
            raise InputError(f"shrinkage is the share of the volume lost, from 0 to 0.9, not {lost_share}")
        if not lost_share:
            return None
        if self.patient.target is None:
            raise InputError("shrinkage needs a patient with a target")
        mask, scale = self.patient.target.cropped(), float(np.cbrt(1 - lost_share))
        center_mm = mask.centroid_mm()
        offsets_mm = mask.to_lps(np.argwhere(mask.array > 0)[:, ::-1]) - center_mm
        # Every node that the target's voxels read must lie where the stretch is even.
        radius_mm = np.linalg.norm(offsets_mm, axis=1).max() + self.model.fields[0].spacing.max() / scale
        return Shrinkage(
            center_mm, radius_mm, radius_mm * scale + max(3 * radius_mm * (1 - scale), 12), scale
        )


def _inhaling_share(signal: Signal) -> Floats:
    """The share of the `_TURN_S` around each sample that is spent inhaling."""
    first_s, last_s = signal.time_s[0] - _TURN_S, signal.time_s[-1] + _TURN_S
    edges_s = np.concatenate([[first_s], signal.turns_s.clip(first_s, last_s), [last_s]])
    inhaled_s = np.concatenate([[0], np.cumsum(np.diff(edges_s) * (np.arange(len(edges_s) - 1) % 2))])
    before_s, after_s = (np.interp(signal.time_s + way * _TURN_S / 2, edges_s, inhaled_s) for way in (-1, 1))
    return np.round((after_s - before_s) / _TURN_S, 5)


def _beats_mm(time_s: Floats, heartbeat_mm: float, rate_bpm: float) -> Floats:
    if not 0 <= finite("heartbeat_mm", heartbeat_mm, ()) <= 10:
        raise InputError(f"heartbeat_mm must be from 0 to 10, not {heartbeat_mm}")
    if not 20 <= finite("heart_rate_bpm", rate_bpm, ()) <= 250:
        raise InputError(f"heart_rate_bpm must be from 20 to 250, not {rate_bpm}")
    # Systole takes about a third of a beat.
    return heartbeat_mm * np.sin(np.pi * time_s * rate_bpm / 60) ** 4
