from types import SimpleNamespace

import pytest

from drrsim import phantoms
from drrsim.data import Cohort, Recipe
from drrsim.engine.backends import CpuBackend
from drrsim.evaluation.cases import Cases


@pytest.mark.parametrize("motion", ["still", {"kind": "breathing", "frames": 3}])
def test_pairs_go_patient_by_patient_and_only_those_shown_are_counted(motion):
    recipe = Recipe(task="regression", imager="orthogonal", size_px=16, motion=motion)
    run = SimpleNamespace(recipe=recipe, imager=recipe.build_imager(), reach=object())
    cohort = Cohort([phantoms.dynamic(seed, spacing_mm=8) for seed in range(3)])
    cases = Cases(run, cohort, 0, CpuBackend(), None, None, 1)

    shown = {case.place for case in cases.pairs(cases.order(3))}
    assert cases.voxels_sha256.keys() == shown
    places = [case.place for case in cases.pairs(cases.order(12))]
    assert places == sorted(places)
