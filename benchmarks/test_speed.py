"""Speed beside the peers. A missed target is marked in the table; only a missed error bound fails."""

import math
from dataclasses import asdict, replace

import pytest

from drrsim import Renderer
from drrsim.bench.accuracy import ERROR_BOUNDS
from drrsim.bench.comparisons import Arena, Result, decide

# The least ratio of the peer's time to ours.
TARGETS = {
    "trilinear, gantry": 20,
    "trilinear, couch": 6,
    "trilinear, synctrax": 6,
    "siddon, gantry": 4,
    "siddon, synctrax": 4,
    "trilinear, 1 view": 2,
    "trilinear, 72 views": 2,
    "siddon, 72 views": None,
    "label and image, gantry": 1 / 1.15,
    "label and image, synctrax": 1 / 1.15,
    "degradation": 10,
}


@pytest.fixture(scope="session")
def contests(patient, backend, pytestconfig):
    return dict(Arena(patient, backend, pytestconfig.getoption("side_px")).contests())


@pytest.mark.parametrize("work", TARGETS)
def test_beside_the_peer(benchmark, contests, report, pytestconfig, work):
    if work not in contests:
        pytest.skip("this work is timed on the other kind of device")
    contest, rounds = contests[work](), pytestconfig.getoption("rounds")
    result = decide(work, contest, rounds)
    benchmark.pedantic(contest.ours, rounds=rounds)
    benchmark.extra_info.update(asdict(result))
    target = TARGETS[work]
    verdict = target and result.ratio and f"{target:.3g} {'met' if result.ratio >= target else 'MISSED'}"
    report([*result.cells(), verdict])
    assert (result.error or 0) <= ERROR_BOUNDS.get(work.partition(",")[0], math.inf)


def test_loader(benchmark, patient, backend, report, pytestconfig):
    from drrsim.data import Loader, Recipe

    side_px, recipe = pytestconfig.getoption("side_px"), Recipe()
    recipe = replace(recipe, imager=recipe.imager.resized((side_px, side_px)))
    loader = Loader(recipe, [patient], batch_size=16, samples=64, backend=backend)

    def epoch():
        batches = sum(1 for _ in loader)
        backend.synchronize()
        return batches

    assert benchmark.pedantic(epoch, rounds=pytestconfig.getoption("rounds"), warmup_rounds=1) == len(loader)
    report(Result("loader, batches of 16", 1e3 * benchmark.stats["median"] / loader.samples).cells())


def test_preparing_the_volume(benchmark, patient, backend, report):
    renderer = benchmark.pedantic(Renderer, (patient,), {"backend": backend}, rounds=3)
    bytes_per_voxel = renderer.volume_bytes / patient.ct.array.size
    report([f"preparing: {benchmark.stats['median']:.2f} s, {bytes_per_voxel:.2f} bytes a voxel"])
    assert bytes_per_voxel <= 2.5
