"""Sample i as a pure function of the recipe, the patients, the seed and i."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from drrsim.anatomy import Patient
from drrsim.arguments import Floats, whole
from drrsim.data.recipe import Recipe, resolve_recipe
from drrsim.engine import Renderer
from drrsim.engine.backends import Backend
from drrsim.errors import InputError
from drrsim.fluoro.degradation import MAX_SEED
from drrsim.geometry import Views

Batch = dict[str, torch.Tensor]

DEFAULT_SAMPLES = 1024
# Together these keep a sample's number within 63 bits.
MAX_SAMPLES = 2**40
MAX_EPOCH = 2**22

# Patient, tube, gantry, couch and three for the shift, rounded up to whole Philox blocks of four.
_DRAWS = 8
_TRIAL_POSES = 256
_LEAST_SHARE_IN_VIEW = 0.5


class SampleStream:
    """The endless, numbered samples. It holds no device memory, so it can be pickled."""

    def __init__(self, recipe: str | Recipe, patients: Patient | Sequence[Patient], seed: int) -> None:
        self.recipe = resolve_recipe(recipe)
        self.seed = whole("seed", seed, 0, MAX_SEED)
        self.patients = [patients] if isinstance(patients, Patient | str) else list(patients)
        if not self.patients:
            raise InputError("there are no patients to draw samples from")
        _, trial_views = self._draw(0, _TRIAL_POSES)
        for number, patient in enumerate(self.patients):
            if not isinstance(patient, Patient):
                raise InputError(f"patient {number} must be a drrsim.Patient, not {type(patient).__name__}")
            if patient.target is None:
                raise InputError(f"patient {number} has no target to label; load it with target=")
            _check_in_view(number, patient, patient.target.centroid_mm(), trial_views)
        degradation = self.recipe.degradation
        self._degradation = degradation and degradation.with_field_of(self.recipe.imager)

    def prepare(self, backend: Backend) -> list[Renderer]:
        return [Renderer(patient, self.recipe.method, backend) for patient in self.patients]

    def make(self, renderers: list[Renderer], first: int, count: int) -> Batch:
        """Samples first … first + count − 1, on the renderers' device."""
        backend = renderers[0].backend
        patient_numbers, views = self._draw(first, count)
        with backend.on_torch_stream():
            batch = self._render(renderers, patient_numbers, views)
            if self._degradation is not None:
                degraded = self._degradation(batch["image"], self.seed, first, backend=backend)
                batch["image"] = backend.to_torch(degraded)
            facts = {name: views.poses[name] for name in ("tube", "gantry_deg", "couch_deg", "shift_mm")}
            facts.update(patient=patient_numbers, index=first + np.arange(count))
            batch |= {name: backend.to_torch(backend.upload(values.copy())) for name, values in facts.items()}
            batch["image"] = batch["image"][:, None].float().div_(255)
            batch["label"] = batch["label"][:, None].float()
            return {
                name: values.float() if values.is_floating_point() else values
                for name, values in batch.items()
            }

    def _draw(self, first: int, count: int) -> tuple[NDArray[np.int64], Views]:
        recipe = self.recipe
        words = np.random.Philox(key=self.seed, counter=first * _DRAWS // 4).random_raw((count, _DRAWS))
        patient, tube, gantry, couch, radius, height, azimuth, _ = (words.T >> np.uint64(11)) / 2.0**53
        views = recipe.imager.views(
            gantry=np.interp(gantry, (0, 1), recipe.gantry_deg),
            couch=np.interp(couch, (0, 1), recipe.couch_deg),
            shift_mm=recipe.max_shift_mm * _in_unit_ball(radius, height, azimuth),
        )
        tubes = len(recipe.imager.tubes)
        chosen = np.arange(count) * tubes + (tube * tubes).astype(np.int64)
        return (patient * len(self.patients)).astype(np.int64), views[chosen]

    def _render(self, renderers: list[Renderer], patient_numbers: NDArray[np.int64], views: Views) -> Batch:
        """Each patient's views go in one launch, and are then put back in the samples' order."""
        recipe, backend = self.recipe, renderers[0].backend
        parts = [
            renderers[number].render(
                views[patient_numbers == number],
                label_threshold_mm=recipe.label_threshold_mm,
                label_opening_px=recipe.label_opening_px,
                label_closing_px=recipe.label_closing_px,
            )
            for number in np.unique(patient_numbers)
        ]
        names = ("image", "label", "target_px", "target_mm")
        pieces = {name: [backend.to_torch(getattr(part, name)) for part in parts] for name in names}
        if len(parts) == 1:
            return {name: tensors[0] for name, tensors in pieces.items()}
        places = backend.to_torch(backend.upload(np.argsort(np.argsort(patient_numbers, kind="stable"))))
        return {name: torch.cat(tensors)[places] for name, tensors in pieces.items()}


def _check_in_view(number: int, patient: Patient, target_mm: Floats, views: Views) -> None:
    """A plan's isocentre may belong to another lesion, which would leave most labels empty."""
    if views.sees(views.project(target_mm, patient)).mean() < _LEAST_SHARE_IN_VIEW:
        raise InputError(
            f"patient {number}'s target is out of view in most poses. It lies "
            f"{np.linalg.norm(target_mm - patient.isocenter):.0f} mm from the isocentre; to centre on "
            "it, use Patient(patient.ct, patient.target, position=patient.position)"
        )


def _in_unit_ball(radius: Floats, height: Floats, azimuth: Floats) -> Floats:
    """Maps three uniform numbers in 0 … 1 to uniform points `[N, 3]`."""
    z = 2 * height - 1
    ring, angle_rad = np.sqrt(1 - z**2), 2 * np.pi * azimuth
    return (np.cbrt(radius) * np.stack([ring * np.cos(angle_rad), ring * np.sin(angle_rad), z])).T
