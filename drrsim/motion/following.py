"""Finding, for each sample of a signal, the deformation that puts the target there."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from drrsim.anatomy import Patient, Volume
from drrsim.arguments import Floats
from drrsim.engine.backends import CpuBackend
from drrsim.engine.deformation import FieldBasis, Shrinkage
from drrsim.engine.fields import refuse_folding
from drrsim.engine.locator import CENTROID, Locator
from drrsim.errors import InputError
from drrsim.motion.baseline import mobility
from drrsim.motion.contours import volume_ratio
from drrsim.motion.course import Course
from drrsim.motion.cycle import Cycle
from drrsim.motion.heartbeat import heartbeat_field
from drrsim.motion.model import MotionModel
from drrsim.motion.shifting import Shifter
from drrsim.motion.solid import ROOM_MM, SOLID_JACOBIAN, SolidTarget, Zone
from drrsim.motion.timeline import Signal
from drrsim.motion.warping import Trial, empty_grid, relaxed, unfolded

Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]

_TOLERANCE_MM = 0.05
_ROUNDS = 16
_BLOCK_FRAMES = 512
# The path passes from one branch of the cycle to the other over this time, so that it never jumps.
_TURN_S = 0.6
_MAX_SHIFT_MM = 50
_MAX_VOLUME_CHANGE = 0.05
# Within these, one frame vouches for all that are like it.
_SAFE_JACOBIAN, _SAFE_VOLUME_CHANGE = 0.25, 0.02


class Follower:
    def __init__(self, patient: Patient, model: MotionModel, host: CpuBackend) -> None:
        self._patient, self._model, self._host = patient, model, host
        self._solid = None if patient.target is None else SolidTarget(patient.target, model.fields[0], host)
        self._locator = self._solid.locator if self._solid else Locator(_most_mobile_node(model), host)
        self._cycle = Cycle(model.fields, self._locator, self._settled)
        self._bases: dict[tuple[int, bool, bool], FieldBasis] = {}
        self._safe_motions: set[bytes] = set()
        self.path_mm = self._cycle.path_mm
        self.middle_mm: Floats = (self.path_mm.min(axis=0) + self.path_mm.max(axis=0)) / 2

    def follow(
        self, signal: Signal, baseline_mm: Floats, shrinkage: Shrinkage | None, beats_mm: Floats
    ) -> Course:
        """The breath does what it can, and a local shift adds the rest."""
        inhaling, goals_mm = _inhaling_share(signal), self.middle_mm[2] + signal.superior_mm
        places = np.empty((len(signal), 3, 3))
        levels_mm = self._breathe(goals_mm, inhaling, places)
        wanted_mm = np.column_stack([places[:, CENTROID, :2], goals_mm])
        if signal.position_mm.ndim == 2:
            wanted_mm = self.middle_mm + signal.position_mm
        shares = self._cycle.shares(levels_mm, inhaling)
        shifts_mm, lost = self._shift(shares, shrinkage, places, wanted_mm + baseline_mm)

        travel = f"the target travels {np.ptp(self.path_mm[:, 2]):.1f} mm in the model"
        advice = f"{travel}, so weaken the signal or the baseline shift"
        if lost.size:
            raise InputError(f"the target cannot reach its place at {signal.time_s[lost[0]]:g} s: {advice}")
        if beats_mm.any():
            shares, advice = np.column_stack([shares, beats_mm]), f"{advice}, or the heartbeat"
        course = self._course(shares, shifts_mm, shrinkage)
        motions_mm = np.column_stack([levels_mm, 2 * inhaling, shifts_mm, beats_mm])
        volume_change = self._volume_gauge(course, beats_mm)

        def is_risky(frame: int) -> bool:
            return (
                course[frame].survey.jacobian < _SAFE_JACOBIAN or volume_change(frame) > _SAFE_VOLUME_CHANGE
            )

        for frame in course.riskiest(motions_mm, set() if shrinkage else self._safe_motions, is_risky):
            name = f"the motion at {signal.time_s[frame]:g} s"
            refuse_folding(name, course[frame].survey, advice)
            if (change := volume_change(frame)) > _MAX_VOLUME_CHANGE:
                raise InputError(f"{name} changes the target's volume by {100 * change:.1f} %; {advice}")
        # Unless the target has moved since, a renderer need not find it again.
        is_current = self._patient.target is not None and not beats_mm.any()
        return replace(course, places={self._locator.key: places}) if is_current else course

    def _volume_gauge(self, course: Course, beats_mm: Floats) -> Callable[[int], float]:
        """Gives the share by which a frame changes the target's volume, apart from any shrinkage.

        Only a target that is pushed beyond the zone in which it is solid has to be measured.
        """
        target, whole, pushes_mm = self._patient.target, replace(course, shrinkage=None), course.shifts_mm
        if target is None:
            return lambda frame: 0
        if beats_mm.any():
            pushes_mm = pushes_mm + np.outer(beats_mm, self._jog_mm)
        is_beyond = (np.abs(pushes_mm) - ROOM_MM).max(axis=1) > 0
        return lambda frame: (
            abs(volume_ratio(target, whole[frame], self._locator) - 1) if is_beyond[frame] else 0
        )

    def _settled(self, breath: Volume) -> Volume:
        """A breath deeper than the model's, smoothed where a solid target or a shift would fold it."""
        breath = unfolded(breath)
        hold = self._solid.holder(breath) if self._solid else lambda source: source

        def trials(source: Volume) -> list[Trial]:
            field = hold(source)
            return [(field, SOLID_JACOBIAN), self._shifter.trial(field)]

        return hold(relaxed(breath, trials))

    def _breathe(self, goals_mm: Floats, inhaling: Floats, places: Floats) -> Floats:
        """The levels of the cycle that come nearest to these heights. It fills `places`."""
        levels_mm = self._cycle.reached(goals_mm)

        def course(frames: Indices) -> Course:
            return self._course(
                self._cycle.shares(levels_mm[frames], inhaling[frames]), np.zeros((len(frames), 3))
            )

        def deepen(frames: Indices, found_mm: Floats) -> Flags:
            better_mm = self._cycle.reached(levels_mm[frames] + goals_mm[frames] - found_mm[:, 2])
            is_off = np.abs(better_mm - levels_mm[frames]) > _TOLERANCE_MM
            levels_mm[frames[is_off]] = better_mm[is_off]
            return is_off

        unsettled = self._settle(np.arange(len(goals_mm)), course, deepen, places)
        if unsettled.size:
            places[unsettled] = self._locator.find(list(course(unsettled)))
        return levels_mm

    def _shift(
        self, shares: Floats, shrinkage: Shrinkage | None, places: Floats, wanted_mm: Floats
    ) -> tuple[Floats, Indices]:
        """The shifts that take the target from one place to the other, and the frames in which none does."""
        shifts_mm = np.zeros_like(wanted_mm)

        def course(frames: Indices) -> Course:
            return self._course(shares[frames], shifts_mm[frames], shrinkage)

        def shift(frames: Indices, found_mm: Floats) -> Flags:
            misses_mm = wanted_mm[frames] - found_mm
            is_off = np.abs(misses_mm).max(axis=1) > _TOLERANCE_MM
            if is_off.any():
                better_mm = shifts_mm[frames] + misses_mm
                shifts_mm[frames[is_off]] = better_mm[is_off].clip(-_MAX_SHIFT_MM, _MAX_SHIFT_MM)
            return is_off

        is_off = shift(np.arange(len(shares)), places[:, CENTROID]) | (shrinkage is not None)
        # With no target there is nothing to put in place, and the shift is taken as it is.
        is_off &= self._patient.target is not None
        return shifts_mm, self._settle(np.flatnonzero(is_off), course, shift, places)

    def _settle(
        self,
        frames: Indices,
        course_of: Callable[[Indices], Course],
        correct: Callable[[Indices, Floats], Flags],
        places: Floats,
    ) -> Indices:
        """Corrects frames until `correct` finds none off, updating `places`. Returns those still off."""
        unsettled = [frames[:0]]
        for start in range(0, len(frames), _BLOCK_FRAMES):
            block = frames[start : start + _BLOCK_FRAMES]
            for _ in range(_ROUNDS):
                if block.size:
                    places[block] = self._locator.find(list(course_of(block)))
                    block = block[correct(block, places[block, CENTROID])]
            unsettled.append(block)
        return np.concatenate(unsettled)

    def _course(self, shares: Floats, shifts_mm: Floats, shrinkage: Shrinkage | None = None) -> Course:
        """A further column of `shares` is the heartbeat's."""
        fields = self._cycle.fields
        key = count, beats, shifts = len(fields), shares.shape[1] > len(fields), bool(shifts_mm.any())
        if key not in self._bases:
            self._bases = {old: basis for old, basis in self._bases.items() if old[0] == count}
            grid = fields[0]
            unused = [empty_grid(grid.shape[::-1], grid.spacing, grid.origin)] * 2
            planes = self._shifter.planes if shifts else unused
            self._bases[key] = FieldBasis(
                [*fields, *([self._heartbeat] if beats else []), *planes], self._host
            )
        weights = self._shifter.weights(shifts_mm) if shifts else np.zeros((len(shares), 2, 3))
        return Course(self._bases[key], shares, weights, shrinkage, range(len(shares)))

    @cached_property
    def _zone(self) -> Zone:
        """Everywhere that a breath takes the target."""
        assert self._solid is not None
        return self._solid.zone(self._model.fields, self._cycle.deepest_mm)

    @cached_property
    def _heartbeat(self) -> Volume:
        field = self._model.heartbeat or heartbeat_field(self._patient, self._model.fields[0])
        return self._solid.held(field, self._zone) if self._solid else field

    @cached_property
    def _jog_mm(self) -> Floats:
        """How far the target goes for each mm of heartbeat."""
        assert self._solid is not None
        return self._solid.move_mm(self._heartbeat)

    @cached_property
    def _shifter(self) -> Shifter:
        shares = self._model.mobility or mobility(self._patient, self._model.fields[0])
        split = partial(self._solid.shift_planes, zone=self._zone) if self._solid else lambda one: [one, one]
        return Shifter(self._model, shares.with_array(shares.array.astype(np.float32)), split, self._host)


def _most_mobile_node(model: MotionModel) -> Volume:
    grid = model.fields[0]
    travel_mm = np.ptp([field.array[..., 2] for field in model.fields], axis=0)
    node = np.unravel_index(travel_mm.argmax(), grid.shape)
    return Volume(np.ones((1, 1, 1)), grid.spacing, grid.to_lps(node[::-1]), grid.direction)


def _inhaling_share(signal: Signal) -> Floats:
    """The share of the `_TURN_S` around each sample that is spent inhaling."""
    first_s, last_s = signal.time_s[0] - _TURN_S, signal.time_s[-1] + _TURN_S
    edges_s = np.concatenate([[first_s], signal.turns_s.clip(first_s, last_s), [last_s]])
    inhaled_s = np.concatenate([[0], np.cumsum(np.diff(edges_s) * (np.arange(len(edges_s) - 1) % 2))])
    before_s, after_s = (np.interp(signal.time_s + way * _TURN_S / 2, edges_s, inhaled_s) for way in (-1, 1))
    return np.round((after_s - before_s) / _TURN_S, 5)
