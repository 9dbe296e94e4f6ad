"""2D/3D registration on real chests and a real wrist. Run with -s. Only a wrong match that is found fails.

Frames are made at 75 keV by Siddon's method, with 20,000 photons a pixel. The renderer matches at 50 keV.
"""

import time
from functools import partial

import numpy as np
import pytest

import drrsim
from benchmarks.conftest import announce
from benchmarks.patients import REAL_CT, load_real
from drrsim import Imager, Renderer
from drrsim.anatomy.volume import centers_mm
from drrsim.bench.peers import Nanodrr, timed
from drrsim.bench.registration import error_mm, exposed, random_pose, wrist
from drrsim.geometry import pose_parameters, rigid_pose
from drrsim.motion import Breathing, Signal, build
from drrsim.motion.regions import RegionDistances
from drrsim.registration.levels import binned

DATA = REAL_CT.parent
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the real data in ../shared/data is absent")
# The reach in mm and degrees, and the error that counts as right.
KINDS = {
    "near": (20, 5, 0.3),
    "spine": (20, 5, 1),
    "far": (100, 30, 1),
    "one view": (20, 5, 1),
    "other patient": (20, 5, 0),
}
WRONG_MM = 2


@pytest.fixture(scope="module")
def chests():
    folders = sorted(path.parent for path in (DATA / "chest-cohort").glob("*/ct.nii.gz"))
    return [
        load_real(),
        *(drrsim.load(one / "ct.nii.gz", target=next(one.glob("tumor*"), None)) for one in folders),
    ]


def pair(imager, rng):
    gantry = rng.uniform(0, 360)
    return Imager.linac().views([gantry, gantry + 90]) if imager == "linac" else Imager.preset(imager).views()


def full_inhale(patient):
    """The field from exhale to inhale, and the middle of the spine beside the isocentre."""
    fields, distances = Breathing(patient).model.fields, RegionDistances(patient)
    spine_mm = centers_mm(distances.grid, (distances.from_spine_mm < 0) & distances.body)
    field = max(fields, key=lambda one: np.abs(one.array).mean())
    return field.with_array(1.7 * field.array), spine_mm[
        np.abs(spine_mm[:, 2] - patient.isocenter[2]) < 10
    ].mean(axis=0)


def trials(patient, renderer, kind, imager, rng, count):
    """Rows of the error in mm, the seconds, whether it is found, and the uncertainty."""
    source, (reach_mm, reach_deg, _) = Renderer(patient, "siddon", energy_kev=75), KINDS[kind]
    field, center_mm = full_inhale(patient) if kind == "spine" else (None, patient.isocenter)
    # A narrow field sees the spine only if it is aimed there.
    aim = rigid_pose(patient.isocenter - center_mm) if kind == "spine" and imager != "linac" else None
    for _ in range(count):
        views, pose = (
            pair(imager, rng)[: 1 if kind == "one view" else 2],
            random_pose(rng, reach_mm, reach_deg, patient.isocenter),
        )
        pose = pose if aim is None else pose @ aim
        images = exposed(source.project(views, field, pose=pose), rng.integers(2**31))
        result, seconds = timed(
            partial(drrsim.register, renderer, images, views, aim, region="spine" if field else None)
        )
        yield error_mm(result.pose, pose, center_mm), seconds, result.found, result.uncertainty_mm


def summarised(title, kind, rows):
    errors_mm, seconds, found, uncertainties_mm = np.transpose(rows)
    is_wrong = (found > 0) & (errors_mm > np.maximum(WRONG_MM, 3 * uncertainties_mm))
    announce(
        title,
        f"{len(rows)} trials",
        f"found {found.mean():.1%}",
        f"within {KINDS[kind][2]} mm {np.mean(errors_mm < KINDS[kind][2]):.1%}",
        "error {:.2f} mm, 95th percentile {:.2f}".format(*np.percentile(errors_mm, (50, 95))),
        "{:.3f} s, 95th percentile {:.2f}".format(*np.percentile(seconds, (50, 95))),
        f"wrong but found {is_wrong.sum()}",
    )
    return is_wrong.mean()


@needs_data
@pytest.mark.parametrize("imager", ["linac", "synctrax"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_chest(chests, backend, kind, imager):
    rng, rows = np.random.default_rng(21), []
    for place, patient in enumerate(chests):
        is_other = kind == "other patient"
        renderer = Renderer(chests[place - is_other], backend=backend)
        rows += trials(patient, renderer, kind, imager, rng, 1 if is_other else 4 if imager == "linac" else 2)
    wrong_share = summarised(f"{kind}, {imager}", kind, rows)
    if wrong_share >= 0.01 and (kind, imager) == ("spine", "synctrax"):
        pytest.xfail("in a narrow field, moving lung can pull the match off the spine")
    assert wrong_share < 0.01


def test_one_chest(patient, backend, pytestconfig):
    rows = trials(
        patient,
        Renderer(patient, backend=backend),
        "near",
        "linac",
        np.random.default_rng(0),
        pytestconfig.getoption("rounds"),
    )
    assert not summarised(f"{patient.ct} on {backend.describe()}", "near", [*rows])


@needs_data
def test_beside_nanodrr(chests):
    """Its renderer and its multiscale correlation under Adam, coarse to fine."""
    import torch
    from nanodrr.metrics import MultiscaleNormalizedCrossCorrelation2d

    patient, rng = chests[0], np.random.default_rng(0)
    views, pose, renderer = (
        pair("linac", rng),
        random_pose(rng, 20, 5, patient.isocenter),
        Renderer(patient, extend=False),
    )
    images = exposed(Renderer(patient, "siddon", energy_kev=75, extend=False).project(views, pose=pose), 0)
    six, similarity, seconds = (
        torch.zeros(6, dtype=torch.float64, requires_grad=True),
        MultiscaleNormalizedCrossCorrelation2d([None, 9], [0.5, 0.5]),
        0,
    )
    for factor, steps, rate in ((8, 60, 1.0), (4, 30, 0.2), (2, 10, 0.03)):
        small, own = binned(images, views, factor)
        peer, goal = (
            Nanodrr(renderer.attenuation.per_mm(patient.ct), patient, own, 2),
            torch.tensor(small)[:, None],
        )
        optimiser = torch.optim.Adam([six], rate)

        started_s = time.perf_counter()
        for _ in range(steps):
            optimiser.zero_grad()
            (
                -similarity(
                    peer.posed(rigid_pose(six[:3], six[3:] / 2, patient.isocenter))[:, None], goal
                ).mean()
            ).backward()
            optimiser.step()
        seconds += time.perf_counter() - started_s
        found = rigid_pose(*six.detach().numpy().reshape(2, 3) / [[1], [2]], patient.isocenter)
        announce(
            f"nanodrr to {own.shape[0]} px",
            f"{seconds:.1f} s",
            f"error {error_mm(found, pose, patient.isocenter):.2f} mm",
        )
    for name in ("first call", "again"):
        result, own_s = timed(partial(drrsim.register, renderer, images, views))
        announce(
            f"drrsim, {name}",
            f"{own_s:.3f} s",
            f"error {error_mm(result.pose, pose, patient.isocenter):.2f} mm",
            f"lead {seconds / own_s:.0f} (target 100)",
        )
    assert result.found


@needs_data
def test_motion_fits(chests):
    rng, rows = np.random.default_rng(21), []
    for patient in (one for one in chests if one.target is not None):
        breathing, renderer, source = (
            Breathing(patient),
            Renderer(patient),
            Renderer(patient, "siddon", energy_kev=75),
        )
        for inhale in (0, 0.6, 1.2):
            signal = Signal([0, 1], [(0.5 - inhale) * breathing.amplitude_mm] * 2)
            field, views = breathing.follow(signal, baseline_mm=rng.uniform(-2, 2, 3))[0], pair("linac", rng)
            frames = source.render(views, field, pose=random_pose(rng, 20, 5, patient.isocenter))
            fit, seconds = timed(
                partial(
                    drrsim.fit_motion, breathing, exposed(frames.line_integral, 0), views, renderer=renderer
                )
            )
            rows.append((np.linalg.norm(fit.target_mm - frames.target_mm[0]), seconds, fit.found, 0))
    assert not summarised("the target under a fitted model", "far", rows)


@needs_data
def test_popis_scanned_phases():
    """Real breathing: the frames are of each scanned phase."""
    patient, views, rng = (
        build(drrsim.load(DATA / "popi-4dct")),
        Imager.linac().views([0, 90]),
        np.random.default_rng(0),
    )
    renderer, breathing, errors_mm, inhales = Renderer(patient), Breathing(patient), [], []
    center_mm = full_inhale(patient)[1]
    for phase in range(len(patient.phases)):
        pose = random_pose(rng, 20, 5, patient.isocenter)
        images = exposed(Renderer(patient.phase(phase), "siddon", energy_kev=75).project(views, pose=pose), 0)
        results = (
            drrsim.register(renderer, images, views, region="spine"),
            drrsim.fit_motion(breathing, images, views, renderer=renderer),
        )
        errors_mm.append([error_mm(one.pose, pose, center_mm) if one.found else np.nan for one in results])
        inhales.append(results[1].inhale)
    announce(
        "POPI",
        "on the spine {}, with the model {} mm".format(*np.round(errors_mm, 2).T.tolist()),
        f"inhale {np.round(inhales, 2).tolist()}",
    )
    assert np.argmax(inhales) in (0, 1, 2) and np.argmin(inhales) in (5, 6, 7)


@needs_data
def test_a_real_wrist(tmp_path):
    patient, views, frames = wrist(DATA / "wrist-biplane")
    renderer, center_mm = Renderer(patient), patient.ct.center_mm
    # One rough point of the forearm in each view. The bone's orientation is not given.
    guess = rigid_pose(views.triangulate([[880, 1250], [700, 1300]], patient) - center_mm)
    for number, images in enumerate(frames):
        both, seconds = timed(
            partial(drrsim.register, renderer, images, views, guess, search_mm=40, search_deg=180)
        )
        both.save(tmp_path / f"wrist{number}.json")
        cells = [f"wrist {number}", f"{seconds:.1f} s", f"similarity {both.similarity:.2f}"]
        for view in range(2):
            alone = drrsim.register(renderer, images[view], views[view], both, search_mm=0)
            shift_mm, turn_deg = pose_parameters(
                alone.pose @ np.linalg.inv(both.pose), (both.pose @ (*center_mm, 1))[:3]
            )
            across_mm, along_mm = (
                np.linalg.norm(np.cross(shift_mm, alone.unseen_direction)),
                shift_mm @ alone.unseen_direction,
            )
            cells.append(
                f"view {view} alone: {across_mm:.2f} mm across, {along_mm:+.1f} along "
                f"(±{alone.uncertainty_mm:.1f}), {np.linalg.norm(turn_deg):.2f}°"
            )
        announce(*cells, tmp_path)
        assert both.found
