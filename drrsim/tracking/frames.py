"""One time step's images as users give them, brought to what a run's networks read."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from drrsim.arguments import Floats
from drrsim.errors import InputError
from drrsim.fluoro.colour import corr_c2g
from drrsim.tracking.run import Run


def greys_of(run: Run, images: Any) -> tuple[NDArray[np.uint8], tuple[int, ...]]:
    """uint8 `[tubes, H, W]` at the run's size, and the size that they had."""
    try:
        is_on_gpu = hasattr(images, "__cuda_array_interface__")
        array = np.array(
            torch.as_tensor(images).cpu().numpy() if is_on_gpu else np.asarray(images), order="C"
        )
    except ValueError:
        raise InputError("the images of one time step must all have one size") from None
    shapes = [
        (len(run.imager.tubes), *shape) for shape in dict.fromkeys([run.imager.shape, run.full_imager.shape])
    ]
    if array.dtype != np.uint8 or array.shape[:3] not in shapes or array.shape[3:] not in ((), (3,)):
        raise InputError(
            f"this tracker takes uint8 images {' or '.join(str(list(shape)) for shape in shapes)}, one "
            f"for each tube, not {array.dtype} {list(array.shape)}"
        )
    greys = np.stack([*map(corr_c2g, array)]) if array.ndim == 4 else array
    return _resized(greys, run.imager.shape), greys.shape[1:]


def masks_at(masks: NDArray[np.bool_], shape: tuple[int, ...]) -> NDArray[np.bool_]:
    return masks if masks.shape[1:] == shape else _resized(masks * np.uint8(255), shape) > 127


def rescaled(pixels: Floats, shape: tuple[int, ...], new_shape: tuple[int, ...]) -> Floats:
    return (pixels + 0.5) * np.divide(new_shape, shape)[::-1] - 0.5


def _resized(images: NDArray[np.uint8], shape: tuple[int, ...]) -> NDArray[np.uint8]:
    if images.shape[1:] == shape:
        return images
    return functional.interpolate(torch.from_numpy(images)[:, None], shape, mode="bilinear", antialias=True)[
        :, 0
    ].numpy()
