import json
from pathlib import Path

import numpy as np
import pytest

import drrsim
from drrsim.geometry import rigid_pose
from tests.cli.manual import blocks

pytestmark = pytest.mark.slow


@pytest.fixture
def frames(run, small_thorax):
    pose = rigid_pose((6, 4, -9), center_mm=small_thorax.isocenter)
    drrsim.simulate(small_thorax, size_px=128, pose=pose, duration_s=2, fps=1, amplitude_mm=0.1).save(
        "frames"
    )
    return "frames"


def test_the_command_gives_what_the_function_does(run, files, frames):
    status, output, _ = run("register", *files, frames, "--frame", 1, "-o", "match.json")
    assert status == 0 and "longitudinal (Y)" in output and Path("match.png").is_file()
    saved = json.loads(Path("match.json").read_text())
    assert saved["shift_mm"] == pytest.approx((6, 4, -9), abs=0.6)
    assert saved == drrsim.register(drrsim.load(files[0], target=files[2]), frames, frame=1).summary()
    assert run("render", *files, "--pose", "match.json", "--size", 16, "-o", "again")[0] == 0


def test_the_breath_is_fitted_on_request(run, files, frames):
    status, output, _ = run("register", *files, frames, "--motion", "--json")
    assert status == 0 and json.loads(output)["inhale"] == pytest.approx(0.5, abs=0.25)
    assert (
        "--region does not go with --motion"
        in run("register", *files, frames, "--motion", "--region", "spine")[2]
    )


def test_no_match_is_an_error_that_leaves_its_overlay(run, files, frames):
    np.savetxt("far.txt", rigid_pose((150, 0, 120)))
    status, output, errors = run("register", *files, frames, "--pose", "far.txt", "-o", "match.json")
    assert (status, output) == (1, "") and "no match" in errors and Path("match.png").is_file()
    assert "was not found" in run("render", *files, "--pose", "match.json", "-o", "again")[2]


def test_the_manuals_programs_run(small_thorax):
    names = {"drrsim": drrsim, "np": np, "patient": small_thorax}
    exec(blocks("docs/gradients.md", "python"), names)
    assert names["rotation_deg"].grad.any() and names["back"].shape == small_thorax.ct.shape
    exec(blocks("docs/registration.md", "python"), names)
    assert names["match"].found and names["fit"].found
