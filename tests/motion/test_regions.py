import numpy as np
import pytest
from scipy.ndimage import binary_erosion

from drrsim import InputError, Volume
from drrsim.motion.regions import body_mask, lung_mask, model_grid
from tests.motion.chests import Chest, like, points_of


@pytest.fixture(scope="module")
def chest():
    return Chest()


def on_ct(mask, ct):
    voxels = np.zeros(ct.shape, bool)
    voxels[tuple(np.rint(ct.to_index(points_of(mask))).astype(int).T[::-1])] = True
    return voxels


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


@pytest.mark.parametrize("board_mm", [4, 12, 32])
def test_the_body_holds_the_lungs_and_not_the_board_that_it_lies_on(board_mm):
    chest = Chest(board_mm)
    body = on_ct(body_mask(chest.ct), chest.ct)
    assert body[chest.lungs | chest.gas | chest.trachea].all()
    assert not body[chest.board].any()
    assert dice(body, chest.body) > 0.99


@pytest.mark.parametrize("box", [np.s_[:], np.s_[40:62], np.s_[:, :, 26:78]], ids=["whole", "ends", "sides"])
def test_lungs_are_found_wherever_the_scan_cuts_them(chest, box):
    ct = like(chest.ct, chest.ct.array[box])
    lungs = on_ct(lung_mask(ct), ct)
    assert dice(lungs, chest.lungs[box]) > 0.98
    assert not lungs[chest.gas[box]].any()


def test_a_cushion_as_dense_as_lung_is_neither_lung_nor_body(chest):
    cushion = (chest.y > 40) & (chest.y <= 100) & (abs(chest.x) < 200) & ~chest.body
    ct = like(chest.ct, np.where(cushion, -880, chest.ct.array))
    assert not on_ct(lung_mask(ct), ct)[cushion].any()
    assert not on_ct(body_mask(ct), ct)[cushion].any()


def test_lungs_include_a_nodule(chest):
    nodule = np.sqrt((chest.x + 80) ** 2 + chest.y**2 + (chest.z + 120) ** 2) < 18
    ct = like(chest.ct, np.where(nodule, 30, chest.ct.array))
    assert on_ct(lung_mask(ct), ct)[nodule].all()


def test_an_abdomen_with_gas_has_no_lungs(chest):
    assert binary_erosion(chest.gas).sum() * chest.ct.voxel_mm3 > 150_000
    assert not lung_mask(like(chest.ct, chest.ct.array[:30])).array.any()


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 30, 30), (20, 20, 20)])
@pytest.mark.parametrize("hu", [-1000, 0])
def test_a_blank_volume_has_a_grid_and_no_lungs(shape, hu):
    ct = Volume(np.full(shape, hu), (2, 2, 2))
    assert not lung_mask(ct).array.any()
    assert min(model_grid(ct).shape) >= 2


def test_the_grid_runs_along_lps_and_just_holds_a_turned_body(chest):
    cos, sin = np.cos(0.3), np.sin(0.3)
    ct = Volume(chest.ct.array, chest.ct.spacing, direction=[[cos, -sin, 0], [sin, cos, 0], [0, 0, -1]])
    grid = model_grid(ct, 5)
    assert np.array_equal(grid.affine[:3, :3], 5 * np.eye(3))
    assert not grid.array.any()
    indices = grid.to_index(points_of(like(ct, chest.body)))
    margins_mm = 5 * np.array([indices.min(axis=0), np.subtract(grid.shape[::-1], 1) - indices.max(axis=0)])
    assert (margins_mm >= (15, 15, 0)).all()
    assert (margins_mm <= (60, 60, 8)).all()


@pytest.mark.parametrize(("spacing_mm", "cause"), [(0, "above zero"), (0.01, "nodes"), ("fine", "numeric")])
def test_a_bad_spacing_is_refused(chest, spacing_mm, cause):
    with pytest.raises(InputError, match=cause):
        model_grid(chest.ct, spacing_mm)
