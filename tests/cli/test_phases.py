import json
import re

import numpy as np

import drrsim
from drrsim.cli.options import open_patient
from tests.io.builders import anatomy, ct_slices, save, square, structure_set


def test_a_4d_ct_is_inspected_and_rendered_by_phase(run, tmp_path):
    for index in range(2):
        slices = ct_slices(anatomy(seed=index), SeriesDescription=f"Gated, {50 * index}.0%A")
        structures = structure_set({f"Tumor_c{5 * index}0": [square(6 + 3 * index)]}, slices)
        save(tmp_path / "ct" / str(index), [*slices, structures])
    assert re.search("4D:1 +0%, 50% +1, 2", run("inspect", "ct")[1])
    common = "render", "ct", "--target", "Tumor", "--size", 128, "--backend", "cpu"
    assert "phase 0% of a 4D-CT" in run(*common, "-o", "first.npz")[1]
    report = json.loads(run(*common, "--phase", "50%", "-o", "second.npz", "--json")[1])
    assert report["phase"] == "50%"
    np.testing.assert_allclose(report["isocenter_mm"], (0, 0, 6), atol=1e-5)
    np.testing.assert_allclose(np.load("second.npz")["target_mm"][0], (0, 0, 9), atol=1e-4)
    status, _, error = run(*common, "--phase", "1", "-o", "third.npz")
    assert status == 1 and "one of 0%, 50%" in error


def test_options_keep_a_saved_patients_motion(tmp_path):
    field = drrsim.Volume(np.zeros((2, 2, 2, 3), np.float32), (5, 5, 5))
    motion = drrsim.motion.MotionModel([field, field], "mine")
    drrsim.save(drrsim.Patient(drrsim.Volume(anatomy(), (1, 2, 3)), motion=motion), tmp_path / "a.drrsim")
    patient = open_patient(str(tmp_path / "a.drrsim"), None, None, None, "1,2,3", "FFS")
    assert (patient.motion.kind, patient.isocenter.tolist(), patient.position) == ("mine", [1, 2, 3], "FFS")
