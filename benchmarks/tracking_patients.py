"""Saves the patients of the tracking figures: `python -m benchmarks.tracking_patients FOLDER`."""

import sys
from pathlib import Path

import drrsim
from benchmarks.patients import REAL_CT, load_real
from drrsim.phantoms import dynamic, insert_tumor

# In the frontal view the heart covers the first, and in the lateral one the spine does.
BEHIND_THE_HEART_MM = (75, 170, -995)
# The second rests on the back of the right dome, which hides its lower half from the front.
AT_THE_DIAPHRAGM_MM = (-60, 150, -1010)


def patients():
    lung, popi = load_real(), drrsim.load(REAL_CT.with_name("popi-4dct"), still=True)
    yield "heart-10", insert_tumor(lung, BEHIND_THE_HEART_MM, 10)
    yield "diaphragm-20", insert_tumor(lung, AT_THE_DIAPHRAGM_MM, 20)
    for diameter_mm in (10, 30):
        yield f"dynamic-{diameter_mm}", dynamic(diameter_mm=diameter_mm)
    for seed in range(10):
        yield f"inserted-{seed}", insert_tumor(popi if seed % 2 else lung, seed=seed)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name, patient in patients():
        drrsim.save(patient, folder / f"{name}.drrsim", overwrite=True)
