"""CuPy with no torch: a linear forecaster, fitted on the GPU to batches that never leave it."""

import cupy

import drrsim
from drrsim.data import Loader, Recipe

patient = drrsim.phantoms.thorax(seed=0, spacing_mm=6)
recipe = Recipe("trajvivit", size_px=16, motion={"frames": 45}, order={"scenes_at_once": 2})


def examples(split, samples):
    """The darkening of each row of each past frame, and the target's height a second later."""
    rows, heights_mm = [], []
    for batch in Loader(recipe, patient, 64, samples=samples, split=split, backend="cupy", as_torch=False):
        profiles = batch["image"].mean(axis=3)
        rows.append((profiles - profiles[:, -1:]).reshape(len(profiles), -1))
        heights_mm.append(batch["future_mm"][:, -1, 2])
    return cupy.concatenate(rows), cupy.concatenate(heights_mm)


features, heights_mm = examples("training", 132)
mean_mm, ridge = heights_mm.mean(), 1e-3 * cupy.eye(features.shape[1])
weights = cupy.linalg.solve(features.T @ features + ridge, features.T @ (heights_mm - mean_mm))

features, heights_mm = examples("test", 66)
error_mm = cupy.sqrt(cupy.mean((mean_mm + features @ weights - heights_mm) ** 2))
print(f"forecast error {float(error_mm):.2f} mm, against {float(heights_mm.std()):.2f} mm for the mean")
