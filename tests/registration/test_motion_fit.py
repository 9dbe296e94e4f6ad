import numpy as np
import pytest

import drrsim
from drrsim import Imager, InputError, Renderer, fit_motion
from drrsim.bench.registration import error_mm, exposed
from drrsim.geometry import rigid_pose
from drrsim.motion import Breathing, Signal

pytestmark = pytest.mark.slow
VIEWS = Imager.linac(shape=(128, 128), pixel_mm=3.2).views(gantry=[0, 90])


@pytest.fixture(scope="module")
def breathing():
    return Breathing(drrsim.phantoms.thorax(spacing_mm=4))


@pytest.fixture(scope="module")
def renderer(breathing):
    return Renderer(breathing.patient)


def frames_of(breathing, height_mm, baseline_mm=(0, 0, 0), pose=None):
    field = breathing.follow(Signal([0, 1], [height_mm] * 2), baseline_mm=baseline_mm)[0]
    frames = Renderer(breathing.patient, "siddon", energy_kev=80).render(VIEWS, field, pose=pose)
    return exposed(frames.line_integral, 0), frames.target_mm[0], field


@pytest.mark.parametrize("inhale", [0, 0.6, 1.3])
def test_the_breath_the_baseline_and_the_pose_are_told_apart(breathing, renderer, inhale):
    pose = rigid_pose((8, -6, 11), (2, -3, 1), breathing.patient.isocenter)
    images, target_mm, _ = frames_of(breathing, (0.5 - inhale) * breathing.amplitude_mm, (2, -1.5, 3), pose)
    fit = fit_motion(breathing, images, VIEWS, renderer=renderer)
    assert fit.found and error_mm(fit.pose, pose, breathing.patient.isocenter) < 0.6
    assert np.linalg.norm(fit.target_mm - target_mm) < 0.7
    # Along the body a baseline and a breath look alike, so each is less sure than the target's place.
    assert fit.inhale == pytest.approx(inhale, abs=0.25)
    assert fit.baseline_mm[:2] == pytest.approx((2, -1.5), abs=0.6)


def test_the_deformed_ct_is_that_of_the_frames(breathing, renderer):
    images, _, field = frames_of(breathing, -6)
    fit = fit_motion(breathing, images, VIEWS, renderer=renderer, fits_pose=False, fits_baseline=False)
    assert np.array_equal(fit.pose, np.eye(4)) and not fit.baseline_mm.any()
    truth, still = renderer.project(VIEWS, field), renderer.project(VIEWS)
    remade = Renderer(
        breathing.patient.replace(
            ct=fit.deformed_ct(), phases=None, phase_targets=None, phase_names=None, carried_targets=None
        )
    ).project(VIEWS)
    assert np.std(remade - truth) < 0.3 * np.std(still - truth)
    blend = np.tensordot(fit.phase_weights, [one.array for one in breathing.model.fields], 1)
    assert fit.displacement.array == pytest.approx(blend, abs=1e-3)


def test_a_sequence_gives_its_frames(breathing, renderer, tmp_path):
    sequence = drrsim.simulate(breathing.patient, size_px=128, duration_s=3, fps=1, degradation="flat-panel")
    fit = fit_motion(breathing, sequence, renderer=renderer, frame=2, output=tmp_path / "fit.json")
    assert fit.found and np.linalg.norm(fit.target_mm - sequence.target_mm[2]) < 1
    assert '"inhale"' in (tmp_path / "fit.json").read_text()


def test_noise_is_not_found_and_another_renderer_is_refused(breathing, renderer):
    noise = np.random.default_rng(0).normal(size=(2, 128, 128))
    assert not fit_motion(breathing, noise, VIEWS, renderer=renderer, fits_pose=False).found
    with pytest.raises(InputError, match="same patient"):
        fit_motion(breathing, noise, VIEWS, renderer=Renderer(drrsim.phantoms.thorax(spacing_mm=8)))
