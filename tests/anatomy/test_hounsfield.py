"""Scans that have left the HU scale are refused; padded scans and phantoms are not."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from drrsim import InputError, Patient, Volume
from drrsim.anatomy.hounsfield import check_hounsfield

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
        (np.clip((SCAN + 1000) / 2000, 0, 1), "normalised"),
        (SCAN / 1000, "normalised"),
        ((SCAN - SCAN.mean()) / SCAN.std(), "normalised"),
        (np.where(RADIUS < 1, 70, SCAN / 500), "normalised"),
        (RADIUS < 40, "normalised"),
        (np.interp(SCAN, [-1000, 1000], [0, 255]).astype(np.uint8), "0 … 255"),
        (np.interp(SCAN, [-1000, 1000], [0, 65535]).astype(np.uint16), "no negative values"),
        (SCAN + 1000, "offset by 1000"),
        (np.where(RADIUS < 12, SCAN + 1000, 0), "offset by 1000"),
        (np.where(RADIUS < 40, 1000, 0), "offset by 1000"),
    ],
)
def test_altered_scans_are_refused(values, message):
    altered, scan = Volume(values, (1, 1, 1)), Volume(SCAN, (1, 1, 1))
    with pytest.raises(InputError, match=f"the CT is not in HU.*{message}"):
        Patient(altered)
    with pytest.raises(InputError, match=f"phase 1 is not in HU.*{message}"):
        Patient(scan, phases=[scan, altered])


@pytest.mark.parametrize(
    ("medium_hu", "bead_hu"),
    [(0, 0), (-1000, -1000), (1000, 1000), (-1000, 3000), (40, 3000), (0, -100), (0, 35)],
)
def test_a_uniform_block_may_hold_a_bead(medium_hu, bead_hu):
    values = np.full((70, 70, 70), medium_hu, np.int16)
    values[30, 31, 33] = bead_hu
    Patient(Volume(values, (1, 1, 1)))


def test_a_tank_of_water_needs_no_air():
    Patient(Volume(np.select([RADIUS < 20, RADIUS < 40], [500, -100], 0), (1, 1, 1)))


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


def test_a_phantoms_densest_part_is_not_clipped_bone():
    radius = np.linalg.norm(np.indices((48, 48, 48)) - 23.5, axis=0)
    water = np.random.default_rng(0).normal(0, 20, radius.shape)
    for values in (
        gaussian_filter(np.where(radius < 15, 300.0, -1000), 1.5),
        gaussian_filter(np.select([radius < 12, radius < 20], [800.0, 0], -1000), 1),
        np.select([radius < 8, radius < 20], [700, water], -1000),
    ):
        Patient(Volume(values, (1, 1, 1)))
