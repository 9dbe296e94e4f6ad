import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

import drrsim
from drrsim import Imager, InputError
from drrsim.cli import main
from drrsim.geometry import Setup
from drrsim.io import read_frames, write_rt_images
from tests.io.builders import FRAME, ct_slices, item, plan, save

ORIGIN = Setup(np.zeros(3))
POINT = (10, 20, 30)


def changed(folder, views=None, **tags):
    """An RT Image with these tags set, or removed where they are None."""
    views = Imager.linac(1000, 1500, (41, 61), (2, 1)).views() if views is None else views
    [path] = write_rt_images(folder, np.zeros((1, *views.shape), np.uint8), views, ORIGIN, overwrite=True)
    dataset = pydicom.dcmread(path)
    for keyword, value in tags.items():
        delattr(dataset, keyword) if value is None else setattr(dataset, keyword, value)
    dataset.save_as(path)
    return path


@pytest.mark.parametrize(
    ("tags", "u_mm", "v_mm"),
    [
        ({}, 14.7059, 44.1176),
        ({"GantryAngle": 90, "PatientSupportAngle": 90}, 29.1262, 14.5631),
        ({"GantryAngle": 90, "TableTopEccentricAngle": 90}, 29.1262, 14.5631),
        (
            {
                "GantryAngle": 30,
                "PatientSupportAngle": 45,
                "TableTopPitchAngle": 3.0,
                "TableTopRollAngle": 358.0,
            },
            -4.9967,
            43.2214,
        ),
        ({"XRayImageReceptorTranslation": [7, -3, -500], "RTImageSID": None}, 7.7059, 47.1176),
        ({"XRayImageReceptorAngle": 90, "RTImagePosition": ""}, 44.1176, -14.7059),
        ({"RTImagePosition": [-25, 44]}, 9.7059, 40.1176),
        ({"RTImageSID": 1000}, 9.8039, 29.4118),
        ({"RTImageOrientation": [-1, 0, 0, 0, -1, 0], "RTImagePosition": [30, 40]}, -14.7059, 44.1176),
        ({"IsocenterPosition": list(POINT)}, 0, 0),
    ],
)
def test_tags_give_the_worked_values(tmp_path, tags, u_mm, v_mm):
    views = read_frames(changed(tmp_path, **tags)).views(ORIGIN)
    np.testing.assert_allclose(views.project(POINT, ORIGIN)[0], (30 + u_mm, 20 - v_mm / 2), atol=1e-3)


def test_the_real_images(shared_data):
    drr, kv = (read_frames(shared_data / "dicom-cases" / f"rtimage-{name}.dcm") for name in ("drr", "kv"))
    np.testing.assert_allclose(
        drr.views().vectors, Imager.linac(1000, 1000, (512, 512), 0.9765625).views().vectors, atol=1e-9
    )
    offset_mm = (-198.6545 + 511.5 * 0.388, 149.0011 - 383.5 * 0.388)
    expected = Imager.linac(1000, 1499, (768, 1024), 0.388, offset_mm=offset_mm).views(270)
    np.testing.assert_allclose(kv.views().vectors, expected.vectors, atol=1e-9)
    assert kv.views(kv_offset_deg=90).poses["gantry_deg"] == 0 and kv.isocenter_mm is None
    stored = pydicom.dcmread(shared_data / "dicom-cases" / "rtimage-kv.dcm", force=True).PixelData
    np.testing.assert_allclose(kv[0].ravel() * 65535, np.frombuffer(stored, "<u2"), atol=0.01)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"GantryAngle": None}, "no GantryAngle"),
        ({"RTImageSID": "", "XRayImageReceptorTranslation": None}, "no RTImageSID"),
        ({"RadiationMachineSAD": 0}, "RadiationMachineSAD.*above zero"),
        ({"RTImagePosition": [-30, -40]}, "y positive"),
        ({"RTImagePosition": [0, 0]}, "y positive"),
        ({"RTImagePlane": "NON_NORMAL"}, "no RTImageOrientation"),
        ({"ImagePlanePixelSpacing": [1]}, "ImagePlanePixelSpacing.*2 numbers"),
    ],
)
def test_doubtful_geometry_is_named_and_the_pixels_still_open(tmp_path, tags, cause):
    recording = read_frames(changed(tmp_path, **tags))
    assert recording[0].shape == (41, 61) and not recording.has_geometry
    with pytest.raises(InputError, match=cause):
        recording.views()


def test_each_frame_of_a_cine_has_its_angle_and_time(tmp_path):
    exposures = [item(ReferencedFrameNumber=4, KVP=100)] + [
        item(ReferencedFrameNumber=frame, GantryAngle=angle) for frame, angle in ((1, 10), (3, 12.5))
    ]
    path = changed(
        tmp_path,
        NumberOfFrames=4,
        FrameTimeVector=[0, 100, 100, 300],
        ExposureSequence=exposures,
        PixelData=bytes(2 * 4 * 41 * 61),
    )
    recording = read_frames(path)
    assert recording.views().poses["gantry_deg"].tolist() == [10, 10, 12.5, 12.5]
    np.testing.assert_allclose(np.diff(recording.time_s), (0.1, 0.1, 0.3), atol=1e-6)


def test_values_come_back_and_another_library_reads_them(tmp_path):
    views, rng = Imager.preset("synctrax").resized((8, 8)).views(), np.random.default_rng(0)
    for name, images, scale in (
        ("grey", rng.integers(0, 256, (2, 8, 8), np.uint8), 257),
        ("label", rng.random((2, 8, 8)) > 0.5, 65535),
        ("half", rng.random((2, 8, 8)).astype(np.float16) * 7, 1),
        ("integral", rng.random((2, 8, 8), np.float32) * 7, 1),
    ):
        paths = write_rt_images(tmp_path / name, images, views, ORIGIN)
        found = np.concatenate([sitk.GetArrayFromImage(sitk.ReadImage(path)) for path in paths])
        np.testing.assert_allclose(found, images.astype(float) * scale, atol=1e-4)
    with pytest.raises(InputError, match="exists"):
        write_rt_images(tmp_path / name, images, views, ORIGIN)
    with pytest.raises(InputError, match="need an image each"):
        write_rt_images(tmp_path / "new", images[:1], views, ORIGIN)


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "ct", ct_slices(PatientPosition="FFP", StudyInstanceUID="1.2.9"))
    return lambda line: main(["render", *line.split()])


def test_the_command_renders_the_view_of_what_it_wrote(command, tmp_path, capsys):
    pose = "--imager exactrac --tubes 2 --size 96 --couch 0,70 --pitch 2 --shift 3,-2,1"
    assert command(f"ct {pose} --format dicom --layer line_integral -o frames") == 0
    assert command(f"ct {pose} -o posed.npz") == 0
    assert command("ct --like frames -o like.npz") == 0
    posed, like = np.load("posed.npz"), np.load("like.npz")
    np.testing.assert_allclose(like["matrix"], posed["matrix"], atol=1e-4)
    np.testing.assert_allclose(like["line_integral"], posed["line_integral"], atol=1e-4)
    assert like["couch_deg"].tolist() == [0, 70] and posed["line_integral"].max() > 0.1
    assert (
        command("ct --like frames --size 8 --format dicom --layer line_integral -o frames --overwrite") == 1
    )
    assert "is an input" in capsys.readouterr().err
    assert command("ct --size 64 --tubes 1 -o frames --overwrite") == 0
    assert not list(tmp_path.glob("frames/*.dcm"))


def test_output_names_the_patient_only_when_asked(command, tmp_path):
    assert command("ct --tubes 1 --size 32 -o plain.dcm") == 0
    content = (tmp_path / "plain.dcm").read_bytes()
    assert b"Private" not in content and FRAME.encode() + b"\0" not in content and b"1.2.9\0" not in content
    assert command("ct --tubes 1 --size 32 -o named.dcm --with-identity") == 0
    named = pydicom.dcmread("named.dcm")
    assert (named.PatientID, named.StudyInstanceUID, named.FrameOfReferenceUID) == (
        "Private-1",
        "1.2.9",
        FRAME,
    )
    save(tmp_path / "other", ct_slices(FrameOfReferenceUID="7.7"))
    with pytest.raises(InputError, match="another frame of reference"):
        drrsim.load("other", setup=read_frames("named.dcm"))


@pytest.mark.parametrize("number", [2, 0])
def test_an_image_without_an_isocentre_takes_its_beams(command, tmp_path, number):
    treatment = plan((1, 2, 9), (-3, 0, 12))
    treatment.BeamSequence[1].BeamNumber = number
    save(tmp_path / "ct", [treatment], "plan")
    reference = [item(ReferencedSOPInstanceUID=treatment.SOPInstanceUID)]
    path = changed(
        tmp_path, IsocenterPosition=None, ReferencedRTPlanSequence=reference, ReferencedBeamNumber=number
    )
    assert tuple(drrsim.load("ct", setup=read_frames(path)).isocenter) == (-3, 0, 12)


def test_a_clinics_own_files_are_never_replaced(command, tmp_path, capsys):
    recorded = changed(tmp_path / "kv", Manufacturer="Another")
    content = recorded.read_bytes()
    assert command("ct --size 64 -o kv --overwrite") == 0
    assert command("ct --size 64 --format dicom -o kv --overwrite") == 1
    assert command("ct --size 64 --tubes 1 -o ct/ct3.dcm --overwrite") == 1
    assert capsys.readouterr().err.count("never replaced") == 2 and recorded.read_bytes() == content
