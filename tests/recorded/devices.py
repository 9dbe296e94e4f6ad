"""Frames as a device would save them."""

import numpy as np
from PIL import Image

from drrsim.fluoro import FlatPanel


def raw(integrals, views, seed=0, dose_ugy=10):
    """16 bits, linear in the dose."""
    panel = FlatPanel(dose_ugy).with_field_of(views)
    counts = panel.counts(np.ascontiguousarray(integrals, np.float32), seed)
    return np.rint(counts * 50_000 / panel.photons).clip(0, 65535).astype(np.uint16)


def saved(folder, frames, numbers=None):
    folder.mkdir(parents=True)
    for number, frame in zip(range(len(frames)) if numbers is None else numbers, frames, strict=True):
        Image.fromarray(np.ascontiguousarray(frame)).save(folder / f"kv_{number}.png", compress_level=1)
    return folder


def with_spot(integrals, column, row, radius_px, peak=1.5):
    """The shadow of a ball."""
    rows, columns = np.indices(integrals.shape[-2:])
    return integrals + peak * np.sqrt(
        np.maximum(1 - (np.hypot(rows - row, columns - column) / radius_px) ** 2, 0)
    ).astype("f4")
