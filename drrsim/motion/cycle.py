"""From the target's height and the breath's direction to a blend of a model's fields."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from drrsim.anatomy import Volume
from drrsim.arguments import Floats
from drrsim.engine.fields import as_deformation
from drrsim.engine.locator import Locator
from drrsim.errors import InputError

# A phase that takes the target less far than this along its branch is left out.
_LEAST_STEP_MM = 0.005
# Deeper breaths than the model's scale its extreme field, about the mean one, by these factors.
_DEEPER = (1.5, 2, 3, 4, 6, 8, 12, 16)
# But no tissue goes further than this from its mean place, unless that is less than twice the model's stroke.
_DEEPEST_INHALE_MM, _DEEPEST_EXHALE_MM = 30, 11


class Cycle:
    """`fields` starts as the model's, and gains deeper breaths as they are asked for.

    `settled` makes a usable field of such a breath. `deepest_mm` is about where the last two take the target.
    """

    def __init__(self, fields: list[Volume], locator: Locator, settled: Callable[[Volume], Volume]) -> None:
        self.fields, self._locator = list(fields), locator
        self.path_mm = np.array([self._centroid_mm(field) for field in fields])
        self._heights_mm = self.path_mm[:, 2].tolist()
        mean = np.asarray(np.mean([field.array for field in fields], axis=0, dtype=np.float32))
        inhale, exhale = int(np.argmin(self._heights_mm)), int(np.argmax(self._heights_mm))
        count = len(fields)
        # Both branches are listed upwards, from inhale to exhale.
        self._branches = [
            self._rising(
                [(inhale + way * step) % count for step in range(way * (exhale - inhale) % count + 1)]
            )
            for way in (-1, 1)
        ]
        self._deeper: dict[int, Iterator[Volume]] = {}
        mean_mm, self.deepest_mm = self.path_mm.mean(axis=0), np.empty((2, 3))
        for end, phase, deepest_mm in ((0, inhale, _DEEPEST_INHALE_MM), (-1, exhale, _DEEPEST_EXHALE_MM)):
            most = float(np.clip(deepest_mm / max(np.abs(fields[phase].array - mean).max(), 1e-6), 2, 20))
            self._deeper[end] = map(settled, _scaled(fields[phase], mean, most))
            self.deepest_mm[end] = mean_mm + most * (self.path_mm[phase] - mean_mm)

    @property
    def _range_mm(self) -> tuple[float, float]:
        """The lowest and the highest that the fields take the target."""
        return self._heights_mm[self._branches[0][0]], self._heights_mm[self._branches[0][-1]]

    def reached(self, heights_mm: Floats) -> Floats:
        """The nearest heights that a breath can take the target to. It adds the fields that they need."""
        if len(self._branches[0]) < 2:
            raise InputError(
                "the motion model does not move the target up or down, so no signal can drive it"
            )
        for end, sign, wanted_mm in ((0, -1, heights_mm.min()), (-1, 1, heights_mm.max())):
            while sign * (wanted_mm - self._range_mm[end]) > 0 and (field := next(self._deeper[end], None)):
                height_mm = self._centroid_mm(field)[2]
                if sign * (height_mm - self._range_mm[end]) > _LEAST_STEP_MM:
                    for branch in self._branches:
                        branch.insert(len(branch) if end else 0, len(self.fields))
                    self.fields.append(field)
                    self._heights_mm.append(height_mm)
        return heights_mm.clip(*self._range_mm)

    def shares(self, heights_mm: Floats, inhaling: Floats) -> Floats:
        """`[N, fields]`. `inhaling` is each frame's share of the inhale branch.

        A frame blends at most three fields, which leaves the kernel terms for a shift and the heartbeat.
        """
        # The branches are climbed together, in pairs of fields. Each pair differs from the last in one field.
        steps_mm = np.take(self._heights_mm, [phase for branch in self._branches for phase in branch[1:]])
        is_first = np.argsort(steps_mm, kind="stable") < len(self._branches[0]) - 1
        climbed = np.vstack([(0, 0), np.column_stack([is_first, ~is_first]).cumsum(axis=0)])
        pairs = np.column_stack([*map(np.take, self._branches, climbed.T)])
        weights = np.column_stack([inhaling, 1 - inhaling])
        knots_mm = (weights[:, None] * np.take(self._heights_mm, pairs)).sum(axis=2)

        shares, frames = np.zeros((len(heights_mm), len(self.fields))), np.arange(len(heights_mm))
        upper = (knots_mm < heights_mm[:, None]).sum(axis=1).clip(1, len(pairs) - 1)
        low_mm, high_mm = knots_mm[frames, upper - 1], knots_mm[frames, upper]
        along = ((heights_mm - low_mm) / np.maximum(high_mm - low_mm, 1e-12)).clip(0, 1)
        for pair, share in ((pairs[upper - 1], 1 - along), (pairs[upper], along)):
            np.add.at(shares, (frames[:, None], pair), share[:, None] * weights)
        return shares

    def _centroid_mm(self, field: Volume) -> Floats:
        return self._locator.centroids_mm([as_deformation("the field", field)])[0]

    def _rising(self, phases: list[int]) -> list[int]:
        kept, top_mm = phases[:1], self._heights_mm[phases[-1]]
        for phase in phases[1:-1]:
            if (
                self._heights_mm[kept[-1]] + _LEAST_STEP_MM
                < self._heights_mm[phase]
                < top_mm - _LEAST_STEP_MM
            ):
                kept.append(phase)
        return kept + phases[-1:] * (top_mm > self._heights_mm[phases[0]] + _LEAST_STEP_MM)


def _scaled(extreme: Volume, mean: NDArray[np.float32], most: float) -> Iterator[Volume]:
    stroke = extreme.array.astype(np.float32) - mean
    for factor in [*(factor for factor in _DEEPER if factor < 0.9 * most), most]:
        yield extreme.with_array(mean + np.float32(factor) * stroke)
