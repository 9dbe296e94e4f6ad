"""The examples, and two real processes under torchrun."""

import re
import runpy
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import drrsim
from drrsim.data import Loader, Recipe, generate
from drrsim.engine import backends
from tests.data.batches import assert_same, in_order, joined
from tests.data.test_generate import contents
from tests.emulation.backends import EmulatedCupy
from tests.emulation.build import ROOT

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"
RECIPE = Recipe("robust-segmentation", size_px=16, reuse=2, order={"scenes_at_once": 2})


def figures_of(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return [*map(float, re.findall(r"(?:loss|error|against) (\d+\.\d+)", capsys.readouterr().out))]


def test_an_optimiser_reconstructs_a_phantom(capsys):
    first, *_, last = figures_of("reconstruction.py", capsys)
    assert last < 0.3 * first


def test_an_optimiser_finds_a_pose(capsys):
    first, *_, last = figures_of("pose_optimiser.py", capsys)
    assert first > 5 and last < 0.3


def test_the_plain_loop_learns(capsys):
    first, _, last = figures_of("torch_loop.py", capsys)
    assert last < first and last < 0.2


@pytest.mark.filterwarnings("ignore")
def test_lightning_learns_and_its_checkpoint_resumes_the_loader(capsys, tmp_path, monkeypatch, cohort):
    lightning = pytest.importorskip("lightning")
    monkeypatch.chdir(tmp_path)
    (error,) = figures_of("lightning_module.py", capsys)
    assert error < 0.05

    seen = []

    class Recorder(runpy.run_path(str(EXAMPLES / "lightning_module.py"))["Denoiser"]):
        def on_train_batch_start(self, batch, _):
            seen.extend(batch["index"].tolist())

    splits = drrsim.data.Cohort(cohort).split()
    options = {"logger": False, "enable_progress_bar": False, "devices": 1}
    saver = partial(lightning.pytorch.callbacks.ModelCheckpoint, "saved", save_top_k=-1)
    savers = [saver("{step}", every_n_train_steps=5), saver("{epoch}")]
    lightning.Trainer(max_epochs=2, callbacks=savers, **options).fit(Recorder(splits))
    assert seen == list(range(320))
    for name, first in {"step=20": 160, "step=25": 200, "epoch=1": 320}.items():
        seen.clear()
        trainer = lightning.Trainer(max_epochs=3, enable_checkpointing=False, **options)
        trainer.fit(Recorder(splits), ckpt_path=f"saved/{name}.ckpt")
        assert seen == list(range(first, 480)), name


@pytest.mark.parametrize(
    "kind", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("emulated", "gpu")]
)
def test_the_cupy_forecaster_beats_the_mean(kind, capsys, monkeypatch):
    if kind == "emulated":
        monkeypatch.setitem(backends.GPU_BACKENDS, "cupy", EmulatedCupy)
        shared = {name: getattr(np, name) for name in ("concatenate", "eye", "linalg", "mean", "sqrt")}
        monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(**shared, ndarray=type(None)))
    elif not any(backend.name == "cupy" for backend in backends.available_backends()[0]):
        pytest.skip("there is no GPU with CuPy")
    error_mm, spread_mm = figures_of("cupy_loop.py", capsys)
    assert error_mm < spread_mm / 2


PROGRAM = """
import runpy, sys, torch, drrsim
from drrsim.cli import main

example, recipe, patient, folder = sys.argv[1:]
options = ["--samples", "7", "--samples-per-shard", "2", "--backend", "cpu"]
assert not main(["generate", recipe, patient, *options, "-o", f"{folder}/shared"])
loader = drrsim.data.Loader(recipe, patient, 2, samples=9, backend="cpu")
batches = [*loader, next(iter(loader))]
torch.save((batches, loader.state_dict()), f"{folder}/rank-{int(batches[0]['index'][0] > 0)}.pt")
runpy.run_path(example)
"""


def test_two_processes_under_torchrun(cohort, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "recipe.yaml").write_text(str(RECIPE))
    drrsim.save(cohort[0], tmp_path / "patient.drrsim")
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    arguments = ["program.py", EXAMPLES / "torch_loop.py", "recipe.yaml", "patient.drrsim", tmp_path]
    done = subprocess.run([*torchrun, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "Rank 0 wrote 4 samples" in done.stdout and "Rank 1 wrote 3 samples" in done.stdout
    assert done.stdout.count("validation loss") == 3
    generate(RECIPE, cohort[0], tmp_path / "alone", samples=7, samples_per_shard=2, backend="cpu")
    assert contents(tmp_path / "shared") == contents(tmp_path / "alone")

    # One process takes over where the two stopped.
    (first, state), (second, same_state) = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in range(2))
    assert state == same_state and len(first) == len(second) == 4
    loader = Loader(RECIPE, cohort[0], samples=9, backend="cpu")
    loader.load_state_dict(state)
    expected = joined(Loader(RECIPE, cohort[0], samples=18, backend="cpu"))
    assert_same(in_order(joined([*first, *second, *loader])), expected)
