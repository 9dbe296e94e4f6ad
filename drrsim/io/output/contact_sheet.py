"""One picture of many views, each with its pose and the target's outline."""

import math

import numpy as np
from PIL import Image

from drrsim.geometry import Views
from drrsim.io.output.batch import Batch
from drrsim.io.output.tiles import Tiler, tube_numbers

MAX_TILES = 144
_SHEET_WIDTH_PX = 3072
_MOST_SIDE_PX = 512


class ContactSheet:
    """More views than `most_tiles` are thinned out evenly, keeping the tubes of a pose together."""

    def __init__(self, views: Views, most_tiles: int = MAX_TILES) -> None:
        tubes = len(tube_numbers(views))
        poses = -(-len(views) // tubes)
        self.poses = np.unique(np.linspace(0, poses - 1, max(most_tiles // tubes, 1)).round().astype(int))
        shown = (self.poses[:, None] * tubes + np.arange(tubes)).ravel()
        self._slots = {int(view): slot for slot, view in enumerate(shown[shown < len(views)])}
        self._across = min(len(self._slots), math.ceil(math.sqrt(len(self._slots)) / tubes) * tubes)
        self._tiler = Tiler(views, min(_SHEET_WIDTH_PX // self._across, _MOST_SIDE_PX))
        down = -(-len(self._slots) // self._across)
        self.picture = Image.new("RGB", (self._across * self._tiler.width, down * self._tiler.height))

    def add(self, batch: Batch, first_view: int) -> None:
        tiler = self._tiler
        for index, view in enumerate(range(first_view, first_view + len(batch))):
            if (slot := self._slots.get(view)) is not None:
                row, column = divmod(slot, self._across)
                tiler.tile(batch, index, view).paste(self.picture, column * tiler.width, row * tiler.height)
