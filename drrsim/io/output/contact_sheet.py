"""One picture of many views, each with its pose and the target's outline."""

import math
from collections.abc import Mapping

import numpy as np
from PIL import Image

from drrsim.geometry import Views
from drrsim.io.output.batch import Batch
from drrsim.io.output.tiles import Tiler, tube_numbers

# A screen shows a sheet of this size whole, with captions that can be read.
MAX_TILES = 36
_SHEET_WIDTH_PX = 1536
_MOST_SIDE_PX = 512


class ContactSheet:
    """`notes` names the poses to show, each with a word for its caption.

    By default more views than `MAX_TILES` are thinned out evenly, keeping the tubes of a pose together.
    """

    def __init__(self, views: Views, notes: Mapping[int, str] | None = None) -> None:
        self._tubes = tubes = len(tube_numbers(views))
        evenly = np.linspace(0, -(-len(views) // tubes) - 1, max(MAX_TILES // tubes, 1)).round().astype(int)
        self._notes = notes or dict.fromkeys(evenly.tolist(), "")
        self.poses = np.array(sorted(self._notes))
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
                tile = tiler.tile(batch, index, view, self._notes[view // self._tubes])
                tile.paste(self.picture, column * tiler.width, row * tiler.height)
