"""One picture of a dataset's first samples."""

import math

import numpy as np
from PIL import Image

from drrsim.data.batches import each_sample
from drrsim.data.recipes import Recipe
from drrsim.data.stored.members import Arrays
from drrsim.io.output.tiles import CAPTION_PX, Tile

PREVIEW = "preview.png"
_MOST_TILES = 24
_SIDE_PX = 256
_MARK_PX = 3


def samples_shown(recipe: Recipe) -> int:
    return _MOST_TILES // (recipe.views_per_frame if recipe.has_labels else 2)


def preview(layers: Arrays, facts: Arrays) -> Image.Image:
    """Labels are outlined. A window of frames shows its first and its last, with the target ringed."""
    rows, columns = layers["image"].shape[2:]
    size = (np.array([columns, rows]) * _SIDE_PX / max(rows, columns)).round().clip(1).astype(int)
    by_sample = [
        _tiles(*sample, size) for sample in zip(each_sample(layers), each_sample(facts), strict=True)
    ]
    each = len(by_sample[0])
    tiles = [tile for own in by_sample for tile in own]
    across = min(len(tiles), math.ceil(6 / each) * each)
    width, height = int(size[0]), int(size[1]) + CAPTION_PX
    sheet = Image.new("RGB", (across * width, -(-len(tiles) // across) * height))
    for place, tile in enumerate(tiles):
        tile.paste(sheet, place % across * width, place // across * height)
    return sheet


def _tiles(layers: Arrays, facts: Arrays, size: np.ndarray) -> list[Tile]:
    images, shape = layers["image"], (int(size[0]), int(size[1]))
    title = f"#{facts['index']}   patient {facts['patient']}   "
    if "clean" in layers:
        return [Tile.of(title + name, layers[name][0], None, shape) for name in ("image", "clean")]
    if "label" in layers:
        labels, structures = np.split(layers["label"], [len(images)])
        views = zip(np.ravel(facts["tube"]), images, labels, strict=True)
        return [
            Tile.of(f"{title}tube {tube}", image, label, shape, [*structures]) for tube, image, label in views
        ]
    tiles = []
    for frame in sorted({0, len(images) - 1}):
        column, row = (facts["target_px"][frame] + 0.5) * size / images.shape[:0:-1] - 0.5
        mark = np.hypot(np.arange(shape[1])[:, None] - row, np.arange(shape[0]) - column) <= _MARK_PX
        tiles.append(Tile.of(f"{title}frame {facts['frame'] + frame}", images[frame], mark, shape))
    return tiles
