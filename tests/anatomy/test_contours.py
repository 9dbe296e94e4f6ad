import numpy as np
import pytest

from drrsim.anatomy import Volume
from drrsim.anatomy.contours import enclosed_mm3, fill_contours
from drrsim.errors import InputError

GRID = Volume(np.zeros((12, 30, 40)), spacing=(1, 1.5, 2))
SLICES_MM = GRID.to_lps([(0, 0, z) for z in range(12)])


def rectangle(left, top, right, bottom, z=4):
    return np.array([(left, top, z), (right, top, z), (right, bottom, z), (left, bottom, z)], float)


def ring(radius_mm, corners=90):
    angles = np.linspace(0, 2 * np.pi, corners, endpoint=False)
    return np.stack([20.3 + radius_mm * np.cos(angles), 21.7 + radius_mm * np.sin(angles), 4 + 0 * angles], 1)


def ring_mm2(radius_mm, corners=90):
    return corners / 2 * radius_mm**2 * np.sin(2 * np.pi / corners)


def overlap(low, high, count, step):
    return np.diff(np.clip((np.arange(count + 1) - 0.5) * step, low, high)) / step


@pytest.mark.parametrize(
    "box", [(3.2, 4.1, 9.9, 17.3), (5.1, 6.2, 5.3, 6.4), (-9, -9, 3.3, 99), (2.5, 0.75, 4.5, 3.75)]
)
def test_a_rectangle_covers_each_voxel_exactly(box):
    left, top, right, bottom = box
    expected = np.zeros(GRID.array.shape)
    expected[2] = np.outer(overlap(top, bottom, 30, 1.5), overlap(left, right, 40, 1))
    np.testing.assert_allclose(fill_contours([rectangle(*box)], GRID).array, expected, atol=1e-6)


def test_a_self_crossing_polygon_matches_counted_points():
    polygon = np.random.default_rng(0).uniform(0, 7, (9, 2))
    y, x = (np.mgrid[:800, :800] + 0.5) / 100 - 0.5
    inside = np.zeros(x.shape, bool)
    for (x0, y0), (x1, y1) in zip(polygon, np.roll(polygon, 1, axis=0), strict=True):
        inside ^= ((y0 > y) != (y1 > y)) & (x < x0 + (y - y0) / (y1 - y0) * (x1 - x0))
    mask = fill_contours([np.pad(polygon, ((0, 0), (0, 1)))], Volume(np.zeros((1, 8, 8)), (1, 1, 1)))
    np.testing.assert_allclose(mask.array[0], inside.reshape(8, 100, 8, 100).mean(axis=(1, 3)), atol=5e-3)


@pytest.mark.parametrize(
    ("contours", "area_mm2"),
    [
        ([ring(9)], ring_mm2(9)),
        ([ring(9), ring(9)], ring_mm2(9)),
        ([ring(9), np.roll(ring(9)[::-1], 7, axis=0)], ring_mm2(9)),
        ([ring(9), ring(8.7)], ring_mm2(9) - ring_mm2(8.7)),
        ([ring(3), ring(9)[::-1], ring(6)], ring_mm2(9) - ring_mm2(6) + ring_mm2(3)),
        ([np.vstack([ring(9), ring(9)[:1], ring(4)[:1], ring(4)[::-1]])], ring_mm2(9) - ring_mm2(4)),
        ([ring(5), rectangle(1, 1, 3.5, 4)], ring_mm2(5) + 7.5),
    ],
    ids=["disc", "stored twice", "twice, reversed", "thin wall", "island in a hole", "keyhole", "islands"],
)
def test_even_odd_areas(contours, area_mm2):
    mask = fill_contours(contours, GRID)
    assert 0 <= mask.array.min() < mask.array.max() <= 1
    assert mask.array.sum() * mask.voxel_mm3 == pytest.approx(2 * area_mm2, rel=1e-5)
    assert enclosed_mm3(contours, SLICES_MM) == pytest.approx(2 * area_mm2)


@pytest.mark.parametrize(
    ("planes_mm", "shares"),
    [
        ([4, 6, 10], overlap(3, 7, 12, 2) + overlap(9, 11, 12, 2)),
        ([4.5], overlap(3.5, 5.5, 12, 2)),
        ([5, 10, 15], overlap(2.5, 17.5, 12, 2)),
        ([4, 4.5, 5, 5.5], overlap(3.75, 5.75, 12, 2)),
        ([4, 8, 12, 16], np.isin(np.arange(12), (2, 4, 6, 8))),
        ([1, 19], overlap(0, 2, 12, 2) + overlap(18, 20, 12, 2)),
    ],
    ids=["skipped slice", "between slices", "coarser", "finer", "every second slice", "islands"],
)
def test_thickness_along_the_table(planes_mm, shares):
    contours = [rectangle(0, 0, 10, 10, z) for z in planes_mm]
    np.testing.assert_allclose(fill_contours(contours, GRID).array[:, 3, 3], shares, atol=1e-6)
    assert enclosed_mm3(contours, SLICES_MM) == pytest.approx(100 * 2 * shares.sum())


def test_without_slices_the_planes_give_the_thickness():
    assert enclosed_mm3([]) == 0
    assert enclosed_mm3([rectangle(0, 0, 10, 10)]) is None
    assert enclosed_mm3([rectangle(0, 0, 10, 10, z) for z in (0, 3)]) == pytest.approx(600)


def test_contours_in_another_orientation_are_refused():
    with pytest.raises(InputError, match="not parallel"):
        fill_contours([rectangle(0, 0, 10, 10)[:, ::-1]], GRID)


@pytest.mark.parametrize("first_mm", [9, 10])
def test_evenly_spaced_markers_are_not_a_rod(first_mm):
    grid = Volume(np.zeros((30, 12, 12)), (1, 1, 3))
    mask = fill_contours([rectangle(2, 2, 6, 6, first_mm + 18 * index) for index in range(4)], grid)
    assert mask.array.sum() * mask.voxel_mm3 == pytest.approx(4 * 16 * 3)
