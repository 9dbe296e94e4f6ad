"""The start of a sequence as a WebP file, which a browser plays at the true speed."""

import math
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from drrsim.arguments import Floats
from drrsim.geometry import Views
from drrsim.io.output.batch import Batch
from drrsim.io.output.tiles import Tile, Tiler, tube_numbers
from drrsim.io.output.trace_plot import TracePlot

MAX_SECONDS = 20
MAX_FPS = 15
_MOST_SIDE_PX = 320
_MOST_ACROSS = 4
_PLOT_PX = 110
_LONGEST_PICTURE_MS = 2**24 - 1


class Animation:
    """A faster sequence than `MAX_FPS` shows every second or third frame, and so on.

    A degraded view has the clean one to its left.
    """

    def __init__(self, views: Views, fps: float) -> None:
        self._tubes = len(tube_numbers(views))
        count = min(len(views) // self._tubes, math.ceil(MAX_SECONDS * fps))
        self._frames, self._fps = range(0, count, math.ceil(fps / MAX_FPS)), fps
        self._tiler = Tiler(views, _MOST_SIDE_PX)
        self._tiles: list[Tile] = []

    def shows(self, frame: int) -> bool:
        return frame in self._frames

    def add(self, batch: Batch, first_view: int) -> None:
        for index, view in enumerate(range(first_view, first_view + len(batch))):
            if self.shows(view // self._tubes):
                tile = partial(self._tiler.tile, batch, index, view)
                is_noisy = batch.picture_layer == "degraded"
                self._tiles += [tile("clean", "image"), tile("noisy")] if is_noisy else [tile()]

    def save(self, path: Path, time_s: Floats, curves_mm: dict[str, Floats]) -> None:
        tiler, each, count = self._tiler, len(self._tiles) // len(self._frames), self._frames.stop
        across = min(each, _MOST_ACROSS)
        plot_top = -(-each // across) * tiler.height
        shown_mm = {name: curve[:count] for name, curve in curves_mm.items()}
        plot = TracePlot(time_s[:count], shown_mm, across * tiler.width, _PLOT_PX)
        screen = Image.new("RGB", (plot.picture.width, plot_top + _PLOT_PX))

        def show(number: int) -> None:
            screen.paste("black", (0, 0, *screen.size))
            for place, tile in enumerate(self._tiles[number * each : (number + 1) * each]):
                tile.paste(screen, place % across * tiler.width, place // across * tiler.height)
            screen.paste(plot.picture, (0, plot_top))
            plot.mark(screen, plot_top, self._frames[number])

        # Pillow seeks through an image of several frames, so one buffer can stand in for a list of them all.
        vars(screen).update(n_frames=len(self._frames), seek=show)
        # Rounding the instants, and not the durations, keeps the speed true.
        durations_ms = np.diff(np.rint(np.append(self._frames, count) * 1000 / self._fps))
        durations = durations_ms.clip(1, _LONGEST_PICTURE_MS).astype(int).tolist()
        show(0)
        # Every picture is a key frame, since differences leave stale blocks in slowly moving tissue.
        screen.save(path, save_all=True, duration=durations, quality=75, method=0, kmax=1)
