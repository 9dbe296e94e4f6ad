import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageSequence

import drrsim
from drrsim import InputError
from drrsim.data import Recipe
from drrsim.io import read_trace
from drrsim.io.writers.folder import telling_frames
from drrsim.simulation.reading import read_sequence
from tests.cli.outputs import names_here, pngs, table
from tests.engine.scenes import centroids_px
from tests.simulation.sequences import AXES, positions_mm

BATCH = "drrsim.simulation.radiographs._BATCH_PIXELS"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def rod():
    return drrsim.phantoms.dynamic(spacing_mm=4, diameter_mm=30)


def small(patient, **options):
    return drrsim.simulate(patient, **{"size_px": 32, "fps": 2, "duration_s": 2, "backend": "cpu"} | options)


def settings(folder):
    return json.loads(Path(folder, "settings.json").read_text())


def played(path):
    """Each picture of an animation, and when it ends, in seconds."""
    with Image.open(path) as animation:
        shown = [
            (np.array(one.convert("RGB")), one.info["duration"]) for one in ImageSequence.Iterator(animation)
        ]
    pictures, durations_ms = zip(*shown, strict=True)
    return np.array(pictures), np.cumsum(durations_ms) / 1000


def test_a_stereo_sequence_and_its_truth(rod):
    job = {"imager": "synctrax", "size_px": 96, "tubes": [3, 1], "couch": 20}
    sequence = small(rod, **job, signal="Sine", fps=3, duration_s=4)
    assert sequence.save("out").empty_labels == 0
    assert_allclose(sequence.target_mm, positions_mm("out"), atol=1e-5)
    assert_array_equal([frame.image[1] for frame in sequence], pngs("out/image_tube1/*"))
    assert sequence[-1].time_s == sequence.time_s[11] and len(sequence.views) == 24
    columns, views, found_mm = table("out/trajectory.csv"), table("out/views.csv"), positions_mm("out")
    assert list(columns) == [
        "frame",
        "time_s",
        *AXES,
        "tube3_column",
        "tube3_row",
        "tube1_column",
        "tube1_row",
    ]
    time_s = np.arange(12) / 3
    assert_allclose(columns["time_s"], time_s)
    assert_allclose(found_mm, rod.isocenter + np.outer(np.cos(np.pi * time_s / 2), (0, 0, 10)), atol=0.2)
    assert views["tube"].tolist() == [3, 1] * 12
    assert_allclose(views["time_s"], time_s.repeat(2))
    for tube in (1, 3):
        pixels = np.column_stack([columns[f"tube{tube}_column"], columns[f"tube{tube}_row"]])
        assert np.ptp(pixels, axis=0).max() > 10
        assert_allclose(centroids_px(pngs(f"out/label_tube{tube}/*") > 0), pixels, atol=0.3)
    assert_allclose(read_trace("out/trajectory.csv", centered=False).position_mm, found_mm)
    assert (settings("out")["format_version"], settings("out")["tubes"]) == (1, [3, 1])

    pictures, ends_s = played("out/animation.webp")
    assert_allclose(ends_s, time_s + 1 / 3, atol=6e-4)
    first_tube = pictures[:, 20:276, :256].astype(int)
    outlines = first_tube[..., 0] - first_tube[..., 2] > 40
    assert_allclose(centroids_px(outlines)[:, 1], (columns["tube3_row"] + 0.5) * 256 / 96 - 0.5, atol=3)


@pytest.mark.slow
def test_a_single_ct_follows_the_signal_and_the_changes(small_thorax):
    changes = {"baseline_mm": (1, 0, -2), "drift_mm_per_min": (0, 0, 12), "shrinkage": 0.3}
    breaths = {"amplitude_mm": 9, "period_s": 3, "seed": 5, "duration_s": 6}
    sequence = small(small_thorax.replace(motion=None), signal="erratic", **breaths, **changes)
    stored = sequence.save("out").settings
    signal = drrsim.motion.signals.irregular("erratic", rate_hz=2, **breaths)
    wanted_mm = stored["middle_mm"][2] + signal.position_mm - 2 + signal.time_s / 5
    assert stored["model"] == "single-ct"
    assert_allclose(positions_mm("out")[:, 2], wanted_mm, atol=0.2)
    assert_allclose(sequence.target_mm, positions_mm("out"), atol=1e-5)


@pytest.mark.parametrize("gantry_deg_per_s", [0, 20])
def test_a_tube_keeps_its_first_window_while_its_pose_holds(small_thorax, gantry_deg_per_s, monkeypatch):
    job = {"gantry": 10, "gantry_deg_per_s": gantry_deg_per_s, "degradation": "flat-panel"}
    frames = list(small(small_thorax, duration_s=4, **job))
    integrals = np.array([frame.line_integral for frame in frames])
    own = np.percentile(integrals, (0.5, 99.5), axis=(2, 3), keepdims=True)
    white, black = own if gantry_deg_per_s else own[:, :1]
    greys = 255 * np.clip((black - integrals) / (black - white), 0, 1)
    assert_allclose([frame.image for frame in frames], greys, atol=1)
    other_white, other_black = own[:, :1] if gantry_deg_per_s else own
    assert (
        np.abs(255 * np.clip((other_black - integrals) / (other_black - other_white), 0, 1) - greys).max() > 2
    )

    # Neither later frames nor the size of a batch change a pixel.
    monkeypatch.setattr(BATCH, 2 * 2 * 32 * 32)
    shorter = small(small_thorax, duration_s=1.5, **job)
    assert_array_equal([one.degraded for one in reversed(shorter)], [one.degraded for one in frames[2::-1]])


@pytest.mark.parametrize("imager", ["orthogonal", "synctrax"])
def test_noise_belongs_to_the_seed_the_tube_and_the_frame(rod, imager):
    def noisy(**options):
        still = {"amplitude_mm": 0, "degradation": "gaussian", "window": (0, 7), "imager": imager}
        return np.array([frame.degraded for frame in small(rod, **still | options)])

    every = noisy(tubes=[4, 3, 2, 1][2 * (imager == "orthogonal") :])
    assert len(np.unique(every.reshape(-1, 32, 32), axis=0)) == 4 * every.shape[1]
    assert_array_equal(noisy(tubes=[2], duration_s=1)[:, 0], every[:2, -2])
    assert_array_equal(noisy()[:, 0], every[:, -1])
    assert (noisy(seed=1)[:, 0] != every[:, -1]).mean() > 0.3


@pytest.mark.parametrize(
    ("function", "options", "antialias"),
    [
        ("simulate", {}, True),
        ("simulate", {"antialias": False}, False),
        ("simulate", {"method": "Siddon"}, False),
        ("render", {}, False),
        ("render", {"antialias": True}, True),
    ],
)
def test_coarse_pixels_are_antialiased(rod, function, options, antialias):
    still = {"amplitude_mm": 0, "duration_s": 0.01} if function == "simulate" else {}
    frames = getattr(drrsim, function)(rod, imager="coronal", size_px=64, backend="cpu", **still, **options)
    assert frames.save("a.npz").settings["antialias"] is antialias
    found, views = frames[0].line_integral, frames.views
    errors = [np.abs(drrsim.Renderer(rod, antialias=on).project(views) - found).max() for on in (False, True)]
    assert np.argmin(errors) == antialias


def test_a_measured_trace(rod, shared_data):
    path = shared_data / "traces" / "calypso" / "lung-1.txt"
    found_mm = small(rod, signal=path, fps=5, duration_s=5).target_mm
    left, superior, anterior = np.loadtxt(path, usecols=(1, 2, 3), max_rows=25).T
    assert np.ptp(found_mm - np.column_stack([left, -anterior, superior]), axis=0).max() < 0.2


def test_a_signal_is_followed_to_its_end(rod):
    signal = drrsim.motion.signals.sine(amplitude_mm=8, duration_s=30, rate_hz=2)
    sequence = drrsim.simulate(rod, signal=signal, fps=2, size_px=8)
    assert_allclose(sequence.target_mm[:, 2], rod.isocenter[2] + signal.position_mm, atol=0.2)


def test_without_a_target_the_trajectory_is_the_signal(rod):
    sequence = small(drrsim.Patient(rod.ct, motion=rod.motion), signal="sine", amplitude_mm=16)
    sequence.save("out")
    assert sequence.target_mm is sequence[0].label is None and not list(Path("out").glob("label*"))
    assert list(table("out/trajectory.csv")) == ["frame", "time_s", "superior_offset_mm"]
    signal = read_trace("out/trajectory.csv", centered=False)
    assert_allclose(signal.position_mm, 8 * np.cos(np.pi * np.arange(4) / 4), atol=1e-6)
    assert len(np.unique(pngs("out/image_tube1/*"), axis=0)) == 4


@pytest.mark.parametrize(("fps", "duration_s", "shown_s"), [(70, 1, 1), (1, 25, 20), (15, 0.01, None)])
def test_the_animation_is_bounded_and_keeps_its_speed(rod, fps, duration_s, shown_s):
    small(rod, tubes=[1], size_px=8, fps=fps, duration_s=duration_s).save("out")
    if shown_s is None:
        assert Image.open("out/animation.webp").n_frames == len(positions_mm("out")) == 1
    else:
        _, ends_s = played("out/animation.webp")
        assert ends_s[-1] == shown_s and len(ends_s) == min(fps, 14) * shown_s


@pytest.mark.slow
def test_the_animation_shows_each_view_clean_beside_noisy(rod):
    small(rod, size_px=256, degradation="synctrax").save("out")
    tiles = np.hsplit(played("out/animation.webp")[0][0, 20:276, :, 1].astype(int), 4)
    frames = [pngs(f"out/{layer}_tube{tube}/*")[0] for tube in (1, 2) for layer in ("image", "degraded")]
    assert [np.argmin([np.abs(tile - frame).mean() for frame in frames]) for tile in tiles] == [0, 1, 2, 3]


def test_the_contact_sheet_spans_the_breath_even_if_its_steps_keep_time_with_it():
    signal_mm = np.cos(np.arange(421) * np.pi / 30) * np.linspace(1, 1.1, 421)
    frames = telling_frames(signal_mm, 8)
    assert len(frames) == 8 and (frames[390], frames[420]) == ("inhale", "exhale")
    assert np.diff(np.sort(signal_mm[list(frames)])).max() < 0.8
    assert telling_frames(np.zeros(2), 8) == {0: "", 1: ""}
    assert telling_frames(np.arange(2.0), 8) == {0: "inhale", 1: "exhale"}


@pytest.mark.slow
def test_memory_does_not_grow_with_the_frames(rod, monkeypatch):
    monkeypatch.setattr(BATCH, 8 * 128 * 128)

    def peak_bytes(frames):
        tracemalloc.start()
        sequence = small(rod, imager="coronal", size_px=128, fps=0.3, duration_s=frames / 0.3)
        sequence.save(str(frames))
        assert sum(1 for _ in sequence) == frames
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(positions_mm(frames)) == frames
        return peak

    assert peak_bytes(120) - peak_bytes(20) < 100 * 128 * 128 / 4


def test_settings_give_the_largest_travel_and_no_file_names(rod):
    Path("Doe_Jane.csv").write_text("time_s,superior_mm\n0,-6\n0.5,0\n1,6\n1.5,0\n2,-6\n")
    small(rod, signal="Doe_Jane.csv").save("out")
    assert "Doe" not in Path("out/settings.json").read_text()
    assert settings("out")["largest_travel_mm"] == pytest.approx(12, abs=0.2)


@pytest.mark.parametrize("name", ["out", "out.npz"])
def test_a_tracker_reads_the_same_from_memory_and_from_disk(rod, name):
    sequence = small(rod, degradation="gaussian", gantry_deg_per_s=6)
    sequence.save(name)
    held, saved = sequence.through([2, 1]), read_sequence(Path(name), [2, 1], None)
    assert_array_equal(*([one.images_of(frame) for frame in range(4)] for one in (held, saved)))
    assert_allclose(held.views.vectors, saved.views.vectors, atol=1e-4)
    with pytest.raises(InputError, match="simulated with orthogonal, and the run was trained for synctrax"):
        sequence.through([1, 3], "synctrax")


def test_an_imager_is_the_same_as_an_object_a_file_and_a_recipe(rod):
    # The tubes magnify differently, so each needs its own blur.
    imager = drrsim.Imager.room([(900, 900, -1200), (-1200, 1200, -1600)], 3000, (24, 32), 9)
    room = {
        "sources_mm": [[900, 900, -1200], [-1200, 1200, -1600]],
        "sid_mm": 3000,
        "shape": [24, 32],
        "pixel_mm": 9,
    }
    Path("room.json").write_text(json.dumps({"room": room}))
    Path("recipe.yaml").write_text(Recipe(imager=imager).to_yaml())
    first, *others = (
        small(rod, imager=one, size_px=None, degradation="gaussian")[1].degraded
        for one in (imager, "room.json", Path("recipe.yaml"))
    )
    assert first.shape == (2, 24, 32)
    assert_array_equal(others, [first] * 2)
    Path("typo.yaml").write_text("room: {sources_mm: [[9, 9, 9]], sid: 3000}")
    with pytest.raises(InputError, match=r"typo.yaml: .*unknown key 'sid'; did you mean sid_mm"):
        small(rod, imager="typo.yaml")


def test_a_taken_output_is_refused_before_a_patients_file_is_read():
    Path("ct.nii").write_text("not read"), Path("out.npz").write_text("mine")
    with pytest.raises(InputError, match="pass `overwrite=True`"):
        small("ct.nii").save("out.npz")
    with pytest.raises(InputError, match="is an input"):
        small("ct.nii").save("ct.nii", overwrite=True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"duration_s": 0}, "`duration_s` must be above zero"),
        ({"kv_offset_deg": 90}, "`kv_offset_deg=` needs `plan`"),
        ({"gantry": [0, 90]}, "`gantry` must be one number"),
        ({"plan": "plan.dcm", "couch": 10}, "`couch=` does not go with a plan"),
        ({"plan": "plan.dcm"}, "comes from drrsim.io.read_plan"),
        ({"shift_mm": (0, 9000, 0)}, "no ray meets the patient"),
        ({"window": (3, 1)}, "two rising line integrals"),
        ({"tubes": [3]}, "a tube must be from 1 to 2"),
    ],
)
def test_mistakes_show_at_once_under_their_python_names(rod, options, cause):
    with pytest.raises(InputError, match=cause):
        small(rod, **options)
    assert names_here() == []
