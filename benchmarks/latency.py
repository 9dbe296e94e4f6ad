"""From images at the imager's full size to a position: `python -m benchmarks.latency RUN` prints a table.

RUN is a `tracker` run of the real CT. The papers' networks are trained for one step only.
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import drrsim
from benchmarks.patients import load_real
from drrsim.data import Recipe


def timed(name, tracker, patient, calls):
    views = tracker.run.full_imager.views()
    noise, clean = (
        drrsim.Degradation.preset("synctrax").with_field_of(views),
        drrsim.Renderer(patient).render(views).image,
    )
    frames, times_ms = [noise(clean, seed) for seed in range(16)], []
    # A forecaster reads nothing until its window is full.
    warm_up = tracker.run.recipe.window.past_frames
    for call in range(warm_up + calls):
        start_s = time.perf_counter()
        tracker(frames[call % len(frames)], time_s=call / 5)
        times_ms.append(1000 * (time.perf_counter() - start_s))
    median_ms, p99_ms = np.percentile(times_ms[warm_up:], [50, 99])
    print(f"| {name} | {calls:,} | {median_ms:,.1f} | {p99_ms:,.1f} |", flush=True)


if __name__ == "__main__":
    patient = load_real()
    print("| Pipeline | Calls | Median, ms | 99th percentile, ms |\n|---|---|---|---|")
    timed("`tracker`", drrsim.Tracker.load(sys.argv[1]), patient, 2000)
    timed(
        "`tracker`, with a linear forecast", drrsim.Tracker.load(sys.argv[1], latency_ms=1000), patient, 1000
    )
    for name, calls in (("duck-net", 3), ("resnet50", 20), ("trajvivit", 200), ("trajvivit-small", 500)):
        with TemporaryDirectory() as run:
            recipe = Recipe(name, training={"batch_size": 2}, order={"scenes_at_once": 1})
            drrsim.train(recipe, [patient], Path(run), steps=1)
            timed(f"`{name}`", drrsim.Tracker.load(run), patient, calls)
            if name == "duck-net":
                timed("`duck-net`, without Restormer", drrsim.Tracker.load(run, before=False), patient, 10)
