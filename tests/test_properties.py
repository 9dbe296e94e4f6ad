"""What must hold for any input. Each case is drawn from its seed."""

from itertools import permutations

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from drrsim import Imager, Patient, Renderer, Volume
from drrsim.anatomy.contours import enclosed_mm3, fill_contours
from drrsim.geometry import PATIENT_POSITIONS, Setup
from drrsim.io import read_frames, write_rt_images
from tests.engine.scenes import centred


@pytest.fixture(params=range(20))
def rng(request):
    return np.random.default_rng(request.param)


def any_views(rng, count=3, parallel=False):
    shape, pixel_mm = rng.integers(8, 40, 2), rng.uniform(1, 4, 2)
    if rng.random() < 0.3 and not parallel:
        imager = Imager.room(rng.normal(size=(1, 3)) * 200 + (900, -700, -1200), 3500, shape, pixel_mm)
    else:
        tilt_deg = rng.uniform(-20, 20, 3) * (rng.random(3) < 0.5)
        distances_mm = rng.uniform((700, 1200), (1100, 1800))
        imager = Imager.linac(
            *distances_mm,
            shape,
            pixel_mm,
            offset_mm=rng.uniform(-9, 9, 2),
            tilt_deg=tilt_deg,
            parallel=parallel,
        )
    gantry, couch = rng.uniform(-360, 360, (2, count))
    return imager.views(
        gantry * imager.on_gantry, couch, *rng.uniform(-5, 5, (2, count)), rng.uniform(-9, 9, (count, 3))
    )


def any_setup(rng):
    return Setup(rng.uniform(-500, 500, 3), rng.choice(list(PATIENT_POSITIONS)))


def test_points_come_back_from_their_pixels(rng):
    views, setup = any_views(rng, parallel=rng.random() < 0.3), any_setup(rng)
    points_mm = setup.isocenter + rng.uniform(-100, 100, (10, 3))
    np.testing.assert_allclose(
        views.triangulate(views.project(points_mm, setup), setup), points_mm, atol=1e-7
    )


def test_views_come_back_from_their_matrices_and_from_the_room(rng):
    views, setup = any_views(rng), any_setup(rng)
    points_mm, pose = setup.isocenter + rng.uniform(-100, 100, (10, 3)), views.poses[0]
    posed = {
        "couch": pose["couch_deg"],
        "pitch": pose["pitch_deg"],
        "roll": pose["roll_deg"],
        "shift_mm": pose["shift_mm"],
    }
    in_room = Imager.from_vectors(*views.vectors_in_room()[0], views.shape)
    # For this patient, LPS (x, z, −y) is the room.
    matrix = in_room.views().matrices(Setup(np.zeros(3)))[0][:, [0, 2, 1, 3]] * (1, 1, -1, 1)
    for imager in (in_room, Imager.from_matrices(matrix * rng.normal(), views.shape)):
        found = imager.views(**posed).project(points_mm, setup)
        np.testing.assert_allclose(found[0], views.project(points_mm, setup)[0], atol=1e-6)


def test_views_come_back_from_rt_images(rng, tmp_path):
    views, setup = any_views(rng).crop(*rng.integers(0, 3, 2), (5, 6)), any_setup(rng)
    write_rt_images(tmp_path, np.zeros((3, 5, 6), np.uint8), views, setup)
    recording = read_frames(tmp_path)
    other = Setup(setup.isocenter + rng.uniform(-20, 20, 3), recording.position)
    found = recording.views(other)
    np.testing.assert_allclose(found.vectors_lps(other), views.centered().vectors_lps(setup), atol=5e-4)
    np.testing.assert_allclose(found.poses["couch_deg"], views.poses["couch_deg"] % 360, atol=1e-6)


@pytest.mark.parametrize("method", ["trilinear", "siddon"])
def test_an_image_does_not_depend_on_how_its_volume_is_stored(rng, method):
    ct = centred(rng.integers(-1000, 1000, rng.integers(4, 20, 3)), rng.uniform(1, 4, 3))
    ct = Volume(ct.array, ct.spacing, ct.origin, Rotation.random(rng=rng).as_matrix())
    order, signs = list(list(permutations(range(3)))[rng.integers(6)]), rng.choice([-1, 1], 3)
    array = ct.array.T.transpose(order)[:: signs[0], :: signs[1], :: signs[2]].T
    first = np.zeros(3)
    first[order] = np.where(signs < 0, np.subtract(array.shape[::-1], 1), 0)
    array = array.astype(rng.choice(["i2", ">i2", "i8", "f4", "f8"]), order=rng.choice(["C", "F", "K"]))
    stored = Volume(array, ct.spacing[order], ct.to_lps(first), ct.direction[:, order] * signs)
    views = any_views(rng)
    one, other = (
        Renderer(Patient(volume, isocenter=ct.center_mm), method).project(views) for volume in (ct, stored)
    )
    assert one.max() > 0.05
    np.testing.assert_allclose(other, one, atol=1e-5 * one.max())


@pytest.mark.parametrize(("method", "tolerance"), [("trilinear", 2e-3), ("siddon", 1e-4)])
def test_projection_is_linear(rng, method, tolerance):
    """Below water, attenuation is in proportion to HU + 1000."""
    first, second = rng.integers(0, 200, (2, *rng.integers(6, 20, 3)))
    spacing, views, (a, b) = rng.uniform(1, 4, 3), any_views(rng), rng.integers(1, 3, 2)

    def projected(density):
        return Renderer(Patient(centred(density - 1000, spacing)), method).project(views)

    whole, parts = projected(a * first + b * second), a * projected(first) + b * projected(second)
    assert np.linalg.norm(whole - parts) < tolerance * np.linalg.norm(whole)


def test_a_contour_keeps_its_area_and_centroid(rng):
    def star(radii_mm):
        turns = (np.arange(count := rng.integers(6, 40)) + rng.random(count) * 0.9) / count * 2 * np.pi
        return rng.uniform(*radii_mm, (count, 1)) * np.column_stack([np.cos(turns), np.sin(turns)])

    def shoelace(points):
        following = np.roll(points, -1, axis=0)
        crossed = points[:, 0] * following[:, 1] - points[:, 1] * following[:, 0]
        return crossed.sum() / 2, crossed @ (points + following) / 6

    outer, hole, spacing = star((12, 25)), star((1, 5)), rng.uniform(0.6, 3, 3)
    (area_mm2, moment), (hole_mm2, hole_moment) = shoelace(outer), shoelace(hole)
    grid = Volume(
        np.zeros((3, 100, 110)), spacing, rng.normal(size=3) * 99, Rotation.random(rng=rng).as_matrix()
    )
    center_mm = grid.to_lps((*rng.uniform(48, 52, 2), 1))
    contours = [
        center_mm + points[:: rng.choice([-1, 1])] @ grid.direction[:, :2].T for points in (outer, hole)
    ]
    mask, expected_mm3 = fill_contours(contours, grid), (area_mm2 - hole_mm2) * spacing[2]
    assert mask.array.sum(dtype=float) * mask.voxel_mm3 == pytest.approx(expected_mm3, rel=1e-5)
    assert enclosed_mm3(contours, grid.to_lps([(0, 0, z) for z in range(3)])) == pytest.approx(expected_mm3)
    centroid_mm = center_mm + grid.direction[:, :2] @ (moment - hole_moment) / (area_mm2 - hole_mm2)
    np.testing.assert_allclose(mask.centroid_mm(), centroid_mm, atol=0.1)
