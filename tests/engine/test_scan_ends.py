"""Continuing the patient past the scan's ends, against a scan that is really longer."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from drrsim import Imager, Patient, Renderer, Volume
from drrsim.bench.accuracy import (
    ANTIALIAS_ERROR_BOUND,
    BENT_ERROR_BOUND,
    ERROR_BOUNDS,
    lengthened,
    relative_rms,
    supersampled,
)
from tests.engine.scenes import AIR, WATER_PER_MM, at_origin, bent_truth, field_of, lumpy, truth, waves

PATIENT = at_origin(lumpy((8, 22, 20)), (1.5, 1.4, 2.5))
# Square to the body, oblique, and along it from the head and from the feet. The rays are 160 mm long.
VIEWS = Imager.linac(90, 160, (22, 26), 3.3).views(gantry=(20, 50, 90, 80, 270), couch=(0, 35, 90, 65, 70))
LONG = lengthened(PATIENT, 50)


@cache
def straight(method):
    return truth(LONG, VIEWS, method)


@pytest.mark.parametrize("method", ERROR_BOUNDS)
def test_the_end_slices_are_repeated(backend, method):
    integrals = backend.to_numpy(Renderer(PATIENT, method, backend).project(VIEWS))
    assert relative_rms(integrals, straight(method)) < ERROR_BOUNDS[method]


@cache
def bent():
    views, field = VIEWS.resized((11, 13)), field_of(waves, (40, 40, 100))
    return views, field, bent_truth(LONG, views, field)


def test_bent_rays_go_on_through_them(backend):
    views, field, expected = bent()
    integrals = backend.to_numpy(Renderer(PATIENT, backend=backend).project(views, field))
    assert relative_rms(integrals, expected) < BENT_ERROR_BOUND


@pytest.mark.parametrize("method", ERROR_BOUNDS)
def test_fine_pixels_bend_as_in_a_longer_scan(method):
    views, field = VIEWS.resized((132, 156)), field_of(waves, (40, 40, 100))
    expected = Renderer(LONG, method, extend=False).project(views, field)
    assert relative_rms(Renderer(PATIENT, method).project(views, field), expected) < BENT_ERROR_BOUND


def test_the_picture_does_not_wave_with_a_breath_along_the_body(backend):
    block = at_origin(np.pad(np.zeros((8, 10, 10)), ((0, 0), (2, 2), (2, 2)), constant_values=AIR), (2, 2, 2))
    views = Imager.linac(shape=(40, 8), pixel_mm=1, parallel=True).views()
    field = field_of(lambda x, y, z: (0, 0, 6 * np.sin(x / 15) + 3))
    integrals = backend.to_numpy(Renderer(block, backend=backend).project(views, field))
    assert_allclose(integrals, 20 * WATER_PER_MM, rtol=1e-3)


def test_averaged_pixels_see_the_same_patient():
    views = Imager.linac(900, 1200, (12, 10), 8).views(gantry=(20, 50), couch=(0, 35))
    expected = supersampled(Renderer(LONG, extend=False), views, None, 8)
    assert relative_rms(Renderer(PATIENT, antialias=True).project(views), expected) < ANTIALIAS_ERROR_BOUND


def test_a_crop_has_the_same_bits(backend):
    renderer = Renderer(PATIENT, backend=backend)
    for field in (None, field_of(waves)):
        whole = backend.to_numpy(renderer.project(VIEWS, field))
        assert_array_equal(
            backend.to_numpy(renderer.project(VIEWS.crop(2, 3, (9, 17)), field)), whole[:, 2:11, 3:20]
        )


@pytest.mark.parametrize("noise_hu", [0, 15])
def test_an_end_of_air_stays_air(noise_hu):
    hu = lumpy((8, 22, 20))
    hu[-1] = np.random.default_rng(0).normal(AIR, noise_hu, hu.shape[1:])
    views = Imager.linac(shape=(40, 8), pixel_mm=1, parallel=True).views()
    integrals = Renderer(at_origin(hu)).project(views)[0]
    assert not integrals[:14].any()
    assert_allclose(integrals[-1], Renderer(at_origin(hu), extend=False).project(views)[0, 23], rtol=1e-5)


def test_the_ends_are_those_along_the_body_however_the_ct_is_stored():
    ct = PATIENT.ct
    stored = Volume(ct.array.transpose(2, 0, 1), ct.spacing[[1, 2, 0]], ct.origin, np.eye(3)[:, [1, 2, 0]])
    expected = Renderer(PATIENT).project(VIEWS)
    assert_allclose(Renderer(Patient(stored, isocenter=(0, 0, 0))).project(VIEWS), expected, atol=2e-5)


def test_masks_are_not_extended():
    patient = Patient(PATIENT.ct, PATIENT.ct.with_array(PATIENT.ct.array > 0), (0, 0, 0))
    extended, alone = (Renderer(patient, extend=extend).render(VIEWS) for extend in (True, False))
    assert_array_equal(extended.thickness, alone.thickness)
    assert (extended.line_integral.sum((1, 2)) > 1.2 * alone.line_integral.sum((1, 2))).all()


def test_200_mm_of_a_real_chest_look_nearly_like_the_whole(lung_patient):
    ct, views = lung_patient.ct, Imager.preset("synctrax").resized((48, 48)).views(couch=range(0, 360, 30))
    slices = round(200 / ct.spacing[2])
    first = int(ct.to_index(lung_patient.isocenter)[2]) - slices // 2
    short = Volume(ct.array[first : first + slices], ct.spacing, ct.to_lps((0, 0, first)), ct.direction)
    expected, patient = Renderer(lung_patient).project(views), Patient(short, None, lung_patient.isocenter)
    extended, alone = (
        np.linalg.norm(Renderer(patient, extend=extend).project(views) - expected) / np.linalg.norm(expected)
        for extend in (True, False)
    )
    assert extended < 0.05 and extended < alone / 2
