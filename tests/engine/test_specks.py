"""Beads and markers of a few voxels, in fields so small that they are most of the image."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from drrsim import Imager, Patient, Renderer, phantoms
from drrsim.bench.accuracy import BENT_ERROR_BOUND, ERROR_BOUNDS, relative_rms
from drrsim.engine.backends import CpuBackend
from tests.engine.scenes import AIR, at_origin, bent_truth, field_of, project, truth, waves

POSES = {"gantry": (45, 30, 17), "couch": (35, 3, 64)}
FIELD = field_of(waves)


def following(patient, point_mm):
    """With the isocentre where the field puts that point."""
    moved_mm = np.array(point_mm, float)
    for _ in range(50):
        moved_mm = point_mm - np.array(waves(*moved_mm))
    return Patient(patient.ct, None, moved_mm)


def bead_beside_a_block():
    hu = np.full((9, 9, 60), AIR)
    hu[4, 4, 30], hu[..., :15] = 3000, 0
    return at_origin(hu)


@pytest.mark.parametrize("method", ERROR_BOUNDS)
@pytest.mark.parametrize("parallel", [False, True])
def test_a_bead_beside_a_block(backend, method, parallel):
    patient, views = (
        bead_beside_a_block(),
        Imager.linac(shape=(24, 24), pixel_mm=0.3, parallel=parallel).views(**POSES),
    )
    error = relative_rms(project(patient, views, backend, method), truth(patient, views, method))
    assert error < ERROR_BOUNDS[method]


@pytest.mark.parametrize(
    ("bead_hu", "around_hu", "plate_hu"), [(3000, AIR, 0), (0, AIR, 0), (-820, AIR, AIR), (-400, -950, -950)]
)
def test_a_bead_that_is_faint_or_close_to_a_plate(bead_hu, around_hu, plate_hu):
    hu = np.full((15, 15, 60), around_hu)
    hu[..., :15], hu[..., 33] = 0, plate_hu
    without, views = at_origin(hu.copy()), Imager.linac(shape=(24, 24), pixel_mm=0.3).views(**POSES)
    hu[7, 7, 30] = bead_hu
    # The bead's own shadow, since the plate is sampled as the rest of the volume is.
    shadow = project(at_origin(hu), views, CpuBackend()) - project(without, views, CpuBackend())
    expected = truth(at_origin(hu), views) - truth(without, views)
    assert relative_rms(shadow, expected) < ERROR_BOUNDS["trilinear"]


@cache
def bent(scene):
    """A number is a gold marker's diameter."""
    if scene == "bead":
        patient, pixel_mm = following(bead_beside_a_block(), (0.5, 0, 0)), 0.5
    elif scene == "dense specks":
        hu = np.where(np.random.default_rng(0).random((20, 24, 22)) < 0.03, 3000, AIR)
        patient, pixel_mm = at_origin(hu, (1.5, 1.5, 2)), 3
    else:
        lung = at_origin(np.full((16, 40, 40), -800), (0.7, 0.7, 2))
        marked = phantoms.insert_markers(lung, [(0.2, 0.1, 0.4)], diameter_mm=scene)
        patient, pixel_mm = following(marked, (0, 0, 0)), 1.2
    views = Imager.linac(shape=(9, 9), pixel_mm=pixel_mm).views(**POSES)
    return patient, views, bent_truth(patient, views, FIELD, refinement=8)


@pytest.mark.parametrize("scene", ["bead", "dense specks", 1.5, 5.0])
def test_bent_rays(backend, scene):
    patient, views, expected = bent(scene)
    integrals = Renderer(patient, backend=backend, extend=False).project(views, FIELD)
    assert relative_rms(backend.to_numpy(integrals), expected) < BENT_ERROR_BOUND


@pytest.mark.parametrize("diameter_mm", [1.5, 5])
def test_a_gold_marker_in_a_real_chest(lung_patient, diameter_mm):
    (point_mm,) = phantoms.marker_points_mm(lung_patient, count=1)
    marked = phantoms.insert_markers(lung_patient, [point_mm], diameter_mm=diameter_mm)
    patient, views = (
        Patient(marked.ct, None, point_mm),
        Imager.linac(shape=(14, 14), pixel_mm=1).views(gantry=(45, 100), couch=10),
    )
    assert relative_rms(Renderer(patient).project(views), truth(patient, views)) < ERROR_BOUNDS["trilinear"]


def test_a_crop_and_a_batch_have_the_same_bits(backend):
    hu = np.where(np.random.default_rng(1).random((12, 14, 16)) < 0.02, 3000, AIR)
    renderer, views = (
        Renderer(at_origin(hu), backend=backend),
        Imager.linac(shape=(20, 70), pixel_mm=0.4).views(**POSES),
    )
    for field in (None, FIELD):
        whole = backend.to_numpy(renderer.project(views, field))
        part = backend.to_numpy(renderer.project(views[1].crop(3, 21, (15, 47)), field))
        assert_array_equal(part[0], whole[1, 3:18, 21:68])


def test_averaged_pixels_keep_a_bead():
    patient, views = bead_beside_a_block(), Imager.linac(shape=(6, 6), pixel_mm=3, parallel=True).views()
    fine = Renderer(patient).project(views.resized((180, 180)))
    assert_allclose(Renderer(patient, antialias=True).project(views).mean(), fine.mean(), rtol=0.01)
