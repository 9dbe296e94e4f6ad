import numpy as np
import pytest

from drrsim import InputError, Patient, Volume
from drrsim.phantoms import dynamic, interpolate_slices
from tests.phantoms.scans import DIRECTIONS, like, total, uniform, voxels_mm


def contoured(grid, center_mm, radius_mm):
    """A ball as drawn on the middle plane of each slice."""
    distance_mm = np.linalg.norm(voxels_mm(grid) - center_mm, axis=-1)
    return (distance_mm < radius_mm).astype(np.float32)


def assert_keeps_volume_and_centroid(after, before):
    assert total(after) == pytest.approx(total(before), rel=1e-4)
    assert np.linalg.norm(after.centroid_mm() - before.centroid_mm()) < 0.05
    assert (after.array.min(), after.array.max()) == (0, 1)


def test_two_millimetres_gain_the_means_between_them():
    hu = np.random.default_rng(0).integers(-1000, 32000, (5, 4, 4)).astype(np.int16)
    thin = interpolate_slices(Patient(Volume(hu, (1, 1, 2), (5, 6, 7)))).ct
    assert thin.array.dtype == np.int16
    np.testing.assert_array_equal(thin.array[::2], hu)
    np.testing.assert_allclose(thin.array[1::2], hu[1:] / 2 + hu[:-1] / 2, atol=0.5)
    np.testing.assert_array_equal([thin.spacing, thin.origin], [(1, 1, 1), (5, 6, 7)])


@pytest.mark.parametrize("direction", DIRECTIONS.values(), ids=DIRECTIONS)
@pytest.mark.parametrize("spacing", [(1.5, 1.5, 3), (2.5, 1.5, 1.5)])
def test_any_storage(direction, spacing):
    grid, slope = uniform(0, direction, spacing).ct, np.array([3.0, -5, 7])
    before = Patient(
        like(grid, voxels_mm(grid) @ slope), like(grid, contoured(grid, (2, -3, 1), 14)), (1, 2, 3)
    )
    after = interpolate_slices(before)
    np.testing.assert_array_equal(after.ct.spacing, np.where(np.array(spacing) > 2, 1, 1.5))
    extents_mm = [volume.spacing * volume.shape[::-1] for volume in (after.ct, grid)]
    np.testing.assert_allclose(*extents_mm, atol=1)
    inner = (slice(1, -1),) * 3
    np.testing.assert_allclose(after.ct.array[inner], (voxels_mm(after.ct) @ slope)[inner], atol=1e-6)
    assert after.target.shares_grid(after.ct)
    assert_keeps_volume_and_centroid(after.target, before.target)
    np.testing.assert_array_equal(after.isocenter, (1, 2, 3))


def test_contours_come_closer_to_the_true_shape_and_stay_sharp():
    grid = uniform(spacing=(0.6, 0.6, 3)).ct
    thick = like(grid, contoured(grid, (0, 0, 0.7), 14))
    thin = interpolate_slices(Patient(grid, thick)).target
    truth = contoured(thin, (0, 0, 0.7), 14)
    assert np.abs(thin.array - truth).sum() < 0.5 * np.abs(thick.array.repeat(3, axis=0) - truth).sum()
    assert np.sum(abs(thin.array - 0.5) < 0.4) < 0.1 * truth.sum()


def test_islands_holes_and_flat_ends_survive():
    mask = np.zeros((8, 40, 40), bool)
    mask[2:6, 5:25, 5:25], mask[2:6, 12:18, 12:18], mask[3, 33:35, 33:35] = True, False, True
    thick = Volume(mask, (1, 1, 3))
    thin = interpolate_slices(Patient(uniform().ct, thick)).target
    np.testing.assert_allclose(thin.array, mask.repeat(3, axis=0), atol=1e-3)


def test_mask_that_fills_the_scan():
    grid = uniform(spacing=(2, 2, 2.5)).ct
    thin = interpolate_slices(Patient(grid, like(grid, np.ones(grid.shape, np.uint8)))).target.array
    np.testing.assert_allclose(thin[1:-1], 1, atol=1e-3)


def test_phases_and_motion():
    before = dynamic(spacing_mm=(4, 4, 5), phase_count=3, phases=True)
    before.phases[0], before.phase_targets[0], before.phase_targets[1] = before.ct, before.target, None
    after = interpolate_slices(before, 2.5)
    assert (after.phases[0], after.phase_targets[:2]) == (after.ct, [after.target, None])
    assert (after.motion, after.phase_names) == (before.motion, before.phase_names)
    np.testing.assert_array_equal(after.phases[2].array[::2], before.phases[2].array)
    assert_keeps_volume_and_centroid(after.phase_targets[2], before.phase_targets[2])


@pytest.mark.parametrize("spacing", [(1, 1, 1), (1.4, 1.4, 0.625), (0.9, 0.9, 1.0001)])
def test_thin_slices_stay(spacing):
    before = uniform(spacing=spacing)
    assert interpolate_slices(before).ct is before.ct


def test_real_contour(lung_patient):
    after = interpolate_slices(lung_patient)
    assert after.ct.shape == (297, 512, 512)
    np.testing.assert_array_equal(after.ct.array[1::3], lung_patient.ct.array)
    assert_keeps_volume_and_centroid(after.target, lung_patient.target)


@pytest.mark.parametrize("step_mm", [0, -1, 0.01, np.nan, (1, 1, 1), "thin"])
def test_bad_step(step_mm):
    with pytest.raises(InputError, match="step_mm"):
        interpolate_slices(uniform(), step_mm)
