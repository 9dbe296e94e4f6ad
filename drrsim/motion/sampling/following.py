"""Finding, for each sample of a signal, the deformation that puts the target there."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from threading import Lock
from typing import NamedTuple, Self

import numpy as np

from drrsim import _native
from drrsim.anatomy import Patient
from drrsim.anatomy.patient import MotionFields
from drrsim.arguments import Floats, whole
from drrsim.engine.backends import CpuBackend
from drrsim.engine.deformation import Deformations, Indices, Shrinkage
from drrsim.engine.target import CENTROID
from drrsim.errors import InputError
from drrsim.motion.sampling.checking import MotionChecker
from drrsim.motion.sampling.motions import BEAT, INHALING, SHIFT, STAGE, Motions, MotionSpace, mapped
from drrsim.motion.sampling.places import PlaceTable
from drrsim.motion.signals import Signal

HEART_RATE_BPM = 70

_TOLERANCE_MM = 0.05
_ROUNDS = 16
_BLOCK_FRAMES = 4096
# The path passes from one branch of the cycle to the other over this time, so that it never jumps.
_CROSSFADE_S = 0.6
_MAX_SHIFT_MM = 50


class DeformationSequence(Deformations):
    """The fields that `Breathing.follow` returns. It indexes and slices like a list of them.

    It holds only each field's weights and the target's place, so a long sequence takes little memory.

    Example:
        >>> breathing = drrsim.motion.Breathing(drrsim.phantoms.dynamic(spacing_mm=5))
        >>> fields = breathing.follow(drrsim.motion.signals.sine(amplitude_mm=10, duration_s=4))
        >>> len(fields), len(fields[:5].repeated(2))
        (20, 10)
    """

    @property
    def shifts_mm(self) -> Floats:
        """The shift that is added to the breath in each entry, `[len(self), 3]` in mm LPS."""
        return -_native.blend_weights(self.blends[self.rows], self.basis.plane_count)[:, -2:].sum(axis=1)

    def repeated(self, times: int) -> Self:
        """Give each field several times in a row, as the views of an imager with several tubes need.

        Args:
            times: The number of tubes.

        Returns:
            A sequence that is `times` times as long.
        """
        return super().repeated(whole("times", times, 1, 1000))


class Solution(NamedTuple):
    """How a signal is followed, with a row for each of its samples."""

    motions: Motions
    places: Floats
    """As from `Locator.find`."""
    refusal: InputError | None
    """If there is one, the rest means nothing."""


class SurrogateModel:
    """Takes the target's position as the surrogate that drives a motion model.

    The breath does what it can, and a local shift adds the rest. A frame depends on no other.
    """

    def __init__(self, patient: Patient, model: MotionFields, host: CpuBackend) -> None:
        self.space = MotionSpace(patient, model, host)
        # Deeper breaths and the tables are added as they are needed.
        self._lock = Lock()
        self.path_mm = self.space.cycle.path_mm
        self.middle_mm: Floats = (self.path_mm.min(axis=0) + self.path_mm.max(axis=0)) / 2

    def solve(
        self,
        signals: Sequence[Signal],
        baselines_mm: Sequence[Floats],
        heartbeat_mm: float,
        heart_rate_bpm: float = HEART_RATE_BPM,
        shrinkage: Shrinkage | None = None,
    ) -> list[Solution]:
        """All signals at once. Each has a baseline of `[3]` or `[T, 3]`."""
        starts = np.cumsum([0, *map(len, signals)])
        runs = [*map(slice, starts, starts[1:])]
        motions, places = np.zeros((starts[-1], 6)), np.empty((starts[-1], 3, 3))
        goals_mm, offsets_mm = np.full((2, starts[-1], 3), np.nan)
        for run, signal, baseline_mm in zip(runs, signals, baselines_mm, strict=True):
            motions[run, INHALING], offsets_mm[run] = _inhaling_share(signal), baseline_mm
            goals_mm[run, slice(3) if signal.position_mm.ndim == 2 else 2] = signal.position_mm
        goals_mm += self.middle_mm
        time_s = np.concatenate([signal.time_s for signal in signals])
        # Systole takes about a third of a beat.
        beats_mm = heartbeat_mm * np.square(np.square(np.sin(np.pi * time_s * heart_rate_bpm / 60)))

        travel = f"the target travels {np.ptp(self.path_mm[:, 2]):.1f} mm in the model"
        advice = f"{travel}, so weaken the signal or the baseline shift"
        further_advice = f"{advice}, or the heartbeat" if heartbeat_mm else advice
        refusals: dict[int, InputError] = {}
        sequences = np.arange(len(runs)).repeat(np.diff(starts))
        with self._lock:
            for start in range(0, starts[-1], _BLOCK_FRAMES):
                block = slice(start, start + _BLOCK_FRAMES)
                parts = motions[block], places[block], goals_mm[block], offsets_mm[block]
                for frame in (start + self._place(*parts, shrinkage)).tolist():
                    cause = f"the target cannot reach its place at {time_s[frame]:g} s"
                    refusals.setdefault(int(sequences[frame]), InputError(f"{cause}: {advice}"))
                frames = start + np.flatnonzero(~np.isin(sequences[block], [*refusals]))
                if frames.size:
                    motions[frames, BEAT] = beats_mm[frames]
                    if heartbeat_mm and self._table:
                        places[frames] = self._find(motions[frames], shrinkage)
                    kept = motions[frames], sequences[frames], time_s[frames]
                    refusals |= self._checker.refusals(*kept, shrinkage, further_advice)
                if len(refusals) == len(runs):
                    break
        return [Solution(motions[run], places[run], refusals.get(at)) for at, run in enumerate(runs)]

    def deformations(
        self, solutions: Sequence[Solution], shrinkage: Shrinkage | None = None
    ) -> DeformationSequence:
        """The frames of these, one after the other."""
        space, motions = self.space, np.concatenate([one.motions for one in solutions])
        with self._lock:
            space.basis(motions)
            blocks = np.split(motions, range(_BLOCK_FRAMES, len(motions), _BLOCK_FRAMES))
            fields = Deformations.joined([space.deformations(block, shrinkage) for block in blocks])
        if space.target is not None:
            # So a renderer need not find the target again.
            places = np.concatenate([one.places for one in solutions])
            fields = replace(fields, places={space.locator.key: places})
        return DeformationSequence(**vars(fields))

    def _place(
        self,
        motions: Motions,
        places: Floats,
        goals_mm: Floats,
        offsets_mm: Floats,
        shrinkage: Shrinkage | None,
    ) -> Indices:
        """Fills in the stages, shifts and places, and returns the frames in which the target is lost.

        Where a goal is NaN, the breath decides.
        """
        space, cycle, frames = self.space, self.space.cycle, np.arange(len(motions))
        levels_mm = cycle.reached(goals_mm[:, 2])
        motions[:, STAGE] = cycle.stages(levels_mm, motions[:, INHALING])

        def deepen(frames: Indices) -> Indices:
            better_mm = cycle.reached(levels_mm[frames] + goals_mm[frames, 2] - places[frames, CENTROID, 2])
            is_off = np.abs(better_mm - levels_mm[frames]) > _TOLERANCE_MM
            if (frames := frames[is_off]).size:
                levels_mm[frames] = better_mm[is_off]
                motions[frames, STAGE] = cycle.stages(levels_mm[frames], motions[frames, INHALING])
            return frames

        def shift(frames: Indices) -> Indices:
            misses_mm = wanted_mm[frames] - places[frames, CENTROID]
            is_off = (np.abs(misses_mm) > _TOLERANCE_MM).any(axis=1)
            if (frames := frames[is_off]).size:
                better_mm = motions[frames, SHIFT] + mapped(space.axes_from_lps, misses_mm[is_off])
                motions[frames, SHIFT] = better_mm.clip(-_MAX_SHIFT_MM, _MAX_SHIFT_MM)
            return frames

        def settle(
            frames: Indices, correct: Callable[[Indices], Indices], shrinkage: Shrinkage | None
        ) -> Indices:
            for _ in range(_ROUNDS):
                if frames.size:
                    places[frames] = self._find(motions[frames], shrinkage)
                    frames = correct(frames)
            return frames

        if (unsettled := settle(frames, deepen, None)).size:
            places[unsettled] = self._find(motions[unsettled], None)
        wanted_mm = np.where(np.isnan(goals_mm), places[:, CENTROID], goals_mm) + offsets_mm
        shifted = shift(frames)
        # With no target there is nothing to put in place, and the shift is taken as it is.
        return (
            frames[:0] if space.target is None else settle(frames if shrinkage else shifted, shift, shrinkage)
        )

    def _find(self, motions: Motions, shrinkage: Shrinkage | None) -> Floats:
        """The locator finds what the table cannot: a target that is shrunk, or not where it is solid."""
        space = self.space
        if self._table is None or shrinkage:
            return space.locator.find(space.deformations(motions, shrinkage))
        places, holds = self._table.find(motions)
        if not holds.all():
            places[~holds] = space.locator.find(space.deformations(motions[~holds]))
        return places

    @cached_property
    def _table(self) -> PlaceTable | None:
        return PlaceTable(self.space, self.space.solid) if self.space.solid else None

    @cached_property
    def _checker(self) -> MotionChecker:
        return MotionChecker(self.space, self._table)


def _inhaling_share(signal: Signal) -> Floats:
    """The share of the `_CROSSFADE_S` around each sample that is spent inhaling."""
    first_s, last_s = signal.time_s[0] - _CROSSFADE_S, signal.time_s[-1] + _CROSSFADE_S
    edges_s = np.concatenate([[first_s], signal.extrema_s.clip(first_s, last_s), [last_s]])
    inhaled_s = np.concatenate([[0], np.cumsum(np.diff(edges_s) * (np.arange(len(edges_s) - 1) % 2))])
    before_s = np.interp(signal.time_s - _CROSSFADE_S / 2, edges_s, inhaled_s)
    after_s = np.interp(signal.time_s + _CROSSFADE_S / 2, edges_s, inhaled_s)
    return np.round((after_s - before_s) / _CROSSFADE_S, 5)
