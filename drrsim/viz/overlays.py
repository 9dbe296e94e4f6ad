"""Frames under their DRRs, to judge a match by eye. It needs Pillow, and no matplotlib."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from drrsim.viz.frames import Tile, fitted_size, sheet_of

_SIDE_PX = 448
# As shares of an image's side: the noise that is smoothed away, and the shading that is taken out.
_FINE_SHARE, _BROAD_SHARE = 1 / 300, 1 / 30


def overlay_sheet(
    frames: NDArray[np.float32],
    before: NDArray[np.float32],
    after: NDArray[np.float32],
    captions: Sequence[tuple[str, str]],
) -> Image.Image:
    """A row for each view, with a caption for its frame and one for its match.

    All are `[N, H, W]` and rise with the attenuation. Frames are NaN where they are unknown.
    """
    size, tiles = fitted_size(frames.shape[1:], _SIDE_PX), []
    for frame, *drrs, (name, verdict) in zip(frames, before, after, captions, strict=True):
        known = np.isfinite(frame)
        low, high = np.quantile(frame[known], (0.005, 0.995)) if known.any() else (0, 1)
        tiles.append(Tile(name, _greys(np.nan_to_num((frame - low) / max(high - low, 1e-20))), None, size))
        seen = _detail(frame, known)
        for drr, caption in zip(drrs, ("first guess: frame magenta, DRR green", verdict), strict=True):
            tiles.append(Tile(caption, np.stack([seen, _detail(drr, known), seen], axis=-1), None, size))
    return sheet_of(tiles, 3)


def _detail(image: NDArray[np.float32], known: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """With even contrast, so that the two images' tone curves do not show as colour."""
    from scipy.ndimage import gaussian_filter

    def mean(values: NDArray[np.floating], share: float) -> NDArray[np.floating]:
        sums, counts = (
            gaussian_filter(one, share * max(image.shape))
            for one in (np.where(known, values, 0), known * 1.0)
        )
        return sums / counts.clip(1e-6)

    detail = (mean(image, _FINE_SHARE) - mean(image, _BROAD_SHARE)) * known
    power = mean(detail**2, 2 * _BROAD_SHARE)
    return _greys((0.5 + 0.22 * detail / np.sqrt(power + 0.05 * power.mean() + 1e-20)) * known)


def _greys(shares: NDArray[np.floating]) -> NDArray[np.uint8]:
    return np.rint(255 * shares.clip(0, 1)).astype(np.uint8)
