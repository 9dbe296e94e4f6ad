"""What release 17cb84c stored opens with its values. That release wrote every file, from phantoms.

The expected values are read from the files with plain JSON, YAML, CSV and NumPy, and never from a preset.
The patient and the networks' weights are too large for the project, and are read from ../shared.
"""

import csv
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

import drrsim
from drrsim.bench.speed import BenchmarkReport
from drrsim.cli import main
from drrsim.data import Profile, Recipe, Shards
from drrsim.io.traces.trajectories import read_positions
from drrsim.simulation.reading import read_sequence
from drrsim.tracking.run import Run
from tests.shared import shared_folder

COPIES = Path(__file__).with_name("17cb84c")
AXES = ("left_mm", "posterior_mm", "superior_mm")


@pytest.fixture(scope="module")
def whole():
    return shared_folder("released/17cb84c")


def document(name):
    return (json.loads if name.endswith(".json") else yaml.safe_load)((COPIES / name).read_text())


def columns(path, names):
    with path.open(newline="") as file:
        return np.array([[float(row[name]) for name in names] for row in csv.DictReader(file)])


def assert_holds(opened, stored, key=""):
    """Every stored value is there. A later release may add keys, and a null leaves its value to a default."""
    if isinstance(stored, dict):
        for name in stored.keys() - {"format", "format_version"}:
            value = opened[name] if isinstance(opened, dict) else getattr(opened, name)
            assert_holds(value, stored[name], f"{key}.{name}")
    elif isinstance(stored, list):
        assert len(opened) == len(stored), key
        for value, item in zip(opened, stored, strict=True):
            assert_holds(value, item, key)
    elif stored is not None:
        assert opened == stored, key


def test_the_copies_are_the_released_files(whole):
    for path in filter(Path.is_file, COPIES.rglob("*")):
        assert path.read_bytes() == (whole / path.relative_to(COPIES)).read_bytes(), path


def test_the_recipe():
    assert_holds(Recipe.load(COPIES / "recipe.yaml").to_dict(), document("recipe.yaml"))


@pytest.mark.parametrize("name", ["intensifier.yaml", "flat-panel.yaml"])
def test_a_profile(name):
    profile, stored = Profile.load(COPIES / name), document(name)
    assert_holds(profile, {key: stored.pop(key) for key in ("preset", "frames")})
    assert_holds(profile.build(), stored)


def test_the_benchmark():
    assert_holds(BenchmarkReport.load(COPIES / "bench.json").model_dump(mode="json"), document("bench.json"))


def test_the_dataset():
    shards, manifest = Shards(COPIES / "dataset"), document("dataset/manifest.json")
    assert len(shards) == 8
    assert_holds(shards.recipe.to_dict(), manifest["recipe"])
    with tarfile.open(COPIES / "dataset/shard-000000.tar") as archive:
        for index in range(8):
            sample = shards[index]
            image, label, metadata = (
                archive.extractfile(f"{index:011}.{ending}") for ending in ("image.png", "label.png", "json")
            )
            np.testing.assert_allclose(255 * sample["image"][0], Image.open(image), atol=1e-3)
            np.testing.assert_array_equal(sample["label"][0], np.array(Image.open(label)) > 0)
            for name, value in json.load(metadata).items():
                np.testing.assert_array_equal(sample[name], value, name)


def test_the_sequence():
    folder, settings = COPIES / "sequence", document("sequence/settings.json")
    film = read_sequence(folder, settings["tubes"], settings["imager"])
    assert_holds(film.setup, {"isocenter": settings["isocenter_mm"], "position": "HFS"})
    assert film.time_s.tolist() == [0, 0.2, 0.4, 0.6]
    np.testing.assert_array_equal(film.target_mm, columns(folder / "trajectory.csv", AXES))
    for frame in range(4):
        files = (folder / f"degraded_tube{tube}/{frame:04}.png" for tube in (1, 2))
        np.testing.assert_array_equal(film.images_of(frame), [np.array(Image.open(file)) for file in files])
    matrices = film.views.matrices(film.setup)
    seen = np.einsum("nij,nj->ni", matrices, np.column_stack([film.target_mm.repeat(2, 0), np.ones(8)]))
    target_px = columns(folder / "views.csv", ("target_column", "target_row"))
    np.testing.assert_allclose(seen[:, :2] / seen[:, 2:], target_px, atol=1e-4)


@pytest.mark.parametrize("name", ["track.csv", "sequence/trajectory.csv"])
def test_a_table_of_positions(name):
    positions = read_positions(COPIES / name)
    np.testing.assert_array_equal(np.column_stack(positions[:2]), columns(COPIES / name, ("time_s", *AXES)))


@pytest.mark.parametrize("name", ["run", "adapted"])
def test_a_run_s_description(name):
    run, stored = Run.finished(COPIES / name), document(f"{name}/run.json")
    assert_holds(run.recipe.to_dict(), stored.pop("settings"))
    assert_holds(run, stored)


def test_the_patient(whole):
    patient = drrsim.load(whole / "patient.drrsim")
    with np.load(whole / "patient.drrsim") as arrays:
        header = json.loads(arrays["patient.json"])
        for number, volume in enumerate([patient.ct, patient.target.cropped(), *patient.motion.fields]):
            np.testing.assert_array_equal(volume.array, arrays[str(number)], strict=True)
    for volume, stored in zip(
        [patient.ct, patient.target, *patient.motion.fields], header["volumes"], strict=True
    ):
        assert_holds(volume, {key: stored[key] for key in ("spacing", "origin", "direction", "shape")})
    assert_holds(patient, {"isocenter": header["isocenter_mm"], "position": "HFS"})
    assert patient.motion.kind == "custom"
    np.testing.assert_allclose(patient.target.centroid_mm(), header["isocenter_mm"], atol=1e-6)


def test_the_patient_is_still_the_one_that_trained_the_run(whole):
    patient = drrsim.load(whole / "patient.drrsim")
    assert Run.finished(whole / "run").has_seen(patient)


def test_the_run_tracks_the_sequence_as_it_did(whole, tmp_path):
    table = tmp_path / "track.csv"
    assert (
        main(["track", str(whole / "run"), str(whole / "sequence"), "-o", str(table), "--threads", "1"]) == 0
    )
    names = (COPIES / "track.csv").read_text().splitlines()[0].split(",")[:-1]
    # Processors round the network's sums differently.
    np.testing.assert_allclose(columns(table, names), columns(COPIES / "track.csv", names), atol=2e-3)


def test_the_adapted_run_has_its_weights_and_its_adapter(whole):
    folder = whole / "adapted"
    forecaster, weights = drrsim.Tracker.load(folder, device="cpu"), load_file(folder / "weights.safetensors")
    with safe_open(folder / "adapter.safetensors", "pt") as file:
        assert_holds(forecaster.adapter, json.loads(file.metadata()["drrsim"]))
    adapter = load_file(folder / "adapter.safetensors")
    for name in {key.rpartition(".")[0] for key in adapter}:
        weights[f"{name}.weight"] += adapter[f"{name}.up"] @ adapter[f"{name}.down"]
    torch.testing.assert_close(dict(forecaster.head.network.state_dict()), weights)
