"""Line integrals as the 8-bit images that training made of its own, through the same kernel."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from drrsim.engine.backends import CpuBackend
from drrsim.engine.tone import toned
from drrsim.geometry import Views
from drrsim.recorded.conversion import Attenuation

_BLOCKS = 8
# Of the error of a block's mean. Neighbouring pixels share some of their noise.
_LEAST_SIGNIFICANCE = 6


class Normaliser:
    """Each image gets its own window. With `keeps_window`, a sequence keeps that of its first."""

    def __init__(self, views: Views, keeps_window: bool = False) -> None:
        self._views, self._keeps_window, self._backend = views, keeps_window, CpuBackend(1)
        self._first: Attenuation | None = None

    def __call__(self, integrals: Attenuation) -> NDArray[np.uint8]:
        """A hidden pixel takes the nearest grey, since a black edge is like nothing in training."""
        first = integrals if self._first is None else self._first
        self._first = first if self._keeps_window else None
        both = integrals if first is integrals else np.concatenate([first, integrals])
        # The kernel takes what lies below zero for air.
        lifted = np.ascontiguousarray(both - np.fmin.reduce(first, axis=None), np.float32)
        images = toned(self._backend, lifted, self._views, leading_images=len(first))[0][-len(integrals) :]
        for image, is_hidden in zip(images, np.isnan(integrals), strict=True):
            if is_hidden.any() and not is_hidden.all():
                nearest = ndimage.distance_transform_edt(
                    is_hidden, return_distances=False, return_indices=True
                )
                image[:] = image[tuple(nearest)] * self._views.field_mask()
        return images


def is_featureless(integrals: Attenuation, field: NDArray[np.bool_]) -> bool:
    """Whether any image is only noise, as with the beam off. A window would stretch that into a picture."""
    for whole in np.where(field, integrals, np.nan):
        # Narrow blades would leave no whole block of the image.
        is_known = np.isfinite(whole)
        if not is_known.any():
            return True
        image = whole[is_known.any(axis=1)][:, is_known.any(axis=0)]
        rows, columns = (side // _BLOCKS for side in image.shape)
        if not rows or not columns:
            continue
        blocks = image[: rows * _BLOCKS, : columns * _BLOCKS].reshape(_BLOCKS, rows, _BLOCKS, columns)
        means, steps = blocks.mean(axis=(1, 3)), np.abs(np.diff(image[::4]))
        means, steps = means[np.isfinite(means)], steps[np.isfinite(steps)]
        if (
            len(means) < 2
            or means.std() <= _LEAST_SIGNIFICANCE * steps.mean() / np.sqrt(rows * columns) + 1e-6
        ):
            return True
    return False
