"""A strip that shows a trajectory against time."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from drrsim.arguments import Floats
from drrsim.io.output.axes import AXIS_COLOURS
from drrsim.io.output.tiles import OUTLINE_COLOUR, write

_GREY = (150, 150, 150)
# Left, top, right and bottom.
_MARGINS_PX = (34, 26, 10, 20)
# Pillow's lines are jagged, so they are drawn larger and then reduced.
_ZOOM = 3
_MOST_POINTS = 100_000
_DOT_PX = 3


def stretches(flags: NDArray[np.bool_]) -> NDArray[np.intp]:
    """`[N, 2]`: where each run of true values starts and stops."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


class TracePlot:
    """Each of `curves_mm` is drawn about the middle of its range, and all to one scale. NaN is a gap."""

    def __init__(self, time_s: Floats, curves_mm: dict[str, Floats], width: int, height: int) -> None:
        left, top, right, bottom = np.add((0, 0, width, height), np.multiply(_MARGINS_PX, (1, 1, -1, -1)))
        offsets_mm = np.array(
            [curve - (np.fmin.reduce(curve) + np.fmax.reduce(curve)) / 2 for curve in curves_mm.values()]
        )
        reach_mm = np.fmax(np.ceil(np.fmax.reduce(offsets_mm, None) - 0.1), 1)
        self._x = np.interp(time_s, time_s[[0, -1]], (left, right))
        self._y = (top + bottom) / 2 - offsets_mm / reach_mm * (bottom - top) / 2
        self._span_px = (top, bottom)
        colours = [AXIS_COLOURS.get(name, OUTLINE_COLOUR) for name in curves_mm]

        large = Image.new("RGB", (width * _ZOOM, height * _ZOOM))
        for y, colour in zip(self._y, colours, strict=True):
            points = np.column_stack([self._x, y])[:: -(-len(y) // _MOST_POINTS)] * _ZOOM
            for start, stop in stretches(np.isfinite(points[:, 1])):
                ImageDraw.Draw(large).line(points[start:stop].ravel().tolist(), colour, _ZOOM + 1)
        self.picture = large.reduce(_ZOOM)
        x = left + write(self.picture, (left, 4), "mm", _GREY)
        for name, colour in zip(curves_mm, colours, strict=True):
            x += 12 + write(self.picture, (x + 12, 4), name, colour)
        for y, text in ((top, f"+{reach_mm:g}"), ((top + bottom) / 2, "0"), (bottom, f"-{reach_mm:g}")):
            write(self.picture, (left - 6, y), text, _GREY, "rm")
        for x, seconds, anchor in ((left, time_s[0], "la"), (right, time_s[-1], "ra")):
            write(self.picture, (x, bottom + 3), f"{seconds:.1f} s", _GREY, anchor)

    def mark(self, picture: Image.Image, top: int, frame: int) -> None:
        """On a copy of the plot that lies `top` pixels down in `picture`."""
        draw, x, y = ImageDraw.Draw(picture), self._x[frame], top + self._y[-1, frame]
        draw.line([(x, top + end) for end in self._span_px], _GREY)
        if np.isfinite(y):
            draw.ellipse((x - _DOT_PX, y - _DOT_PX, x + _DOT_PX, y + _DOT_PX), "white")
