from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from drrsim.errors import InputError
from drrsim.geometry import Imager, Setup

PATIENT = SimpleNamespace(isocenter=np.zeros(3), position="HFS")
# The 4×4 map from the fixed frame to that patient's coordinates.
LPS_FROM_FIXED = np.array([[1, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 1]])
POINTS_MM = np.random.default_rng(0).uniform(-100, 100, (7, 3))
AWKWARD = Imager.linac(
    900, 1400, (48, 75), (0.7, 1.9), offset_mm=(40, -9), tilt_deg=(7, -11, 25), tube_angles_deg=(10, 80)
)
UPRIGHT = {
    "source_mm": (0, 0, 1000),
    "center_mm": (0, 0, -500),
    "column_step_mm": (2, 0, 0),
    "row_step_mm": (0, -3, 0),
    "shape": (4, 6),
}


def test_vectors_can_describe_a_linac():
    custom, linac = Imager.from_vectors(**UPRIGHT, on_gantry=True), Imager.linac(1000, 1500, (4, 6), (3, 2))
    assert_allclose(custom.views(33, 21).vectors, linac.views(33, 21).vectors)


def test_vectors_broadcast_over_tubes():
    imager = Imager.from_vectors(**{**UPRIGHT, "source_mm": [(0, 0, 1000), (300, 0, 1000)]})
    assert imager.tubes == (1, 2)
    assert_allclose(imager.views().project((0, 0, 0), PATIENT), [(2.5, 1.5), (2.5 - 150 / 2, 1.5)])


@pytest.mark.parametrize("scale", [1, -1, 1e-9, -3e7])
@pytest.mark.parametrize("sid_mm", [None, 1234])
def test_any_matrix_projects_as_it_says(scale, sid_mm):
    # Skewed pixels and mirrored panels are among these.
    matrices = np.random.default_rng(1).normal(size=(8, 3, 4)) * (1, 1, 1, 0) + [[0, 0, 0, 5]]
    matrices[:, :2] *= 300
    matrices[:, 2, 3] = 1000
    scaled = np.einsum("nij,pj->npi", matrices @ LPS_FROM_FIXED.T, np.c_[POINTS_MM, np.ones(7)])
    views = Imager.from_matrices(matrices * scale, (48, 75), sid_mm).views()
    assert_allclose(views.project(POINTS_MM, PATIENT), scaled[..., :2] / scaled[..., 2:], atol=1e-8)


def test_matrices_give_back_the_imager_that_made_them():
    source, center, column_step, row_step = AWKWARD.vectors[0]
    normal = np.cross(column_step, row_step)
    sid_mm = (center - source) @ normal / np.linalg.norm(normal)
    matrices = AWKWARD.views().matrices(PATIENT) @ LPS_FROM_FIXED * [[[-7]], [[0.01]]]
    rebuilt = Imager.from_matrices(matrices, AWKWARD.shape, sid_mm, on_gantry=True)
    assert_allclose(rebuilt.views(33, 21).vectors, AWKWARD.views(33, 21).vectors, atol=1e-8)


def test_a_matrix_without_a_distance_puts_the_isocenter_midway():
    matrix = Imager.linac(700, 900).views().matrices(PATIENT)[0] @ LPS_FROM_FIXED
    assert_allclose(Imager.from_matrices(matrix, (256, 256)).vectors[0, 1], (0, 0, -700), atol=1e-9)


def test_resizing_keeps_the_edges_of_the_panel():
    before = AWKWARD.views(33).project(POINTS_MM, PATIENT)
    after = AWKWARD.resized((96, 25)).views(33).project(POINTS_MM, PATIENT)
    assert_allclose((after + 0.5) / (25, 96), (before + 0.5) / (75, 48))


def test_resizing_scales_the_field():
    assert Imager.preset("synctrax").resized((64, 64)).field_radius_px == 31


def test_tubes_come_in_the_order_asked_for():
    views = Imager.preset("synctrax", (4, 2)).views()
    assert views.poses["tube"].tolist() == [4, 2]
    assert_allclose(views.vectors[:, 0], [(-1332, -844, -1504), (1332, 844, -1504)])


def test_poses_broadcast_and_the_tube_varies_fastest():
    shifts_mm = [(1, 2, 3), (4, 5, 6), (7, 8, 9)]
    views = AWKWARD.views(gantry=[[10], [20]], couch=range(0, 90, 30), pitch=2, roll=-1, shift_mm=shifts_mm)
    assert views.poses["tube"].tolist() == [1, 2] * 6
    assert views.poses["gantry_deg"].tolist() == [10] * 6 + [20] * 6
    assert views.poses["couch_deg"].tolist() == [0, 0, 30, 30, 60, 60] * 2
    assert_array_equal(views.poses["shift_mm"][::2], shifts_mm * 2)
    for vectors, (tube, *pose) in zip(views.vectors, views.poses, strict=True):
        assert_allclose(vectors, AWKWARD.views(*pose).vectors[tube - 1], atol=1e-10)


def test_right_angles_are_exact():
    vectors = Imager.linac().views(gantry=[90, 180, -90, 450], couch=[[0], [90], [270]]).vectors
    assert (np.count_nonzero(vectors, axis=-1) == 1).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Imager.preset("halcyon"), "unknown imager.*synctrax"),
        (lambda: Imager.preset("synctrax", (0, 1)), "a tube must be from 1 to 4"),
        (lambda: Imager.preset("synctrax", (1.5,)), "whole number"),
        (lambda: Imager.linac(sad_mm=0), "sad_mm must be above zero"),
        (lambda: Imager.linac(sid_mm=np.nan), "sid_mm holds NaN"),
        (lambda: Imager.linac(sad_mm=1e9, sid_mm=2e9), "reaches more than"),
        (lambda: Imager.linac(shape=256), "rows, columns"),
        (lambda: Imager.linac(shape=(0, 4)), "rows must be from"),
        (lambda: Imager.linac(shape=(4, 10**6)), "columns must be from"),
        (lambda: Imager.linac(shape=(4.5, 4)), "whole number"),
        (lambda: Imager.linac(pixel_mm=-1), "pixel_mm must be above zero"),
        (lambda: Imager.linac(pixel_mm=(1, 1, 1)), "pixel_mm must be one number"),
        (lambda: Imager.linac(offset_mm=5), "offset_mm must be 2 numbers"),
        (lambda: Imager.linac(tilt_deg=(90, 0, 0)), "detector's plane"),
        (lambda: Imager.linac(tube_angles_deg=()), "tubes"),
        (lambda: Imager.linac(field_radius_px=0), "field_radius_px"),
        (lambda: Imager.room((0, 0, 1000), 1500, (4, 4), 1), "vertical beam"),
        (lambda: Imager.from_vectors(**{**UPRIGHT, "row_step_mm": (1, 0, 0)}), "rows run along"),
        (lambda: Imager.from_vectors(**{**UPRIGHT, "source_mm": (0, 0)}), "source_mm must be"),
        (lambda: Imager.from_matrices(np.eye(4), (4, 4)), r"\[3, 4\]"),
        (lambda: Imager.from_matrices(np.eye(4)[[0, 0, 3]], (4, 4)), "no source point"),
        (lambda: Imager.from_matrices(np.eye(4)[:3], (4, 4)), "no source point"),
        (lambda: Imager.preset("synctrax").resized((64, 32)), "circular field"),
        (lambda: Imager.preset("synctrax").views(gantry=10), "fixed in the room"),
        (lambda: AWKWARD.views(gantry=[0, 1], couch=[0, 1, 2]), r"gantry \(2,\), couch \(3,\)"),
        (lambda: AWKWARD.views(gantry=[]), "number of views"),
        (lambda: AWKWARD.views(couch=np.inf), "couch holds NaN or infinity"),
        (lambda: AWKWARD.views(roll="left"), "roll must be numeric"),
        (lambda: AWKWARD.views(shift_mm=5), "axis of 3"),
        (lambda: AWKWARD.views(shift_mm=(0, 0, 1e30)), "shift_mm reaches"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_distances_that_end_the_rays_early_are_refused():
    with pytest.raises(InputError, match="swapped"):
        Imager.linac(1500, 1000)
    with pytest.raises(InputError, match="past the isocentre"):
        Imager.room((600, 0, -800), 1000, (8, 8), 1)


@pytest.mark.parametrize("tubes", [[], [1, 1], [5], [1.5]])
def test_bad_choices_of_tubes(tubes):
    with pytest.raises(InputError, match="tube"):
        Imager.preset("synctrax", tubes)


@pytest.mark.parametrize("name", ["orthogonal", "coronal", "exactrac"])
def test_a_cropped_imager_sees_what_the_crop_of_its_views_does(name):
    imager, setup = Imager.preset(name), Setup(np.zeros(3))
    whole, part = (
        one.views(couch=20).project((9, -14, 30), setup)
        for one in (imager, imager.cropped(40, 100, (90, 64)))
    )
    assert part == pytest.approx(whole - (100, 40))
