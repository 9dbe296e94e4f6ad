"""Scans that have left the HU scale are refused; padded scans and phantoms are not."""

import numpy as np
import pytest

from drrsim.errors import InputError
from drrsim.io.hounsfield import check_hounsfield

RADIUS = np.hypot(*(np.indices((128, 128)) - 63.5)) * np.ones((3, 1, 1))
NOISE = np.random.default_rng(0).normal(0, 15, RADIUS.shape)
SCAN = (np.interp(RADIUS, [6, 9, 20, 22, 44, 47], [900, 40, 40, -800, -800, 30]) + NOISE).round()
SCAN = np.where(RADIUS > 55, NOISE.round() - 1000, SCAN)


def padded(values, padding):
    return np.where(RADIUS > 64, padding, values)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (padded(SCAN + 1024, -1024), "offset by 1000"),
        (SCAN - 1024, "applied twice"),
        (padded(SCAN, -3024) - 1024, "applied twice"),
        (SCAN.clip(-1350, 150), "display window"),
        (SCAN.astype(np.int16).byteswap(), "byte order"),
    ],
)
def test_altered_scans_are_refused(values, message):
    with pytest.raises(InputError, match=message):
        check_hounsfield(values, "it")


@pytest.mark.parametrize("padding", [-1000, -1024, -2000, -2048, -3024, -32768])
@pytest.mark.parametrize(
    "values",
    [
        SCAN,
        np.full(RADIUS.shape, -1000),
        NOISE - 1000,
        np.where(RADIUS < 40, 0, -1000),
        np.where(RADIUS < 40, NOISE, -1000),
        np.interp(RADIUS, [38, 42], [0, -1000]),
        np.interp(RADIUS, [10, 12, 38, 42], [300, 0, 0, -1000]),
        np.select([RADIUS < 25, RADIUS < 30, RADIUS < 50], [1000, 300, 0], -1000),
    ],
    ids=["scan", "air", "noisy air", "water", "noisy water", "smooth water", "insert", "bone"],
)
def test_true_hu_pass(values, padding):
    check_hounsfield(padded(values, padding), "it")
