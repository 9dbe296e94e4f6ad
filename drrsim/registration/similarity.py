"""How well DRRs match frames: a correlation in each small patch, and its slope and curvature.

Each patch has its own gain, offset and ramp. So the beam's energy, scatter, vignetting and the detector's
response hardly count. A patch that matches well weighs more, so moved organs and foreign objects count less.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from drrsim.arguments import Floats

Images = NDArray[np.float32]

PATCH_PX = 8
_LEAST_KNOWN_SHARE = 0.6
# A DRR's patch with less than this share of the usual variance counts as flat.
_FLAT_SHARE = 1e-3
# Far from the match, a correlation says little about the curvature.
_LEAST_CORRELATION = 0.3


class Likeness(NamedTuple):
    """For each of K trials with P parameters."""

    score: Floats
    """`[K]`: what is maximised."""
    gradients: Floats
    """`[K, patches, P]`: each patch's part of the score's gradient."""
    curvature: Floats
    """`[K, P, P]`: the Gauss-Newton estimate of minus its Hessian."""
    correlations: Floats
    """`[K, patches]`, NaN where the DRR is flat."""


def _patches(images: NDArray[np.generic]) -> NDArray[np.generic]:
    """From `[..., H, W]` to `[..., down, across, side, side]`, without a copy."""
    *others, rows, columns = images.shape
    return images.reshape(*others, rows // PATCH_PX, PATCH_PX, columns // PATCH_PX, PATCH_PX).swapaxes(-3, -2)


class PatchedFrames:
    """`frames` are `[N, H, W]` in whole patches, and NaN where they are not to be matched."""

    def __init__(self, frames: Images, has_ramps: bool) -> None:
        patches = _patches(frames)
        self.places = np.nonzero(np.isfinite(patches).mean(axis=(-2, -1)) >= _LEAST_KNOWN_SHARE)
        values = patches[self.places].reshape(-1, PATCH_PX**2)
        known = np.isfinite(values)
        down, right = np.indices((PATCH_PX, PATCH_PX), np.float32).reshape(2, -1)
        rows = np.empty((len(values), 2 + 2 * has_ramps, PATCH_PX**2), np.float32)
        for place, row in enumerate([1, *[down, right] * has_ramps, np.where(known, values, 0)]):
            own = (row * known).astype(np.float32)
            # Twice, since a frame's detail may be a millionth of its level.
            for _ in range(2 * bool(place)):
                own -= (own[:, None] @ rows[:, :place].mT @ rows[:, :place])[:, 0]
            sizes = np.sqrt(np.vecdot(own, own))
            rows[:, place] = own / np.maximum(sizes, np.float32(1e-20))[:, None]
        # A saturated patch says nothing.
        varies = np.nanmax(values, axis=1, initial=-np.inf) > np.nanmin(values, axis=1, initial=np.inf)
        self.places = tuple(index[varies] for index in self.places)
        self._rows, self._known = rows[varies].mT.copy(), None if known.all() else known[varies, None]

    def __len__(self) -> int:
        return len(self._rows)

    @cached_property
    def signal_shares(self) -> Floats:
        """How much of each patch's variance is no noise, judged by how alike neighbouring pixels are."""
        detail = self._rows[..., -1].reshape(-1, PATCH_PX, PATCH_PX)
        products = (detail[:, 1:] * detail[:, :-1]).sum(axis=(1, 2)) + (
            detail[..., 1:] * detail[..., :-1]
        ).sum(axis=(1, 2))
        return products / 2 * PATCH_PX / (PATCH_PX - 1)

    def likeness(self, drrs: Images, jacobians: Images, softness: float) -> Likeness:
        """Of `[K, N, H, W]` and `[K, N, P, H, W]`. Less `softness` makes the best patches weigh more."""
        view, down, across = self.places
        count, channels = len(drrs), 1 + jacobians.shape[2]
        stack = np.empty((len(self), count, channels, PATCH_PX, PATCH_PX), np.float32)
        stack[:, :, 0] = np.moveaxis(_patches(drrs), 0, 3)[view, down, across]
        stack[:, :, 1:] = np.moveaxis(_patches(jacobians), (0, 2), (3, 4))[view, down, across]
        stack = stack.reshape(len(self), count, channels, PATCH_PX**2).swapaxes(0, 1)
        stack[:, :, 0] -= stack[:, :, 0, PATCH_PX * (PATCH_PX + 1) // 2, None].copy()
        if self._known is not None:
            stack *= self._known
        along = (stack @ self._rows).astype(float)
        products = stack @ stack.mT - along[..., :-1] @ along[..., :-1].mT

        variances = products[..., 0, 0].clip(0)
        flat = _FLAT_SHARE * variances.sum(axis=1, keepdims=True) / max(len(self), 1) + 1e-20
        per_size = 1 / np.sqrt(variances + flat)
        correlations = along[..., 0, -1] * per_size
        growths = products[..., 0, 1:] * per_size[..., None] ** 2
        slopes = along[..., 1:, -1] * per_size[..., None] - correlations[..., None] * growths
        slack = (1 + softness - correlations).clip(softness / 2)
        weights = correlations.clip(_LEAST_CORRELATION) / slack
        spreads = (weights * per_size**2)[:, None] @ products[..., 1:, 1:].reshape(
            count, len(self), (channels - 1) ** 2
        )
        curvature = spreads.reshape(count, channels - 1, -1) - (growths.mT * weights[:, None]) @ growths
        score = -np.log(slack / (1 + softness)).sum(axis=1)
        return Likeness(
            score, slopes / slack[..., None], curvature, np.where(variances > flat, correlations, np.nan)
        )
