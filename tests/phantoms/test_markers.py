import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist

from drrsim import Imager, InputError, Patient, Renderer, load
from drrsim.motion import Breathing
from drrsim.phantoms import dilate_marker, insert_markers, marker_points_mm
from drrsim.phantoms.voxels import values_at
from tests.motion import breaths
from tests.phantoms.scans import DIRECTIONS, added, ball_mm3, like, total, uniform, voxels_mm

POINT_MM = (2.3, -3.1, 1.7)


@pytest.mark.parametrize("direction", DIRECTIONS.values(), ids=DIRECTIONS)
@pytest.mark.parametrize("diameter_mm", [0.5, 1.5, 5])
def test_marker_keeps_its_total_and_its_place(direction, diameter_mm):
    before = uniform(40, direction)
    change = added(insert_markers(before, POINT_MM, diameter_mm=diameter_mm), before)
    assert total(change) == pytest.approx((300_000 - 40) * ball_mm3(diameter_mm), rel=1e-3)
    np.testing.assert_allclose(change.centroid_mm(), POINT_MM, atol=0.005)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float16, np.float32])
def test_markers_on_one_spot_do_not_wrap_round(dtype):
    after = insert_markers(uniform(dtype=dtype), [POINT_MM] * 5, diameter_mm=3)
    assert (after.ct.array.min(), after.ct.array.max()) == (0, 32767)


def test_padding_counts_as_air_and_stays():
    air, padded = (insert_markers(uniform(hu), POINT_MM).ct.array for hu in (-1000, -3024))
    np.testing.assert_array_equal(np.maximum(padded, -1000), air)
    assert padded[0, 0, 0] == -3024


def test_default_places(small_thorax):
    points_mm = marker_points_mm(small_thorax, 4, seed=2)
    gaps_mm = cdist(points_mm, voxels_mm(small_thorax.target)[small_thorax.target.array >= 0.5]).min(axis=1)
    assert points_mm.shape == (4, 3)
    assert np.all(np.diff([5, *gaps_mm, 20]) > 0)
    assert pdist(points_mm).min() > 15
    assert not np.allclose(points_mm, marker_points_mm(small_thorax, 4, seed=3))

    after = insert_markers(small_thorax, count=4, seed=2)
    np.testing.assert_array_equal(after.ct.array, insert_markers(small_thorax, points_mm).ct.array)
    assert after.target is small_thorax.target
    np.testing.assert_array_equal(after.isocenter, small_thorax.isocenter)


def test_marker_is_plain_in_a_radiograph_where_its_point_projects():
    before = uniform()
    views = Imager.linac(1000, 1500, (64, 64), 0.5).views(gantry=[35])
    shadow = (Renderer(insert_markers(before, POINT_MM)).project(views) - Renderer(before).project(views))[0]
    center_px = np.average(np.indices(shadow.shape)[::-1].reshape(2, -1), axis=1, weights=shadow.ravel())
    np.testing.assert_allclose(center_px, np.ravel(views.project([POINT_MM], before)), atol=0.05)
    assert shadow.max() > 0.7


@pytest.mark.parametrize("direction", DIRECTIONS.values(), ids=DIRECTIONS)
def test_dilated_marker_is_a_ball_of_3000_hu(direction):
    before = uniform(0, direction)
    after = dilate_marker(before, POINT_MM)
    radii_mm = np.linalg.norm(voxels_mm(after.ct) - POINT_MM, axis=-1)
    assert not after.ct.array[radii_mm > 7.2].any()
    assert total(after.ct) == pytest.approx(3000 * ball_mm3(10), rel=0.005)
    np.testing.assert_allclose(after.ct.centroid_mm(), POINT_MM, atol=0.03)
    over_marker = dilate_marker(insert_markers(before, POINT_MM), POINT_MM)
    assert np.all(over_marker.ct.array[radii_mm < 2.8] == 3000)


@pytest.mark.parametrize(
    ("edit", "arguments", "message"),
    [
        (insert_markers, {"points_mm": [(0, 0, 0), (0, 99, 0)]}, r"\(0.0, 99.0, 0.0\) lies outside"),
        (insert_markers, {"points_mm": []}, "one or more points"),
        (insert_markers, {"points_mm": [(0, 0)]}, "one or more points"),
        (insert_markers, {"points_mm": np.zeros((1001, 3))}, "1,000"),
        (insert_markers, {"points_mm": (0, 0, 0), "count": 2}, "not both"),
        (insert_markers, {"count": 0}, "count"),
        (insert_markers, {"diameter_mm": 0}, "diameter_mm"),
        (insert_markers, {}, "room for only 0 of 3"),
        (dilate_marker, {"point_mm": (99, 0, 0)}, "outside the scan"),
        (dilate_marker, {"point_mm": (0, 0, 0), "radius_mm": -5}, "radius_mm"),
        (dilate_marker, {"point_mm": (0, 0, 0), "hu": 1e6}, "hu"),
    ],
)
def test_refusals(edit, arguments, message):
    with pytest.raises(InputError, match=message):
        edit(uniform(-1000), **arguments)


def test_markers_round_a_real_tumour_on_the_wall_move_with_it(shared_data):
    patient = load(shared_data / "4d-lung-113", "Tumor_c40")
    breathing = Breathing(patient)
    points_mm = np.vstack([marker_points_mm(patient, seed=seed) for seed in range(2)])
    heights = [like(field, field.array[..., 2]) for field in breathing.model.fields]
    travels_mm = np.ptp([values_at(height, points_mm, 0) for height in heights], axis=0)
    np.testing.assert_allclose(travels_mm, breathing.amplitude_mm, rtol=0.4)


def test_markers_keep_to_the_tissue_that_the_target_lies_in():
    ct, _ = breaths.scan(0)
    for center_mm, (least_hu, most_hu) in (((-60, 0, 20), (-950, -500)), ((0, 0, -55), (-200, 200))):
        ball = like(ct, np.linalg.norm(voxels_mm(ct) - center_mm, axis=-1) < 7)
        points_mm = np.vstack([marker_points_mm(Patient(ct, ball), 2, seed) for seed in range(3)])
        nearby_mm = points_mm[:, None] + np.vstack([np.eye(3), -np.eye(3)]) * 4 * (most_hu < 0)
        hu = breaths.exhale_hu(nearby_mm)
        assert least_hu - 50 < hu.min() and hu.max() < most_hu
