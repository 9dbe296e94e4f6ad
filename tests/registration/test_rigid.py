"""Frames are made by Siddon's method, at another energy and with noise, so that no DRR equals them."""

import json
import pickle
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image

import drrsim
from drrsim import Imager, InputError, Renderer, register
from drrsim.bench.registration import error_mm, exposed, random_pose, wrist
from drrsim.geometry import pose_parameters, rigid_pose

PANEL = Imager.linac(shape=(112, 128), pixel_mm=3.2)
VIEWS = PANEL.views(gantry=[20, 110])


@cache
def chest(seed=0):
    patient = drrsim.phantoms.thorax(seed, spacing_mm=4)
    return patient, Renderer(patient), Renderer(patient, "siddon", energy_kev=80)


def scene(views=VIEWS, shift_mm=(12, -17, 9), rotation_deg=(4, -3, 5)):
    patient, renderer, source = chest()
    pose = rigid_pose(shift_mm, rotation_deg, patient.isocenter)
    return renderer, exposed(source.project(views, pose=pose), 0), pose


def miss_mm(result, pose):
    assert result.found, result.reason
    return error_mm(result.pose, pose, chest()[0].isocenter)


def test_two_views_give_the_pose(backend):
    _, images, pose = scene(views := PANEL.resized((56, 64)).views(gantry=[20, 110]))
    result = register(
        Renderer(chest()[0], backend=backend),
        backend.upload(images),
        views,
        rigid_pose((8, -12, 5)),
        search_mm=0,
    )
    assert miss_mm(result, pose) < 0.5 and result.unseen_direction is None


@pytest.mark.parametrize("position", ["HFS", "FFP"])
def test_the_correction_puts_the_patient_back(position):
    patient, views = (
        chest()[0].replace(position=position),
        PANEL.views(gantry=[20, 110], couch=25, pitch=2, shift_mm=(5, 0, -8)),
    )
    renderer, pose = Renderer(patient), rigid_pose((12, -17, 9), (4, -3, 5), patient.isocenter)
    result = register(renderer, renderer.project(views, pose=pose), views)
    lateral, longitudinal, vertical, couch, pitch, roll = np.add(result.correction, (5, 0, -8, 25, 2, 0))
    corrected = PANEL.views([20, 110], couch, pitch, roll, (lateral, longitudinal, vertical))
    assert corrected.vectors == pytest.approx(result.correction.applied(views).vectors)
    points_mm = patient.isocenter + 60 * np.eye(3)
    assert corrected.project(points_mm @ pose[:3, :3].T + pose[:3, 3], patient) == pytest.approx(
        views.project(points_mm, patient), abs=0.06
    )


def test_a_patient_too_far_towards_the_head_is_moved_away_from_the_gantry():
    renderer, images, _ = scene(shift_mm=(3, 5, 10), rotation_deg=(0, 0, 0))
    assert register(renderer, images, VIEWS, rotations=False).correction == pytest.approx(
        (-3, -10, 5, 0, 0, 0), abs=0.15
    )


def test_the_uncertainty_is_that_of_repeated_exposures():
    patient, renderer, _ = chest()
    clean = renderer.project(VIEWS, pose=rigid_pose((3, 1, -2), (1, 2, 0), patient.isocenter))
    results = [register(renderer, exposed(clean, seed, 3000), VIEWS) for seed in range(12)]
    ratios = np.mean([one.uncertainty for one in results], axis=0) / np.std(
        [one.correction for one in results], axis=0
    )
    assert 0.7 < np.median(ratios) < 3


@pytest.mark.parametrize("parallel", [False, True])
def test_one_view_says_which_direction_it_cannot_see(parallel):
    views = Imager.linac(shape=(112, 128), pixel_mm=3.2 - parallel, parallel=parallel).views(gantry=0)
    renderer, images, _ = scene(views)
    result = register(renderer, images[0], views)
    assert result.found and result.unseen_direction == pytest.approx((0, 1, 0), abs=0.1)
    assert result.shift_mm[::2] == pytest.approx((12, 9), abs=0.3)
    assert result.uncertainty.vertical_mm > (100 if parallel else 4 * result.uncertainty.lateral_mm)
    assert abs(result.shift_mm[1] + 17) < 4 * result.uncertainty_mm


@pytest.mark.slow
def test_a_far_pose_is_found_with_no_first_guess_and_not_with_a_wrong_one():
    renderer, images, pose = scene(shift_mm=(70, -85, -60), rotation_deg=(25, -22, 28))
    assert miss_mm(register(renderer, images, VIEWS), pose) < 0.5
    assert not register(renderer, images, VIEWS, np.eye(4)).found


def test_frames_of_every_kind_give_the_same_pose():
    renderer, images, pose = scene()
    counts = np.rint(60_000 * np.exp(-images)).clip(0, 65_535).astype(np.uint16)
    greys = np.rint(255 * (1 - images / images.max()).clip(0, 1)).astype(np.uint8)
    hidden = np.where(np.arange(128) < 30, np.nan, 5 * images - 3)
    for frames in (
        counts,
        greys,
        greys[..., None].repeat(3, -1),
        torch.tensor(images)[:, None],
        [*images],
        hidden,
    ):
        assert miss_mm(register(renderer, frames, VIEWS), pose) < 0.6


def test_a_foreign_object_and_scatter_hardly_count():
    renderer, images, pose = scene()
    images = -np.log(np.exp(-images) + 0.01)
    images[:, 30:50, 40:90] += 2
    assert miss_mm(register(renderer, images, VIEWS), pose) < 0.4


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (np.negative, "inverted"),
        (lambda images: images[::-1], "reverse order"),
        (lambda images: images[:, :, ::-1], "mirrored"),
        (np.zeros_like, "blank"),
        (lambda images: np.full_like(images, np.nan), "blank"),
        (lambda images: images * [[[1]], [[0]]], "view 1 is blank"),
        (lambda images: np.random.default_rng(0).normal(size=images.shape), "unlike this patient"),
        (lambda images: np.stack([images[0], images[1, ::-1]]), "views disagree"),
    ],
)
def test_spoilt_frames_are_not_found(spoil, cause):
    renderer, images, _ = scene()
    result = register(renderer, spoil(images), VIEWS, np.eye(4))
    assert not result.found and cause in result.reason
    assert "pose" not in result.summary() and result.overlay.width > 500


def test_views_that_contradict_each_other_are_not_found():
    renderer, images, _ = scene()
    moved = np.stack([images[0], scene(shift_mm=(12, -17, 17))[1][1]])
    for frames, views in ((moved, VIEWS), (images, PANEL.views(gantry=[20, 118]))):
        assert "views disagree" in register(renderer, frames, views, np.eye(4)).reason


def test_many_views_share_one_pose():
    renderer, images, pose = scene(views := PANEL.views(gantry=range(0, 180, 20)))
    result = pickle.loads(pickle.dumps(register(renderer, images, views)))
    assert miss_mm(result, pose) < 0.3 and len(result.view_similarities) == 9 and result.overlay.width


def test_a_match_that_runs_out_of_steps_says_so(monkeypatch):
    monkeypatch.setattr("drrsim.registration.matching.LAST_TOLERANCE_PX", 0)
    result = register(*scene()[:2], VIEWS, np.eye(4))
    assert not result.found and "not converged" in result.reason


@pytest.mark.slow
def test_a_region_follows_its_own_anatomy():
    patient = drrsim.phantoms.thorax(spacing_mm=3)
    renderer, breathing, views = (
        Renderer(patient),
        drrsim.motion.Breathing(patient),
        Imager.linac().views([0, 90]),
    )
    field = breathing.follow(drrsim.motion.Signal([0, 1], [-8.0, -8.0]))[0]
    pose = rigid_pose((5, -8, 6), (2, 1, -2), patient.isocenter)
    frames = renderer.render(views, field, pose=pose)
    on_spine, on_target = (register(renderer, frames, region=name) for name in ("Spine", "target"))
    assert on_spine.found and error_mm(on_spine.pose, pose, patient.isocenter) < 1
    assert on_target.found and patient.isocenter + on_target.shift_mm == pytest.approx(
        frames.target_mm[0], abs=1
    )
    assert np.linalg.norm(on_target.shift_mm - on_spine.shift_mm) > 5
    assert register(renderer, frames, region=patient.target).shift_mm == pytest.approx(
        on_target.shift_mm, abs=0.5
    )


@pytest.mark.parametrize("name", ["out", "out.npz"])
@pytest.mark.parametrize("imager", ["orthogonal", "c-arm"])
def test_rendered_files_carry_their_own_isocentre(tmp_path, name, imager):
    patient, _, _ = chest()
    pose, angles = (
        rigid_pose((6, 4, -9), (2, 0, -3), patient.isocenter),
        {"lao": [0, 80]} if imager == "c-arm" else {},
    )
    radiographs = drrsim.render(patient, imager=imager, size_px=112, pose=pose, **angles)
    radiographs.save(tmp_path / name)
    elsewhere = Renderer(patient.replace(isocenter=(0, 0, 0)))
    from_file, in_memory = (register(elsewhere, frames) for frames in (tmp_path / name, radiographs))
    assert register(elsewhere, radiographs[:]).correction == in_memory.correction
    assert miss_mm(from_file, pose) < 0.4 and from_file.shift_mm == pytest.approx((6, 4, -9), abs=0.3)
    assert from_file.correction == pytest.approx(in_memory.correction, abs=0.01)


def test_one_tubes_files_each_take_their_angle(tmp_path):
    renderer, images, pose = scene()
    paths = [tmp_path / name for name in ("ap.png", "lateral.png")]
    for path, image in zip(paths, images, strict=True):
        Image.fromarray(np.rint(60_000 * np.exp(-image / 2)).clip(0, 65_535).astype(np.uint16)).save(path)
    assert miss_mm(register(renderer, paths, imager=PANEL, gantry_deg=[20, 110]), pose) < 0.4
    with pytest.raises(InputError, match="give `imager=`"):
        register(renderer, paths)
    with pytest.raises(InputError, match="is an input"):
        register(
            renderer, paths, imager=PANEL, gantry_deg=[20, 110], output=tmp_path / "ap.json", overwrite=True
        )


def test_rt_images_state_their_geometry(tmp_path):
    patient, renderer, _ = chest()
    pose = rigid_pose((6, 4, -9), (2, 0, -3), patient.isocenter)
    drrsim.render(patient, imager=PANEL, gantry=[0, 90], pose=pose).save(tmp_path / "out", format="dicom")
    assert miss_mm(register(renderer, sorted((tmp_path / "out").glob("image*.dcm"))), pose) < 0.4


def test_a_saved_result_serves_as_a_pose(tmp_path):
    renderer, images, pose = scene()
    result = register(renderer, images, VIEWS, output=(path := tmp_path / "match.json"))
    assert json.loads(path.read_text())["correction"] == result.correction._asdict()
    assert Image.open(path.with_suffix(".png")).size == result.overlay.size
    assert miss_mm(register(renderer, images, VIEWS, path, search_mm=0), pose) < 0.4
    with pytest.raises(InputError, match="overwrite"):
        register(renderer, images, VIEWS, output=path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"views": None}, "needs its `views`"),
        ({"views": VIEWS[0]}, r"must be \[1, 112, 128\]"),
        ({"images": np.zeros((2, 112, 128), bool)}, "not bool"),
        ({"images": np.zeros((2, 8, 8)), "views": VIEWS.resized((8, 8))}, "at least 16 pixels"),
        ({"region": "liver"}, "choose from target, spine"),
        ({"margin_mm": 3}, "needs `region=`"),
        ({"search_deg": 200}, "from 0 to 180"),
        ({"gantry_deg": 30}, "is for recorded files"),
        ({"rotations": False, "pose": rigid_pose(rotation=(2, 0, 0))}, "has a rotation"),
        ({"frame": 1}, "is for a sequence"),
        ({"pose": 2 * np.eye(4)}, "last row"),
        ({"renderer": "ct/"}, "a Renderer or a Patient"),
    ],
)
def test_bad_arguments_are_refused(changes, cause):
    renderer, images, _ = scene()
    with pytest.raises(InputError, match=cause):
        register(**{"renderer": renderer, "images": images, "views": VIEWS} | changes)


def test_every_real_chest_is_found_and_no_other(shared_data):
    pytest.importorskip("SimpleITK")
    views, rng, other = Imager.linac().views(gantry=[0, 90]), np.random.default_rng(0), chest()[1]
    for path in sorted((shared_data / "chest-cohort").glob("*/ct.nii.gz")):
        patient = drrsim.load(path)
        renderer, pose = Renderer(patient), random_pose(rng, 20, 5, patient.isocenter)
        images = exposed(Renderer(patient, "siddon", energy_kev=75).project(views, pose=pose), 0)
        result = register(renderer, images, views)
        assert result.found and error_mm(result.pose, pose, patient.isocenter) < 0.3, path
        if rng.random() < 0.25:
            assert "another patient" in register(other, images, views, np.eye(4)).reason, path
        other = renderer


def test_real_radiographs_of_a_wrist_agree_between_their_views(shared_data):
    patient, views, frames = wrist(shared_data / "wrist-biplane")
    renderer, center_mm = Renderer(patient), patient.ct.center_mm
    guess = rigid_pose((90, 135, 55), (-10, -118, -130), center_mm)
    pair = register(renderer, frames[1], views, guess)
    assert pair.found and min(pair.view_similarities) > 0.6
    for view in range(2):
        alone = register(renderer, frames[1, view], views[view], pair, search_mm=0)
        shift_mm, turn_deg = pose_parameters(
            alone.pose @ np.linalg.inv(pair.pose), (pair.pose @ (*center_mm, 1))[:3]
        )
        assert (
            alone.found
            and np.linalg.norm(np.cross(shift_mm, alone.unseen_direction)) < 0.6
            and np.linalg.norm(turn_deg) < 2
        )
