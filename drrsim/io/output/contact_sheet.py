"""One picture of many views, each with its pose and the target's outline."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from drrsim.geometry import Views
from drrsim.io.output.batch import Batch

# More views than this are thinned out evenly, keeping the tubes of a pose together.
MAX_TILES = 144
_SHEET_WIDTH_PX = 3072
_TILE_RANGE_PX = (256, 512)
_CAPTION_PX = 20
_OUTLINE_COLOUR = (255, 70, 40)


class ContactSheet:
    def __init__(self, views: Views) -> None:
        tubes = len(np.unique(views.poses["tube"]))
        poses = -(-len(views) // tubes)
        shown_poses = np.unique(np.linspace(0, poses - 1, max(MAX_TILES // tubes, 1)).round().astype(int))
        shown = (shown_poses[:, None] * tubes + np.arange(tubes)).ravel()
        self._slots = {int(view): slot for slot, view in enumerate(shown[shown < len(views)])}
        self._across = min(len(self._slots), math.ceil(math.sqrt(len(self._slots)) / tubes) * tubes)
        # Tiles keep the panel's true proportions, even where its pixels are not square.
        panel_mm = np.linalg.norm(views.vectors[0, 2:], axis=1) * views.shape[::-1]
        side_px = np.clip(min(max(views.shape), _SHEET_WIDTH_PX // self._across), *_TILE_RANGE_PX)
        width, height = np.maximum(np.rint(panel_mm * side_px / panel_mm.max()), 1).astype(int).tolist()
        self._tile_px = (width, height)
        down = -(-len(self._slots) // self._across)
        self._sheet = Image.new("RGB", (self._across * width, down * (height + _CAPTION_PX)))
        self._font = ImageFont.load_default(13)
        self._poses = views.poses
        angles = ("gantry_deg", "couch_deg", "pitch_deg", "roll_deg")
        self._angles = [name for name in angles if views.poses[name].any()]

    def add(self, batch: Batch, first_view: int) -> None:
        for index in range(len(batch)):
            if (slot := self._slots.get(first_view + index)) is None:
                continue
            row, column = divmod(slot, self._across)
            left, top = column * self._tile_px[0], row * (self._tile_px[1] + _CAPTION_PX)
            corner = (left, top + _CAPTION_PX)
            self._sheet.paste(self._to_tile(batch.layers[batch.picture_layer][index]), corner)
            if "label" in batch.layers:
                label = np.asarray(self._to_tile(batch.layers["label"][index] * np.uint8(255))) > 127
                self._sheet.paste(_OUTLINE_COLOUR, corner, Image.fromarray(_rim(label)))
            ImageDraw.Draw(self._sheet).text(
                (left + 4, top + 3), self._caption(first_view + index), font=self._font
            )

    def save(self, path: Path) -> None:
        write_png(np.asarray(self._sheet), path)

    def _to_tile(self, image: NDArray[np.uint8]) -> Image.Image:
        return Image.fromarray(image).resize(self._tile_px, Image.Resampling.BILINEAR)

    def _caption(self, view: int) -> str:
        pose = self._poses[view]
        angles = (f"{name.removesuffix('_deg')} {pose[name]:g}°" for name in self._angles)
        return "   ".join([f"#{view}", f"tube {pose['tube']}", *angles])


def write_png(image: NDArray[Any], path: Path) -> None:
    """Labels are written as 0 and 255."""
    # Noise hardly compresses, so the higher levels would cost several times the render and save little.
    Image.fromarray(image * np.uint8(255) if image.dtype == bool else image).save(path, compress_level=1)


def _rim(label: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The pixels just outside the label, which leave even a small target in sight."""
    padded = np.pad(label, 1)
    return (padded[:-2, 1:-1] | padded[2:, 1:-1] | padded[1:-1, :-2] | padded[1:-1, 2:]) & ~label
