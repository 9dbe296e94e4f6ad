"""Dividing what is left of an epoch among ranks and batches."""

import numpy as np

from drrsim.data.draws import Numbers
from drrsim.data.ranks import Rank

Spans = list[tuple[int, int]]


class Pass:
    """Each rank takes one stretch of `spans`, in which renders can serve several samples.

    All ranks get as many batches, or they would wait for each other's gradients for ever.
    """

    def __init__(self, spans: Spans, batch_size: int, world_size: int) -> None:
        self._starts, stops = np.array(spans, np.int64).reshape(-1, 2).T
        self._edges = np.concatenate([[0], (stops - self._starts).cumsum()])
        self._batch_size, self._world_size, self._total = batch_size, world_size, int(self._edges[-1])
        self.steps = min(-(-self._total // (world_size * batch_size)), self._total // world_size)

    def batch(self, rank: int, step: int) -> Numbers:
        places = np.arange(self._reached(rank, step), self._reached(rank, step + 1))
        spans = np.searchsorted(self._edges, places, side="right") - 1
        return self._starts[spans] + places - self._edges[spans]

    def left_after(self, steps: int) -> Spans:
        """What no rank has had once each has had this many batches."""
        spans = []
        for rank in range(self._world_size):
            first, last = self._reached(rank, steps), self._reached(rank, self.steps)
            starts, stops = self._edges[:-1].clip(first, last), self._edges[1:].clip(first, last)
            spans += (np.array([starts, stops]) + self._starts - self._edges[:-1]).T[stops > starts].tolist()
        return [(start, stop) for start, stop in spans]

    def _reached(self, rank: int, steps: int) -> int:
        share = Rank(rank, self._world_size).share(self._total)
        # A rank with a smaller share keeps a sample back for each step to come.
        return min(share.start + steps * self._batch_size, share.stop - (self.steps - steps))
