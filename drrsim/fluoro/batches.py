"""What the degradations take: a batch of images, and the numbers that fix its noise."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from drrsim.arguments import MAX_SEED, whole
from drrsim.engine.backends import Array
from drrsim.engine.backends.arrays import dtype_name
from drrsim.errors import InputError
from drrsim.geometry.views import image_shape


def batch_shape(images: Array, name: str, dtype: str) -> tuple[int, int, int]:
    shape, found = tuple(getattr(images, "shape", ())), dtype_name(images)
    if len(shape) != 3 or not all(shape) or found != dtype:
        raise InputError(f"{name} must be a {dtype} array [N, H, W], not {found} of shape {shape}")
    return (shape[0], *image_shape(shape[1:]))


def noise_indices(first_index: ArrayLike, count: int) -> NDArray[np.int64]:
    """Their bits are what counts, so those from 2⁶³ on pass as negative."""
    if not np.ndim(first_index):
        first = np.uint64(whole("first_index", first_index, 0, MAX_SEED - count))
        return (first + np.arange(count, dtype=np.uint64)).view(np.int64)
    indices = np.asarray(first_index)
    if indices.shape != (count,) or indices.dtype.kind not in "iu":
        raise InputError(f"first_index must be a whole number, or one for each of the {count:,} images")
    return indices.astype(np.int64)
