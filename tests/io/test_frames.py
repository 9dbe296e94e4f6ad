import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image
from pydicom import encaps, uid

from drrsim import InputError
from drrsim.fluoro import colourise, corr_c2g
from drrsim.io import read_frames
from tests.io.builders import cut, instance, item, save, store

FRAMES = np.random.default_rng(0).integers(0, 256, (11, 40, 70), np.uint8)
DEEP = FRAMES * np.uint16(257)


def pictures(suffix, convert=Image.fromarray, **options):
    def write(folder, frames):
        for number, frame in enumerate(frames, 1):
            convert(frame).save(folder / f"Frame {number}{suffix}", **options)
        (folder / "Thumbs.db").write_bytes(b"litter")
        (folder / f"._Frame 1{suffix}").write_bytes(b"litter")
        Image.new("L", (5, 5)).save(folder / "preview.png")
        return folder

    return write


def stack(convert=np.asarray, photometric="minisblack", **options):
    def write(folder, frames):
        tifffile.imwrite(folder / "stack.TIF", convert(frames), photometric=photometric, **options)
        return folder / "stack.TIF"

    return write


def cine(stored, **tags):
    bits = 8 * stored.itemsize
    common = {"Modality": "RF", "SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2"}
    common |= {"BitsAllocated": bits, "BitsStored": bits, "HighBit": bits - 1, "SeriesInstanceUID": "1.2"}
    dataset = instance(uid.XRayRadiofluoroscopicImageStorage, **common | tags)
    store(dataset, stored)
    if tags.get("SamplesPerPixel") == 3:
        dataset.Rows, dataset.Columns = stored.shape[-3:-1]
    return dataset


def multi_frame(convert=np.asarray, syntax=None, **tags):
    def write(folder, frames):
        dataset = cine(convert(frames), NumberOfFrames=len(frames), **tags)
        if syntax == uid.RLELossless:
            dataset.compress(syntax)
        elif syntax == uid.JPEGLosslessSV1:
            coded = []
            for frame in convert(frames):
                sitk.WriteImage(sitk.GetImageFromArray(frame), folder / "a.dcm", True, compressor="JPEG")
                coded += encaps.generate_frames(
                    pydicom.dcmread(folder / "a.dcm").PixelData, number_of_frames=1
                )
            dataset.PixelData = encaps.encapsulate(coded)
        dataset.file_meta.TransferSyntaxUID = syntax or uid.ImplicitVRLittleEndian
        return save(folder, [dataset])[0]

    return write


def shuffled_dicom(folder, frames):
    datasets = [cine(frame, InstanceNumber=number) for number, frame in enumerate(frames)]
    save(folder, [*datasets[::-1], instance(uid.RTPlanStorage, Modality="RTPLAN")])
    return folder


def deep(frames):
    return frames * np.uint16(257)


def rgb(frames):
    return np.stack([frames] * 3, -1)


WRITERS = {
    "png": pictures(".png"),
    "png-16": pictures(".PNG", lambda frame: Image.fromarray(deep(frame))),
    "png-rgba": pictures(".png", lambda frame: Image.fromarray(frame).convert("RGBA")),
    "png-palette": pictures(".png", lambda frame: Image.fromarray(frame).convert("P")),
    "bmp": pictures(".bmp"),
    "bmp-rgb": pictures(".bmp", lambda frame: Image.fromarray(rgb(frame))),
    "tiff-lzw-16": pictures(".tiff", lambda frame: Image.fromarray(deep(frame)), compression="tiff_lzw"),
    "pages": stack(),
    "pages-16-big-endian": stack(deep, byteorder=">"),
    "pages-imagej": stack(deep, imagej=True),
    "pages-bigtiff": stack(deep, bigtiff=True),
    "pages-float": stack(lambda frames: frames / np.float32(255)),
    "pages-white-is-zero": stack(np.invert, "miniswhite"),
    "pages-16-white-is-zero": stack(lambda frames: ~deep(frames), "miniswhite"),
    "pages-rgb-16": stack(lambda frames: rgb(deep(frames)), "rgb"),
    "dicom-files": shuffled_dicom,
    "dicom-8": multi_frame(),
    "dicom-monochrome1": multi_frame(lambda frames: ~deep(frames), PhotometricInterpretation="MONOCHROME1"),
    "dicom-negative-slope": multi_frame(
        lambda frames: ~deep(frames), RescaleSlope=-1, RescaleIntercept=65535
    ),
    "dicom-rgb": multi_frame(rgb, SamplesPerPixel=3, PhotometricInterpretation="RGB", PlanarConfiguration=0),
    "dicom-rle": multi_frame(deep, uid.RLELossless),
    "dicom-jpeg": multi_frame(deep, uid.JPEGLosslessSV1),
    "dicom-deflated": multi_frame(deep, uid.DeflatedExplicitVRLittleEndian),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_the_same_frames_however_they_are_saved(tmp_path, kind):
    recording = read_frames(WRITERS[kind](tmp_path, FRAMES))
    np.testing.assert_allclose(np.array(recording), FRAMES / 255, atol=1e-6)
    np.testing.assert_allclose(recording[3], FRAMES[3] / 255, atol=1e-6)
    assert recording.time_s is None


def test_twelve_bits_and_true_colour(tmp_path):
    [path] = save(tmp_path, [cine(np.array([[0, 4095]], np.uint16), BitsStored=12, HighBit=11)])
    assert read_frames(path)[0].tolist() == [[0, 1]]
    coloured = colourise(FRAMES[:1])[0]
    Image.fromarray(coloured).save(tmp_path / "colour.bmp")
    np.testing.assert_allclose(read_frames(tmp_path / "colour.bmp")[0] * 255, corr_c2g(coloured), atol=1e-4)


def test_times_order_the_frames_across_midnight(tmp_path):
    moments = [("20270102", "000000.05"), ("20270101", "235959.9"), ("20270101", "235959.95")]
    save(
        tmp_path,
        [
            cine(DEEP[place], AcquisitionDate=day, AcquisitionTime=time)
            for place, (day, time) in enumerate(moments)
        ],
    )
    recording = read_frames(tmp_path)
    np.testing.assert_allclose(np.array(recording), FRAMES[[1, 2, 0]] / 255, atol=1e-6)
    np.testing.assert_allclose(np.diff(recording.time_s), (0.05, 0.1), atol=1e-6)


@pytest.mark.parametrize("clock", ["FrameReferenceDateTime", "FrameAcquisitionDateTime"])
@pytest.mark.parametrize("is_shared", [True, False])
def test_enhanced_xa_has_its_facts_in_functional_groups(tmp_path, clock, is_shared):
    def properties(row_mm):
        tags = {"PixelIntensityRelationship": "LIN", "PixelIntensityRelationshipSign": -1}
        return [item(ImagerPixelSpacing=[row_mm, 0.4], **tags)]

    moments = "20270101235959.9", "20270102000000.05", "20270101235959.95"
    frames = [
        item(FrameContentSequence=[item(**{"FrameReferenceDateTime": moments[0], clock: moment})])
        for moment in moments
    ]
    shared = item()
    for holder in [shared] if is_shared else frames:
        holder.FramePixelDataPropertiesSequence = properties(0.3)
    groups = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": frames}
    dataset = cine(
        DEEP[:3], Modality="XA", NumberOfFrames=3, SOPClassUID=uid.EnhancedXAImageStorage, **groups
    )
    recording = read_frames(save(tmp_path, [dataset])[0])
    np.testing.assert_allclose(np.array(recording), FRAMES[[0, 2, 1]] / 255, atol=1e-6)
    np.testing.assert_allclose(np.diff(recording.time_s), (0.05, 0.1), atol=1e-6)
    assert (recording.pixel_mm, recording.is_linear, recording.is_air_bright) == ((0.3, 0.4), True, False)
    frames[1].FramePixelDataPropertiesSequence = properties(0.2)
    with pytest.raises(InputError, match="differ in their ImagerPixelSpacing"):
        read_frames(save(tmp_path, [dataset])[0])


def test_what_is_ambiguous_or_damaged_is_named(tmp_path):
    def refused(cause, path):
        with pytest.raises(InputError, match=cause):
            np.array(read_frames(path))

    refused("holds no frames", tmp_path)
    for name in ("a_1", "a_2", "b_1", "b_2"):
        Image.fromarray(FRAMES[0]).save(tmp_path / f"{name}.png")
    refused(r"2 sets of pictures.*a_\*\.png", tmp_path)
    assert len(read_frames(tmp_path / "b_*.png")) == 2
    cut(tmp_path / "a_2.png", -500)
    refused(r"a_2\.png.*truncated", tmp_path / "a_*.png")
    Image.fromarray(FRAMES[0, 1:]).save(tmp_path / "b_2.png")
    refused("b_2.png is 39×70, and the other frames 40×70", tmp_path / "b_*.png")
    save(tmp_path / "two", [cine(DEEP[0], SeriesInstanceUID=f"1.{number // 2}") for number in range(4)])
    refused("2 series", tmp_path / "two")
    path = multi_frame()(tmp_path / "cut", FRAMES)
    cut(path, -10)
    refused("truncated", path)
    refused("claims 900,000 frames", save(tmp_path, [cine(DEEP[0], NumberOfFrames=900_000)])[0])
    refused("NaN", stack(lambda frames: frames * np.float32(np.nan))(tmp_path, FRAMES))
    refused("ImageJ", stack(imagej=True, truncate=True)(tmp_path, FRAMES))


@pytest.mark.parametrize(
    "names",
    [
        ["Ch1_1_179.9", "Ch1_2_90.1", "Ch1_3_-10.2"],
        ["frame", "frame (2)", "frame (10)"],
        ["t_0.25", "t_0.5", "t_1.0"],
        ["run-1.9", "run-1.10", "run-1.11"],
        ["f-2", "f-10", "f-11"],
    ],
)
def test_names_give_the_order(tmp_path, names):
    for name, frame in zip(names, FRAMES, strict=False):
        Image.fromarray(frame).save(tmp_path / f"{name}.png")
    save(tmp_path, [cine(DEEP[5])])
    np.testing.assert_allclose(np.array(read_frames(tmp_path)), FRAMES[:3] / 255, atol=1e-6)


def test_files_share_one_scale_and_the_clock_that_runs(tmp_path):
    stated = {"AcquisitionTime": "101500", "ContentDate": "20270102"}
    datasets = [
        cine(np.full((2, 2), 1000 // slope, np.uint16), RescaleSlope=slope, ContentTime=time, **stated)
        for slope, time in ((2, "101500.2"), (1, "101500.1"))
    ]
    save(tmp_path, datasets)
    recording = read_frames(tmp_path)
    assert np.ptp(np.array(recording)) == 0 and np.diff(recording.time_s) == pytest.approx(0.1, abs=1e-6)


def test_two_recordings_are_never_joined(tmp_path):
    def refused(cause, folder):
        with pytest.raises(InputError, match=cause):
            read_frames(tmp_path / folder)

    save(tmp_path / "a", [cine(DEEP[:2], NumberOfFrames=2, SeriesInstanceUID=f"1.{tube}") for tube in (1, 2)])
    refused("2 series", "a")
    save(tmp_path / "b", [cine(DEEP[0], PatientID=name) for name in "xy"])
    refused("differ in their PatientID", "b")
    for tube, frame in np.ndindex(2, 3):
        Image.fromarray(FRAMES[0]).save(tmp_path / f"tube{tube}_{frame}.png")
    refused(r"2 sets of pictures.*tube0_\*\.png", "")
    short = cine(DEEP[:2], NumberOfFrames=2)
    short.compress(uid.RLELossless)
    short.NumberOfFrames = 5
    save(tmp_path / "c", [short])
    refused("claims 5 frames", "c")
