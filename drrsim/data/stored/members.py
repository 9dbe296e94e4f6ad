"""A sample as the files of a shard, and back."""

import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from drrsim.io.output.encoding import png_bytes

Arrays = dict[str, NDArray[Any]]
Files = dict[str, bytes]


def plain(facts: Arrays) -> dict[str, Any]:
    return {name: values.tolist() for name, values in facts.items()}


def encode(layers: Arrays, facts: Arrays, is_film: bool) -> Files:
    """By what follows the sample's key in their names. Channels are numbered where there are several."""
    files = {}
    for name, images in layers.items():
        if is_film or images.dtype == np.float32:
            np.save(file := io.BytesIO(), images, allow_pickle=False)
            files[f"{name}.npy"] = file.getvalue()
        elif len(images) == 1:
            files[f"{name}.png"] = png_bytes(images[0])
        else:
            files |= {f"{name}.{view}.png": png_bytes(image) for view, image in enumerate(images)}
    return files | {"json": json.dumps(plain(facts), separators=(",", ":")).encode()}


def decode(files: Mapping[str, bytes]) -> tuple[Arrays, Arrays]:
    """The layers and the facts, as `encode` was given them."""
    parts: dict[str, list[NDArray[Any]]] = {}
    for ending, content in files.items():
        name = ending.partition(".")[0]
        if ending.endswith(".npy"):
            parts[name] = [np.load(io.BytesIO(content), allow_pickle=False)]
        elif ending.endswith(".png"):
            image = np.asarray(Image.open(io.BytesIO(content), formats=["PNG"]))[None]
            parts.setdefault(name, []).append(image > 0 if name == "label" else image)
    facts = {name: np.array(values) for name, values in json.loads(files["json"]).items()}
    return (
        {name: np.concatenate(images) for name, images in parts.items()},
        {
            name: values.astype(np.float32) if values.dtype == float else values
            for name, values in facts.items()
        },
    )
