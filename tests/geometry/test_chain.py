"""From a patient point to a pixel, against worked values and the IEC 61217 chain written out step by step."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from drrsim.geometry import Imager

ISOCENTER = np.array([12.0, -140.0, 655.0])
TO_TABLE = {
    "HFS": lambda x, y, z: (x, z, -y),
    "HFP": lambda x, y, z: (-x, z, y),
    "FFS": lambda x, y, z: (-x, -z, -y),
    "FFP": lambda x, y, z: (x, -z, y),
}
SYNCTRAX_MM = [(-1332, 844, -1504), (1332, 844, -1504), (1332, -844, -1504), (-1332, -844, -1504)]
EXACTRAC_MM = [(-1184.6, 1186.5, -1574.5), (1184.6, 1186.5, -1574.5)]


def lying(position):
    return SimpleNamespace(isocenter=ISOCENTER, position=position)


def turn(axis, angle_deg, vector):
    return Rotation.from_euler(axis, angle_deg, degrees=True).apply(vector)


def unit(vector):
    return vector / np.linalg.norm(vector)


def in_gantry_frame(point, position, gantry=0, couch=0, pitch=0, roll=0, shift_mm=(0, 0, 0)):
    on_table = turn("x", pitch, turn("y", roll, TO_TABLE[position](*(point - ISOCENTER))))
    return turn("y", -gantry, turn("z", couch, shift_mm + on_table))


def to_pixel(u, v, shape, row_mm, column_mm):
    return (shape[1] - 1) / 2 + u / column_mm, (shape[0] - 1) / 2 - v / row_mm


def random_cases(count=20):
    rng = np.random.default_rng(0)
    for _ in range(count):
        angles = dict(zip(("gantry", "couch", "pitch", "roll"), rng.uniform(-400, 400, 4), strict=True))
        yield ISOCENTER + rng.uniform(-150, 150, 3), {**angles, "shift_mm": rng.uniform(-50, 50, 3)}


@pytest.mark.parametrize(
    ("position", "pose", "expected_mm"),
    [
        ("HFS", (0, 0), (14.7059, 44.1176)),
        ("HFS", (90, 0), (30.3030, 45.4545)),
        ("HFS", (0, 90), (-44.1176, 14.7059)),
        ("HFS", (90, 90), (29.1262, 14.5631)),
        ("HFP", (0, 0), (-15.3061, 45.9184)),
        ("FFS", (0, 0), (-14.7059, -44.1176)),
        ("FFP", (30, 45), (22.4486, -21.9023)),
        ("HFS", (30, 45, 3, -2), (-4.9967, 43.2214)),
    ],
)
def test_worked_values(position, pose, expected_mm):
    views = Imager.linac(1000, 1500, (101, 201), 1).views(*pose)
    column, row = views.project(np.add(ISOCENTER, (10, 20, 30)), lying(position))[0]
    assert_allclose((column - 100, 50 - row), expected_mm, atol=5e-5)


@pytest.mark.parametrize("position", TO_TABLE)
@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("offset_mm", [(0, 0), (115, -30)])
def test_random_poses_on_a_panel_that_is_not_square(position, parallel, offset_mm):
    imager = Imager.linac(900, 1400, (48, 75), (0.7, 1.9), offset_mm=offset_mm, parallel=parallel)
    for point, pose in random_cases():
        x, y, z = in_gantry_frame(point, position, **pose)
        u, v = np.array([x, y]) * (1 if parallel else 1400 / (900 - z)) - offset_mm
        actual = imager.views(**pose).project(point, lying(position))[0]
        assert_allclose(actual, to_pixel(u, v, (48, 75), 0.7, 1.9), atol=1e-8)


@pytest.mark.parametrize("parallel", [False, True])
def test_a_panel_tilts_about_its_own_center(parallel):
    tilt_deg, center = (7, -11, 25), np.array([20, -10, -500])
    imager = Imager.linac(
        1000, 1500, (48, 75), (0.7, 1.9), offset_mm=center[:2], tilt_deg=tilt_deg, parallel=parallel
    )
    right, up, normal = turn("xyz", tilt_deg, np.eye(3))
    for point, pose in random_cases():
        posed = in_gantry_frame(point, "HFS", **pose)
        ray = np.array([0, 0, -1]) if parallel else posed - (0, 0, 1000)
        hit = posed + ray * ((center - posed) @ normal) / (ray @ normal) - center
        actual = imager.views(**pose).project(point, lying("HFS"))[0]
        assert_allclose(actual, to_pixel(hit @ right, hit @ up, (48, 75), 0.7, 1.9), atol=1e-8)


@pytest.mark.parametrize(
    ("name", "tube_angles_deg", "sid_mm", "shape", "pixel_mm"),
    [
        ("orthogonal", (0, 90), 1500, (512, 512), 1),
        ("coronal", (0,), None, (512, 512), 1),
        ("truebeam", (0,), 1500, (768, 1024), 0.388),
        ("xvi", (0,), 1536, (512, 512), 409.6 / 512),
    ],
)
def test_gantry_presets(name, tube_angles_deg, sid_mm, shape, pixel_mm):
    for point, pose in random_cases(5):
        views = Imager.preset(name).views(**pose)
        assert (views.shape, views.field_radius_px) == (shape, None)
        for angle_deg, actual in zip(tube_angles_deg, views.project(point, lying("HFP")), strict=True):
            x, y, z = turn("y", -angle_deg, in_gantry_frame(point, "HFP", **pose))
            magnification = sid_mm / (1000 - z) if sid_mm else 1
            expected = to_pixel(x * magnification, y * magnification, shape, pixel_mm, pixel_mm)
            assert_allclose(actual, expected, atol=1e-8)


@pytest.mark.parametrize(
    ("name", "sources_mm", "sid_mm", "side_px", "pixel_mm"),
    [
        ("synctrax", SYNCTRAX_MM, np.linalg.norm(SYNCTRAX_MM[0]) + 2444, 256, 233.38 / 256),
        ("exactrac", EXACTRAC_MM, 3600, 512, 0.4),
    ],
)
def test_room_presets(name, sources_mm, sid_mm, side_px, pixel_mm):
    imager = Imager.preset(name, tubes=range(1, len(sources_mm) + 1))
    for point, pose in random_cases(5):
        del pose["gantry"]
        projected = imager.views(**pose).project(point, lying("FFS"))
        for source, actual in zip(np.array(sources_mm), projected, strict=True):
            to_tube = unit(source)
            right, up = unit(np.cross((0, 0, 1), to_tube)), unit((0, 0, 1) - to_tube[2] * to_tube)
            ray = in_gantry_frame(point, "FFS", **pose) - source
            hit = ray * sid_mm / -(ray @ to_tube)
            expected = to_pixel(hit @ right, hit @ up, (side_px, side_px), pixel_mm, pixel_mm)
            assert_allclose(actual, expected, atol=1e-8)


def test_the_usual_synctrax_pair():
    views = Imager.preset("SyncTraX").views()
    first, second = map(unit, views.vectors[:, 0])
    assert views.poses["tube"].tolist() == [1, 3]
    assert views.field_radius_px == 124
    assert np.degrees(np.arccos(first @ second)) == pytest.approx(92.71, abs=0.005)


def test_the_coronal_beam_runs_from_front_to_back():
    starts, ends = Imager.preset("coronal").views().rays([[3, 400]], lying("HFS"))
    assert_allclose(unit(ends[0] - starts[0]), (0, 1, 0))
