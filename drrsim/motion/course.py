"""The deformations of a sequence, made one by one as they are read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import overload

import numpy as np

from drrsim.arguments import Floats, whole
from drrsim.engine.deformation import Deformation, FieldBasis, Shrinkage

# Frames this alike, in mm of each motion, differ too little for one to go wrong unseen.
_ALIKE_MM = 1.0
_MOST_SAFE_KINDS = 50_000


@dataclass(frozen=True, eq=False)
class Course(Sequence[Deformation]):
    """`basis` holds the fields, then the heartbeat if there is one, and last the two planes of a shift."""

    basis: FieldBasis
    shares: Floats
    """`[N, fields]`, with the heartbeat's."""
    shift_weights: Floats
    """`[N, 2, 3]`, of those planes."""
    shrinkage: Shrinkage | None
    repeats: range
    """Which entries this is of the frames, when each is given `times` times."""
    times: int = 1
    places: dict[bytes, Floats] = field(default_factory=dict)
    """`Deformation.places` for all frames."""

    @property
    def shifts_mm(self) -> Floats:
        """`[N, 3]`: the baseline shift of each frame."""
        return -self.shift_weights.sum(axis=1)

    def repeated(self, times: int) -> "Course":
        """Each field `times` in a row, as the views of an imager with that many tubes need."""
        frames = np.array(self.repeats, int) // self.times
        times = whole("times", times, 1, 1000)
        return Course(
            self.basis,
            self.shares[frames],
            self.shift_weights[frames],
            self.shrinkage,
            range(len(frames) * times),
            times,
            {key: places[frames] for key, places in self.places.items()},
        )

    def __len__(self) -> int:
        return len(self.repeats)

    @overload
    def __getitem__(self, index: int) -> Deformation: ...
    @overload
    def __getitem__(self, index: slice) -> "Course": ...
    def __getitem__(self, index: int | slice) -> "Deformation | Course":
        if isinstance(index, slice):
            return replace(self, repeats=self.repeats[index])
        return self._frame(self.repeats[index] // self.times)

    def __iter__(self) -> Iterator[Deformation]:
        # Repeats are one object, so that the renderer evaluates it once.
        last = -1
        for entry in self.repeats:
            if entry // self.times != last:
                deformation = self._frame(last := entry // self.times)
            yield deformation

    def __repr__(self) -> str:
        return f"Course({len(self):,} deformations)"

    def riskiest(
        self, motions_mm: Floats, safe: set[bytes], is_risky: Callable[[int], bool]
    ) -> Iterator[int]:
        """The frames that are like one that `is_risky`. `motions_mm` has a row that describes each.

        `safe` gathers the other motions, which later courses then need not check.
        """
        kinds = np.rint(motions_mm / _ALIKE_MM).astype(np.int16)
        _, groups = np.unique(kinds, axis=0, return_inverse=True)
        order = np.argsort(groups, kind="stable")
        for frames in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
            kind = kinds[frames[0]].tobytes()
            if kind not in safe and is_risky(int(frames[0])):
                yield from frames.tolist()
            elif len(safe) < _MOST_SAFE_KINDS:
                safe.add(kind)

    def _frame(self, frame: int) -> Deformation:
        weights = np.zeros((self.basis.plane_count, 3))
        weights[:-2].reshape(-1, 9)[:, ::4] = self.shares[frame, :, None]
        weights[-2:] = self.shift_weights[frame]
        deformation = Deformation(self.basis, weights, shrinkage=self.shrinkage)
        deformation.places = {key: places[frame] for key, places in self.places.items()}
        return deformation
