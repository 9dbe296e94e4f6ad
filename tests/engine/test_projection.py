"""Line integrals against analytic truth and the float64 reference, on every backend."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from drrsim import Imager, Patient, Renderer, Volume
from drrsim.bench.accuracy import ERROR_BOUNDS, relative_rms
from drrsim.geometry.transforms import X, Z, rotation
from tests.engine.scenes import AIR, WATER_PER_MM, at_origin, centred, centroids_px, lumpy, project, truth

both_methods = pytest.mark.parametrize("method", ERROR_BOUNDS)

# Along x, y and z, on the diagonals between them, and in general directions.
POSES = {"gantry": (0, 90, 90, 45, 90, 33, 200, 61), "couch": (0, 0, 90, 0, 45, 21, 290, 70)}


@both_methods
@pytest.mark.parametrize("pixel_mm", [0.7, 2.1, 5.3])
def test_rough_volume_from_all_sides(backend, method, pixel_mm):
    patient = at_origin(lumpy(), (1, 1.2, 1.7))
    views = Imager.linac(300, 450, (21, 26), pixel_mm).views(**POSES, shift_mm=(0.3, -0.2, 0.1))
    error = relative_rms(project(patient, views, backend, method), truth(patient, views, method))
    assert error < ERROR_BOUNDS[method]


@both_methods
def test_skewed_grid(backend, method):
    tilt = np.array([[1, 0, 0], [0, 1, 0.32], [0, 0, np.sqrt(1 - 0.32**2)]])
    patient = Patient(Volume(lumpy(), (1, 1, 2), (5, -40, 100), tilt), position="FFP")
    views = Imager.linac(shape=(20, 24), pixel_mm=3.1).views(**POSES, pitch=3, roll=-2)
    error = relative_rms(project(patient, views, backend, method), truth(patient, views, method))
    assert error < ERROR_BOUNDS[method]


@pytest.mark.parametrize("shape", ["sphere", "smooth blob", "thin slab"])
def test_sampling_adapts_to_the_volume(backend, shape):
    distance = np.linalg.norm(np.indices((32, 32, 32)) - 15.5, axis=0)
    hu = {
        "sphere": np.where(distance < 9, 0, AIR),
        "smooth blob": AIR + 1000 * np.exp(-(distance**2) / 32),
        "thin slab": lumpy((3, 32, 32)),
    }[shape]
    views = Imager.linac(shape=(24, 24), pixel_mm=1.7).views(**POSES)
    assert relative_rms(project(at_origin(hu), views, backend), truth(at_origin(hu), views)) < 1e-3


@pytest.mark.parametrize("position", ["HFS", "HFP", "FFS", "FFP"])
def test_beads_land_where_the_geometry_puts_them(backend, position):
    views = Imager.linac(shape=(48, 48), pixel_mm=1).views(gantry=(25, 140), couch=(15, 305))
    for center_mm in [(10, 0, 0), (0, 11, 0), (0, 0, 9)]:
        z, y, x = np.indices((11, 11, 11)) - 5.0
        bead = centred(AIR + 3000 * np.exp(-(x**2 + y**2 + z**2) / 3))
        patient = Patient(Volume(bead.array, (1, 1, 1), bead.origin + center_mm), None, (0, 0, 0), position)
        assert_allclose(
            centroids_px(project(patient, views, backend)), views.project(center_mm, patient), atol=0.02
        )


def test_worked_value_reaches_the_image(backend):
    hu = np.full((1, 1, 1), 1000)
    patient = Patient(Volume(hu, (2, 2, 2), (10, 20, 30)), isocenter=(0, 0, 0))
    views = Imager.linac(1000, 1500, (101, 101), 1).views(gantry=30, couch=45, pitch=3, roll=-2)
    assert_allclose(centroids_px(project(patient, views, backend)), [(50 - 4.9967, 50 - 43.2214)], atol=0.02)


@both_methods
def test_storage_order_does_not_change_the_image(backend, method):
    plain = centred(lumpy(), (1, 1.2, 1.7))
    views = Imager.linac(shape=(16, 20), pixel_mm=3).views(gantry=(20, 100), couch=(0, 40))
    expected = project(Patient(plain, isocenter=(1, 2, 3)), views, backend, method)

    flipped = Volume(
        plain.array[::-1, :, ::-1], plain.spacing, plain.to_lps((29, 0, 25)), np.diag([-1, 1, -1])
    )
    permuted = Volume(plain.array.transpose(2, 0, 1), (1.2, 1.7, 1), plain.origin, np.eye(3)[:, [1, 2, 0]])
    for stored in (flipped, permuted):
        assert_allclose(
            project(Patient(stored, isocenter=(1, 2, 3)), views, backend, method), expected, atol=2e-5
        )


@pytest.mark.parametrize("axis", [X, Z])
def test_phantom_on_a_rotated_grid_gives_the_same_image(backend, axis):
    def sampled_on(direction):
        grid = Volume(np.zeros((48, 48, 48)), (1, 1, 1), direction @ np.full(3, -23.5), direction)
        points_mm = grid.to_lps(np.indices((48, 48, 48))[::-1].transpose(1, 2, 3, 0))
        grid.array[...] = AIR + 1000 * np.exp(-(((points_mm - (3, -2, 1)) / (9, 7, 8)) ** 2).sum(-1))
        return Patient(grid, isocenter=(0, 0, 0))

    views = Imager.linac(shape=(20, 20), pixel_mm=2.5).views(gantry=(20, 100), couch=(0, 40))
    straight, turned = (project(sampled_on(rotation(axis, angle)), views, backend) for angle in (0, 30))
    assert relative_rms(turned, straight) < 2e-3


@both_methods
def test_hot_voxel_has_no_half_voxel_shift(backend, method):
    hu = np.full((5, 6, 7), AIR)
    hu[3, 1, 5] = 0
    patient = at_origin(hu, (1, 2, 3))
    views = Imager.linac(shape=(60, 60), pixel_mm=0.25, parallel=True).views(gantry=(0, 180, 90, 270))
    images = project(patient, views, backend, method)
    # The voxel is at LPS (2, −3, 3).
    assert_allclose((centroids_px(images) - 29.5) / 4, [(2, -3), (-2, -3), (-3, -3), (3, -3)], atol=2e-3)
    assert_allclose(images.sum((1, 2)) / 16, 6 * WATER_PER_MM, rtol=1e-3)


def test_offset_tilted_panel_with_oblong_pixels(backend):
    imager = Imager.linac(shape=(48, 80), pixel_mm=(0.5, 0.8), offset_mm=(7, -3), tilt_deg=(5, -8, 20))
    patient = Patient(Volume(np.zeros((1, 1, 1)), (2, 2, 2), (3, 1, -2)), isocenter=(0, 0, 0))
    views = imager.views(gantry=(0, 50), couch=(0, 20))
    assert_allclose(
        centroids_px(project(patient, views, backend)), views.project((3, 1, -2), patient), atol=0.02
    )


@both_methods
@pytest.mark.parametrize("voxels", [12, 13])
@pytest.mark.parametrize("parallel", [False, True])
def test_rays_along_axes_and_voxel_boundaries(backend, method, voxels, parallel):
    patient = at_origin(np.zeros((voxels,) * 3))
    gantry, couch = np.array([0, 90, 180, 90]), np.array([0, 0, 0, 90])
    nudges_deg = np.degrees([[0], [1e-7], [-1e-7]])
    views = Imager.linac(1000, 1000 + 500, (9, 8), 0.5, offset_mm=(0.25, 0), parallel=parallel).views(
        gantry + nudges_deg, couch + nudges_deg
    )
    assert_allclose(project(patient, views, backend, method), voxels * WATER_PER_MM, rtol=1e-5)


@both_methods
@pytest.mark.parametrize(
    ("sad_mm", "sid_mm", "length_mm"), [(7.3, 100, 27.3), (100, 104.6, 24.6), (5.2, 8.5, 8.5)]
)
def test_only_the_part_between_source_and_detector_counts(backend, method, sad_mm, sid_mm, length_mm):
    views = Imager.linac(sad_mm, sid_mm, (5, 5), 1, parallel=True).views(
        gantry=(0, 90, 270), couch=(0, 90, 0)
    )
    assert_allclose(
        project(at_origin(np.zeros((40, 40, 40))), views, backend, method),
        length_mm * WATER_PER_MM,
        rtol=1e-5,
    )


@both_methods
def test_wide_cone_from_inside_the_volume(backend, method):
    patient = at_origin(lumpy())
    views = Imager.linac(6, 14, (20, 20), 2).views(**POSES, shift_mm=(0.3, -0.2, 0.1))
    error = relative_rms(project(patient, views, backend, method), truth(patient, views, method))
    assert error < ERROR_BOUNDS[method]


@both_methods
def test_whole_tiled_and_batched_renders_are_identical(backend, method):
    patient = at_origin(lumpy((40, 44, 48)), (1, 1, 1.5))
    views = Imager.linac(300, 450, (37, 41), 1.3).views(gantry=(10, 45, 33, 90), couch=(0, 0, 50, 70))
    whole = project(patient, views, backend, method)
    assert_array_equal(project(patient, views[[2, 0]], backend, method), whole[[2, 0]])
    for top, left, (rows, columns) in [(0, 0, (18, 19)), (19, 23, (18, 18)), (7, 30, (1, 1))]:
        tile = project(patient, views.crop(top, left, (rows, columns)), backend, method)
        assert_array_equal(tile, whole[:, top : top + rows, left : left + columns])


@pytest.mark.parametrize("samples", [3, 4, 6])
def test_crops_are_identical_where_rays_end_inside(backend, samples):
    hu = np.zeros((40, 40, 40))
    hu[:, 24:] = 30_000
    renderer = Renderer(at_origin(hu), backend=backend, min_samples_per_voxel=samples)
    views = Imager.linac(900, 900, (12, 12), 1.5, tilt_deg=(35, 0, 0), parallel=True).views()
    whole = backend.to_numpy(renderer.project(views))
    for row in range(12):
        assert_array_equal(
            backend.to_numpy(renderer.project(views.crop(row, 0, (1, 12))))[0, 0], whole[0, row]
        )


@both_methods
def test_air_and_padding_change_nothing(backend, method):
    body = centred(lumpy((12, 14, 16)))
    views = Imager.linac(shape=(18, 18), pixel_mm=2).views(**POSES)
    expected = project(Patient(body, isocenter=(0, 0, 0)), views, backend, method)
    for padding_hu in (-1000, -1024, -2000, -3024):
        hu = np.pad(body.array, ((0, 3), (9, 0), (2, 5)), constant_values=padding_hu)
        patient = Patient(Volume(hu, (1, 1, 1), body.origin - (2, 9, 0)), isocenter=(0, 0, 0))
        assert_allclose(project(patient, views, backend, method), expected, atol=1e-5)


@both_methods
def test_metal_off_the_ray_changes_nothing(backend, method):
    hu = lumpy()
    views = Imager.linac(shape=(6, 6), pixel_mm=1, parallel=True).views(gantry=(0, 90))
    expected = project(at_origin(hu), views, backend, method)
    hu[1, 1, 1] = 30_000
    assert_allclose(project(at_origin(hu), views, backend, method), expected, rtol=1e-6)


@both_methods
def test_slabs_of_lung(backend, method):
    hu = np.broadcast_to(np.repeat([-950, -850, -750], 10), (8, 50, 30))
    views = Imager.linac(shape=(1, 3), pixel_mm=10, parallel=True).views()
    expected = np.array([0.05, 0.15, 0.25]) * 50 * WATER_PER_MM
    assert_allclose(project(at_origin(hu), views, backend, method)[0, 0], expected, rtol=1e-5)


def test_kind_of_array_does_not_matter(backend):
    hu = lumpy()
    views = Imager.linac(shape=(12, 12), pixel_mm=3).views(gantry=30, couch=20)
    frozen = hu.copy()
    frozen.flags.writeable = False
    kinds = [np.asfortranarray(hu), hu[::-1].copy()[::-1], hu.astype(np.float64), hu.astype(">i4"), frozen]
    for kind in kinds:
        assert_array_equal(project(at_origin(kind), views, backend), project(at_origin(hu), views, backend))


@both_methods
def test_nothing_in_the_beam_gives_zeros(backend, method):
    views = Imager.linac(shape=(9, 70), pixel_mm=1).views(gantry=30, shift_mm=[(0, 0, 0), (0, 500, 0)])
    assert not project(at_origin(np.full((4, 4, 4), AIR)), views, backend, method).any()
    assert project(at_origin(lumpy()), views, backend, method).any(axis=(1, 2)).tolist() == [True, False]
