"""C-arms, chest stands, distances and rigid poses, against formulas in the patient's own coordinates."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from drrsim.errors import InputError
from drrsim.geometry import PATIENT_POSITIONS, Imager, Setup, Views

ISOCENTER = np.array([12.0, -140.0, 655.0])
PRONE = Setup(ISOCENTER, "FFP")
POINTS_MM = ISOCENTER + np.random.default_rng(0).uniform(-100, 100, (7, 3))
C_ARM = Imager.c_arm(700, 1100, (61, 81), (2, 3))
PANEL = {"shape": (48, 75), "pixel_mm": (0.7, 1.9), "offset_mm": (40, -9), "tilt_deg": (7, -11, 25)}
TABLE = {"couch": 20, "pitch": 3, "roll": -2, "shift_mm": (5, -8, 13)}


@pytest.fixture(params=["cone", "parallel", "c-arm"])
def views(request):
    if request.param == "c-arm":
        return C_ARM.views(lao=[0, 70, -145], cranial=[0, 25, -40], **TABLE)
    return Imager.linac(900, 1400, **PANEL, parallel=request.param == "parallel").views([0, 70, 215], **TABLE)


@pytest.fixture(params=["any", "on end"])
def poses(request):
    """Standing the patient on end makes the couch angle and the roll turn about one axis."""
    on_end = Rotation.from_euler("x", [[90], [-90], [180]], degrees=True)
    turns = (Rotation.random(3, 1) if request.param == "any" else on_end).as_matrix()
    poses = np.tile(np.eye(4), (3, 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = turns, ISOCENTER - turns @ ISOCENTER + np.diag([30, -20, 10])
    return poses


def moved(poses, points_mm):
    return points_mm @ poses[:, :3, :3].mT + poses[:, None, :3, 3]


@pytest.mark.parametrize("position", PATIENT_POSITIONS)
def test_c_arm_angles_are_the_panels_longitude_and_latitude(position):
    lao, cranial = np.array([[0, 90, -90, 0, 45, -30, 170], [0, 0, 0, 30, 25, -35, 80]])
    views, patient = C_ARM.views(lao=lao, cranial=cranial), Setup(ISOCENTER, position)
    a, b = np.radians([lao, cranial])
    to_panel = np.stack([np.sin(a) * np.cos(b), -np.cos(a) * np.cos(b), np.sin(b)], axis=1)
    right = np.stack([np.cos(a), np.sin(a), 0 * a], axis=1)
    up, offsets = np.cross(to_panel, right), (POINTS_MM - ISOCENTER).T
    assert_allclose(up[0], (0, 0, 1))
    scale = 1100 / (700 + to_panel @ offsets)
    expected = np.stack([40 + right @ offsets * scale / 3, 30 - up @ offsets * scale / 2], axis=-1)
    assert_allclose(views.project(POINTS_MM, patient), expected)
    assert_allclose(views.c_arm_angles_deg(patient), [lao, cranial], atol=1e-8)
    assert_allclose(C_ARM.views(rao=-lao, caudal=-cranial).vectors, views.vectors)
    for stored in ({"matrices": views.matrices(patient)}, {"matrices": [*views.matrices(patient) * -3]}):
        given = None if hasattr(stored["matrices"], "shape") else patient
        again = Imager.from_matrices(**stored, shape=views.shape, sid_mm=1100, patient=given).views()
        assert_allclose(again.vectors_lps(patient), views.vectors_lps(patient), atol=1e-7)
        assert_allclose(again.vectors, views.vectors_as_scanned(patient), atol=1e-7)


@pytest.mark.parametrize("position", PATIENT_POSITIONS)
@pytest.mark.parametrize(
    ("name", "to_source", "right"),
    [
        ("Chest PA", (0, 1, 0), (1, 0, 0)),
        ("chest_lateral", (-1, 0, 0), (0, 1, 0)),
        ("CArm", (0, 1, 0), (1, 0, 0)),
    ],
)
def test_images_hang_as_a_radiographer_hangs_them(name, to_source, right, position):
    views = Imager.preset(name).views()
    source, _, column_step, row_step = views.vectors_lps(Setup(np.zeros(3), position))[0]
    for vector, expected in ((source, to_source), (column_step, right), (row_step, (0, 0, -1))):
        assert_allclose(vector / np.linalg.norm(vector), expected, atol=1e-12)
    assert views.sid_mm == pytest.approx(1200 if name == "CArm" else 1800)


def test_distances_move_the_source_and_the_panel_as_a_constructor_does():
    sad_mm, sid_mm = [600, 1000, 1250], [1300, 1000, 1800]
    for parallel in (False, True):
        views = Imager.linac(900, 1400, **PANEL, parallel=parallel).views([0, 70, 215], **TABLE)
        made = [
            Imager.linac(sad, sad + beyond, **PANEL, parallel=parallel).views(gantry, **TABLE)
            for sad, beyond, gantry in zip(sad_mm, [500, 100, 700], [0, 70, 215], strict=True)
        ]
        expected = Views.joined(made)
        assert_allclose(expected.sad_mm, sad_mm)
        assert_allclose(views.at_distances(sad_mm, expected.sid_mm).vectors, expected.vectors, atol=1e-9)
    views = C_ARM.views(lao=[0, 20, 40], cranial=15, **TABLE)
    assert_allclose(
        views.at_distances(sad_mm, sid_mm).pixel_at_isocenter_mm(), 6**0.5 * np.divide(sad_mm, sid_mm)
    )
    assert_allclose(views.at_distances(sad_mm=500).sid_mm, 1100)
    assert_allclose(views.at_distances(sid_mm=900).sad_mm, 700)


def test_posed_views_see_the_moved_patient(views, poses):
    posed = views.posed(poses, PRONE)
    expected = [views[n].project(points, PRONE)[0] for n, points in enumerate(moved(poses, POINTS_MM))]
    assert_allclose(posed.project(POINTS_MM, PRONE), expected, atol=1e-7)
    assert_allclose(moved(poses, posed.isocenter_mm(PRONE)[:, None])[:, 0], views.isocenter_mm(PRONE))
    assert_allclose(posed.pixel_at_isocenter_mm(), views.pixel_at_isocenter_mm())
    assert_allclose([posed.sad_mm, posed.sid_mm], [views.sad_mm, views.sid_mm])
    assert_allclose(posed.vectors_in_room(), views.vectors_in_room(), atol=1e-8)


@pytest.mark.parametrize("table", [{}, TABLE])
def test_a_posed_table_shifts_and_turns_from_where_it_stands(poses, table):
    imager = Imager.linac(900, 1400, **PANEL)
    posed = imager.views([0, 70, 215], **table).posed(poses, PRONE)
    _, gantry, couch, pitch, roll, shift_mm = (posed.poses[name] for name in posed.poses.dtype.names)
    expected = imager.views(gantry + 5, couch - 7, pitch + 2, roll + 3, np.add(shift_mm, (4, 5, 6)))
    assert_allclose(posed.shifted((4, 5, 6)).turned(5, -7, 2, 3).vectors, expected.vectors, atol=1e-8)


def test_pose_from_undoes_posed(views, poses):
    assert_allclose(views.posed(poses, PRONE).pose_from(views, PRONE), poses, atol=1e-8)
    found = views.pose_from(views[0], PRONE)
    assert_allclose(views[[0, 0, 0]].posed(found, PRONE).vectors, views.vectors, atol=1e-8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Imager.linac().views(lao=10), "for a C-arm"),
        (lambda: Imager.preset("chest-lateral").views(caudal=10), "for a C-arm"),
        (lambda: C_ARM.views(lao=10, rao=10), "not both"),
        (lambda: C_ARM.views(caudal=91), "at most 90"),
        (lambda: C_ARM.views(lao=[1, 2], cranial=[1, 2, 3]), r"lao \(2,\), cranial \(3,\)"),
        (lambda: C_ARM.views().at_distances(1200), "in front of the isocentre"),
        (lambda: C_ARM.views().at_distances(sid_mm=[900, 1000]), "must be 1 numbers"),
        (lambda: C_ARM.views().at_distances(0), "above zero"),
        (lambda: C_ARM.views().at_distances(sid_mm=1e9), "reaches more"),
        (lambda: C_ARM.views().pose_from(C_ARM.views(lao=[1, 2]), PRONE), "one view"),
        (lambda: C_ARM.views().pose_from(C_ARM.views().at_distances(sid_mm=1000), PRONE), "distances"),
        (lambda: C_ARM.views().pose_from(Imager.linac(700, 1100, (61, 81), (2, 3)).views(), PRONE), "mirror"),
        (lambda: Views.joined([C_ARM.views(), Imager.linac(shape=(61, 81)).views()]), "position"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
