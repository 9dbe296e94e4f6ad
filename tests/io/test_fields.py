import resource
import struct

import numpy as np
import pytest
import SimpleITK as sitk

from drrsim import InputError, Volume
from drrsim.io import read_field, read_fields, write_field
from tests.io.builders import cut

VECTORS = np.random.default_rng(0).normal(size=(4, 5, 6, 3))
FIELD = Volume(VECTORS.astype(np.float32), (2, 3, 4), (5, -6, 7), [(0, -1, 0), (1, 0, 0), (0, 0, -1)])
INTENT_OFFSET, INTENT_NAME_OFFSET = 68, 328


def write_vectors(path, vectors=VECTORS):
    image = sitk.GetImageFromArray(vectors, isVector=vectors.ndim == 4)
    image.SetSpacing(FIELD.spacing.tolist())
    image.SetOrigin(FIELD.origin.tolist())
    image.SetDirection(FIELD.direction.ravel().tolist())
    sitk.WriteImage(image, path)
    return path


def patch(path, offset, data):
    old = path.read_bytes()
    path.write_bytes(old[:offset] + data + old[offset + len(data) :])


def refused(message, path):
    with pytest.raises(InputError, match=message):
        read_field(path)


@pytest.mark.parametrize("suffix", ["mha", "mhd", "nrrd", "nhdr", "nii", "nii.gz"])
def test_itk_vector_images_are_read(tmp_path, suffix):
    field = read_field(write_vectors(tmp_path / f"field.{suffix}"))
    np.testing.assert_array_equal(field.array, FIELD.array, strict=True)
    assert field.shares_grid(FIELD)


@pytest.mark.parametrize("suffix", ["mha", "nrrd", "nii", "nii.gz"])
def test_itk_moves_points_as_a_written_field_says(tmp_path, suffix):
    path = tmp_path / f"field.{suffix}"
    write_field(FIELD, path)
    transform = sitk.DisplacementFieldTransform(sitk.ReadImage(path, sitk.sitkVectorFloat64))
    point = FIELD.to_lps((3, 2, 1))
    np.testing.assert_allclose(transform.TransformPoint(point), point + VECTORS[1, 2, 3], atol=1e-5)
    with pytest.raises(InputError, match="exists"):
        write_field(FIELD, path)
    cut(path, -40)
    refused("truncated", path)


@pytest.mark.parametrize("suffix", ["mha", "nrrd", "nii", "nii.gz"])
def test_a_full_disk_leaves_the_earlier_field(tmp_path, suffix):
    write_field(FIELD, path := tmp_path / f"field.{suffix}")
    large = FIELD.with_array(np.random.default_rng(0).normal(size=(20, 20, 20, 3)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write .*field\."):
            write_field(large, path, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    np.testing.assert_array_equal(read_field(path).array, FIELD.array)


def test_ras_vectors_are_turned_or_refused(tmp_path):
    path = write_vectors(tmp_path / "field.nii", VECTORS * (-1, -1, 1))
    patch(path, INTENT_OFFSET, struct.pack("<h", 1006))
    np.testing.assert_array_equal(read_field(path).array, FIELD.array)
    patch(path, INTENT_OFFSET, struct.pack("<h", 1007))
    patch(path, INTENT_NAME_OFFSET, b"NREG_TRANS")
    refused("may not be LPS", path)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (b"space: right-anterior-superior", "may not be LPS"),
        (b"space: LPS\nmeasurement frame: (-1,0,0) (0,-1,0) (0,0,1)", "may not be LPS"),
        (b"space: LPS\ndisplacement field type:=modeling", "pushes points"),
    ],
)
def test_other_nrrd_conventions_are_refused(tmp_path, lines, message):
    path = write_vectors(tmp_path / "field.nrrd")
    path.write_bytes(path.read_bytes().replace(b"space: left-posterior-superior", lines))
    refused(message, path)


@pytest.mark.parametrize("suffix", ["mha", "nii.gz"])
@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        (VECTORS[..., 0], "6×5×4 voxels of 1 value"),
        (VECTORS[..., :2], "of 2 values"),
        (np.ones((4, 5, 6, 3), np.uint8), "unsigned"),
        (VECTORS * (1, 1, np.nan), "NaN"),
    ],
)
def test_what_is_no_field_is_refused(tmp_path, suffix, vectors, message):
    refused(message, write_vectors(tmp_path / f"field.{suffix}", vectors))


def test_a_folder_is_read_in_natural_order_and_a_list_in_its_own(tmp_path):
    with pytest.raises(InputError, match="holds no fields"):
        read_fields(tmp_path)
    paths = [write_vectors(tmp_path / f"dvf_{n}.mhd", np.full((2, 2, 2, 3), float(n))) for n in (10, 8, 9)]
    (tmp_path / "._dvf_8.mhd").touch()
    assert [field.array.max() for field in read_fields(tmp_path)] == [8, 9, 10]
    assert [field.array.max() for field in read_fields(paths)] == [10, 8, 9]
