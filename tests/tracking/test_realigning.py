import numpy as np
import pytest

import drrsim
from drrsim import InputError
from drrsim.geometry import rigid_pose
from drrsim.tracking import FirstFrameError


def simulated(patient, run, pose, **options):
    return drrsim.simulate(
        patient,
        imager=drrsim.Tracker.load(run).imager,
        duration_s=4,
        fps=5,
        amplitude_mm=8,
        pose=pose,
        **options,
    )


def rms_mm(trajectory, sequence):
    return np.sqrt(np.nanmean((trajectory.position_mm - sequence.target_mm) ** 2))


def test_a_set_up_error_is_no_longer_outside_the_training(tracker_run, small_thorax, tmp_path):
    pose = rigid_pose((22, -18, 25), (1, -1, 1), small_thorax.isocenter)
    planned, moved = (simulated(small_thorax, tracker_run, one) for one in (None, pose))
    assert drrsim.track(tracker_run, moved).found.mean() < 0.2
    usual_mm = rms_mm(drrsim.track(tracker_run, planned), planned)
    match = drrsim.register(small_thorax, moved, output=tmp_path / "match.json")
    for options in (
        {"register": True, "patient": small_thorax},
        {"pose": match},
        {"pose": tmp_path / "match.json"},
    ):
        trajectory = drrsim.track(tracker_run, moved, **options)
        assert trajectory.found.mean() > 0.9 and rms_mm(trajectory, moved) < usual_mm + 0.4
        assert trajectory.pose == pytest.approx(match.pose, abs=4)
    true_px = moved.views[:2].project(moved.target_mm, small_thorax).swapaxes(0, 1)
    assert np.nanmax(np.abs(trajectory.pixels - true_px)) < 1.5


def test_a_rotation_that_training_never_had_costs_about_a_millimetre(tracker_run, small_thorax):
    pose = rigid_pose((22, -18, 25), (3, -2, 4), small_thorax.isocenter)
    trajectory = drrsim.track(tracker_run, moved := simulated(small_thorax, tracker_run, pose), pose=pose)
    assert trajectory.found.all() and rms_mm(trajectory, moved) < 1.5


def test_recorded_frames_are_checked_in_their_pose(tracker_run, small_thorax, tmp_path):
    pose = rigid_pose((35, -30, 40), center_mm=small_thorax.isocenter)
    (sequence := simulated(small_thorax, tracker_run, pose)).save(tmp_path / "moved")
    folders = [tmp_path / "moved" / f"image_tube{tube}" for tube in (1, 2)]
    for options in ({"pose": pose}, {"register": True}):
        trajectory = drrsim.track(tracker_run, folders, patient=small_thorax, fps=5, **options)
        assert trajectory.found.mean() > 0.9 and rms_mm(trajectory, sequence) < 1.2


def test_frames_with_no_match_are_refused(tracker_run, small_thorax):
    sequence = simulated(small_thorax, tracker_run, None)
    flipped = np.array([frame.image[:, ::-1] for frame in sequence[:2]])
    with pytest.raises(FirstFrameError, match="no match: the frames seem upside down"):
        drrsim.track(tracker_run, flipped, fps=5, patient=small_thorax, register=True, pose=np.eye(4))
    failed = drrsim.register(small_thorax, flipped[0], sequence.views[:2], np.eye(4))
    with pytest.raises(InputError, match="was not found"):
        drrsim.track(tracker_run, sequence, pose=failed)
