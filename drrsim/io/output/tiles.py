"""Small pictures of single views, with a caption and the target's outline."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from drrsim.geometry.views import ANGLES, Views
from drrsim.io.output.batch import Batch

CAPTION_PX = 20
OUTLINE_COLOUR = (255, 70, 40)
_STRUCTURE_COLOURS = (
    (0, 170, 255),
    (60, 200, 90),
    (255, 200, 0),
    (210, 110, 255),
    (0, 220, 210),
    (255, 140, 190),
)
_LEAST_SIDE_PX = 256

Colour = tuple[int, int, int]


@dataclass(frozen=True)
class Tile:
    caption: str
    picture: Image.Image
    outlines: list[tuple[Colour, tuple[int, int, int, int], Image.Image]]
    """Each a colour, a box, and the mask that fills it."""

    @classmethod
    def of(
        cls,
        caption: str,
        image: NDArray[Any],
        label: NDArray[Any] | None,
        size: tuple[int, int],
        structures: Sequence[NDArray[Any]] = (),
    ) -> "Tile":
        """`size` is the picture's width and height."""

        def resized(values: NDArray[Any]) -> Image.Image:
            return Image.fromarray(values).resize(size, Image.Resampling.BILINEAR)

        outlines = []
        for mask, colour in [*zip(structures, cycle(_STRUCTURE_COLOURS)), (label, OUTLINE_COLOUR)]:
            if mask is not None:
                rim = Image.fromarray(_rim(np.asarray(resized(mask * np.uint8(255))) > 127))
                if box := rim.getbbox():
                    outlines.append((colour, box, rim.crop(box)))
        return cls(caption, resized(image), outlines)

    def paste(self, sheet: Image.Image, left: int, top: int) -> None:
        write(sheet, (left + 4, top + 3), self.caption)
        sheet.paste(self.picture, (left, top + CAPTION_PX))
        for colour, box, outline in self.outlines:
            sheet.paste(colour, (left + box[0], top + CAPTION_PX + box[1]), outline)


class Tiler:
    """Its tiles are `width` by `height` pixels, with the caption."""

    def __init__(self, views: Views, most_side_px: int) -> None:
        # Tiles keep the panel's true proportions, even where its pixels are not square.
        panel_mm = np.linalg.norm(views.vectors[0, 2:], axis=1) * views.shape[::-1]
        side_px = max(min(max(views.shape), most_side_px), _LEAST_SIDE_PX)
        self.width, rows = np.maximum(np.rint(panel_mm * side_px / panel_mm.max()), 1).astype(int).tolist()
        self.height = rows + CAPTION_PX
        self._poses = views.poses
        self._angles = [name for name in ANGLES if views.poses[name].any()]

    def tile(self, batch: Batch, index: int, view: int, note: str = "", layer: str | None = None) -> Tile:
        """By default of the layer that the imager would show."""
        pose, time_s = self._poses[view], batch.facts.get("time_s")
        caption = [f"#{view}" if time_s is None else f"{time_s[index]:.2f} s", f"tube {pose['tube']}"]
        caption += (f"{name.removesuffix('_deg')} {round(pose[name], 2):g}°" for name in self._angles)
        caption += [batch.facts["remark"][index]] if "remark" in batch.facts else []
        label = batch.layers["label"][index] if "label" in batch.layers else None
        size = (self.width, self.height - CAPTION_PX)
        return Tile.of(
            "   ".join([*caption, note]).rstrip(),
            batch.layers[layer or ("colour" if "colour" in batch.layers else batch.picture_layer)][index],
            label,
            size,
            [labels[index] for labels in batch.structure_labels],
        )


def tube_numbers(views: Views) -> list[int]:
    """In the order in which the views of a pose have them."""
    numbers, firsts = np.unique(views.poses["tube"], return_index=True)
    return numbers[np.argsort(firsts)].tolist()


def write(
    picture: Image.Image, at: tuple[float, float], text: str, colour: Any = "white", anchor: str = "la"
) -> float:
    """Returns the text's width."""
    ImageDraw.Draw(picture).text(at, text, colour, _font(), anchor)
    return _font().getlength(text)


@cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(13)


def _rim(label: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The pixels just outside the label, which leave even a small target in sight."""
    padded = np.pad(label, 1)
    return (padded[:-2, 1:-1] | padded[2:, 1:-1] | padded[1:-1, :-2] | padded[1:-1, 2:]) & ~label
