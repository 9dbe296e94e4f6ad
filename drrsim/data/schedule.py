"""Which scene a sample comes from, and which patient a scene shows.

Neighbouring samples share a few scenes and patients, so small caches serve a cohort of any size.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from drrsim.data.draws import Draws, Numbers, Purpose
from drrsim.data.recipes import Recipe


class Origins(NamedTuple):
    scene: Numbers
    take: Numbers
    """A take is one use of a scene, with noise of its own."""
    frame: Numbers
    """The first that the sample shows."""


class Schedule:
    def __init__(self, recipe: Recipe, patient_count: int, draws: Draws) -> None:
        self._draws, self._patient_count = draws, patient_count
        self.uses, self._mixed = recipe.reuse, recipe.scenes_at_once
        self.windows, self._distinct = recipe.windows_per_scene, recipe.order.distinct_scenes
        groups = -(-patient_count // recipe.order.patients_at_once)
        self._group_edges = np.arange(groups + 1) * patient_count // groups
        # Turns start at one scene each and double, so that even a few samples cover the whole cohort.
        longest = recipe.scenes_per_turn
        self._turns = np.minimum(2 ** np.arange((longest - 1).bit_length() + 1), longest)
        self._round_starts = patient_count * (self._turns.cumsum() - self._turns)

    def origins(self, samples: Numbers) -> Origins:
        """Scenes go in blocks. Each use of a block gives all its windows, shuffled."""
        if self.uses == self.windows == 1:
            return Origins(self.scenes(samples), samples, np.zeros_like(samples))
        size = self._mixed * self.windows
        sweeps, places = np.divmod(samples, size)
        members, frames = np.divmod(self._shuffled(Purpose.SHUFFLE, sweeps, places, size), self.windows)
        blocks, uses = np.divmod(sweeps, self.uses)
        takes = (blocks * self._mixed + members) * self.uses + uses
        return Origins(self.scenes(takes), takes, frames)

    def scenes(self, takes: Numbers) -> Numbers:
        scenes = takes // self.uses
        return scenes if self._distinct is None else scenes % self._distinct

    def patients(self, scenes: Numbers) -> Numbers:
        """Each round shuffles the cohort into groups, whose members then take a scene each in turn."""
        count = self._patient_count
        stages = np.searchsorted(self._round_starts, scenes, side="right") - 1
        turns = self._turns[stages]
        rounds, in_round = np.divmod(scenes - self._round_starts[stages], count * turns)
        groups = np.searchsorted(self._group_edges, in_round // turns, side="right") - 1
        firsts, sizes = self._group_edges[groups], np.diff(self._group_edges)[groups]
        members = (in_round - firsts * turns) % sizes
        # Or a user who takes every other sample might only ever see half of the patients.
        offsets = (self._draws.uniform(Purpose.PATIENT, scenes - members, 1)[0] * sizes).astype(np.int64)
        return self._shuffled(
            Purpose.PATIENT_ORDER, stages + rounds, firsts + (members + offsets) % sizes, count
        )

    def _shuffled(self, purpose: Purpose, shuffles: Numbers, places: Numbers, size: int) -> Numbers:
        found = np.empty_like(places)
        for number in set(shuffles.tolist()):
            is_in = shuffles == number
            found[is_in] = _permutation(self._draws, purpose, number, size)[places[is_in]]
        return found


@lru_cache(8)
def _permutation(draws: Draws, purpose: Purpose, number: int, size: int) -> Numbers:
    return draws.generator(purpose, number).permutation(size)
