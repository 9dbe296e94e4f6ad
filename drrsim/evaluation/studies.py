"""The forecasting paper's comparisons: each patient left out in turn, over seeds, with paired tests."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import stats

import drrsim
from drrsim.anatomy import Patient
from drrsim.data import Cohort, Recipe
from drrsim.data.days import Day
from drrsim.engine.backends import Backend
from drrsim.errors import InputError
from drrsim.evaluation.errors import Figures
from drrsim.evaluation.findings import FORMAT, FORMAT_VERSION
from drrsim.evaluation.forecasts import OWN, evaluate_forecasts
from drrsim.progress import Progress
from drrsim.tracking.forecaster import Forecaster
from drrsim.tracking.run import WEIGHTS, Run
from drrsim.training import finetuning, train

STUDIES = ("architectures", "strategies", "data", "shots", "upper-bound", "image", "patch", "sequence")
# The paper's test of each patient.
_RECORDINGS, _DURATION_S = 10, 20
# The paper's peak rate for one patient is half of that for many.
_SPECIFIC_RATE_SHARE = 0.5
_TRANSFORMER_OPTIONS = ("patch_px", "heads")


@dataclass(frozen=True)
class Arm:
    name: str
    changes: dict[str, Any] = field(default_factory=dict)
    learns_from: str = "others"
    """Or `planning`, or `treatment`: the test patient on that day."""
    shots: int = 0


def arms_of(study: str, recipe: Recipe) -> list[Arm]:
    """The others are compared with the first."""
    assert recipe.training is not None
    settings, side_px = recipe.training.model_dump(), recipe.build_imager().shape[0]
    options, patch_px = settings["options"], settings["options"].get("patch_px", 32)
    many, tuned = Arm("multi-patient"), Arm("fine-tuned, 20 shots", shots=20)

    def sized(side: int, patch: float) -> dict[str, Any]:
        return {"size_px": side, "training": {"options": {"patch_px": int(patch)}}}

    def network(name: str) -> dict[str, Any]:
        own = {
            key: value
            for key, value in options.items()
            if name != "convlstm" or key not in _TRANSFORMER_OPTIONS
        }
        if name == "convlstm":
            own |= {
                "width": max(options.get("width", 512) // 8, 16),
                "layers": min(options.get("layers", 2), 2),
            }
        return {"training": settings | {"network": name, "options": own}}

    def few(frames: int) -> dict[str, Any]:
        return {"order": {"distinct_scenes": -(-frames // recipe.frames_per_scene)}}

    arms = {
        "architectures": [
            Arm(f"{name}, 20 shots", network(name), shots=20) for name in ("trajvivit", "vit", "convlstm")
        ],
        "strategies": [many, Arm("patient-specific", {}, "planning"), tuned],
        "data": [
            many,
            *(
                Arm(f"patient-specific, {count:,} frames", few(count), "planning")
                for count in (1000, 5000, 25_000)
            ),
        ],
        "shots": [many, *(Arm(f"fine-tuned, {count} shots", shots=count) for count in (1, 5, 10, 20))],
        "upper-bound": [tuned, Arm("trained on the treatment day", {}, "treatment")],
        "image": [
            Arm(f"{side} px", sized(side, patch_px * side / side_px))
            for side in (side_px, side_px // 2, 2 * side_px)
        ],
        "patch": [
            Arm(f"patches of {patch} px", sized(side_px, patch))
            for patch in (patch_px, patch_px // 2, patch_px // 4)
        ],
        "sequence": [Arm(f"{count} frames", {"forecast": {"past_frames": count}}) for count in (8, 2, 4, 12)],
    }
    return arms[study]


@dataclass(frozen=True)
class Comparison:
    """Every run is kept in `folder`, so a second call trains only what is missing."""

    recipe: Recipe
    cohort: Cohort
    folder: Path
    backend: Backend
    device: torch.device
    progress: Progress

    def figures(self, studies: Sequence[str], seeds: int, tested: int | None) -> Figures:
        """`tested` is how many patients take their turn as the test."""
        if self.recipe.task != "forecasting" or self.recipe.training is None:
            raise InputError("the comparisons need a forecasting recipe that trains, such as trajvivit-small")
        folds, arms = (
            list(self.cohort.leave_one_out())[:tested],
            {one: arms_of(one, self.recipe) for one in studies},
        )
        errors_mm: dict[tuple[str, str], list[float]] = {}
        for fold in folds:
            patient, known = fold.test.open(0), dict[tuple[Path, int], float]()
            jobs = [(study, arm, seed) for study in arms for arm in arms[study] for seed in range(seeds)]
            for study, arm, seed in self.progress(jobs, f"Patient {fold.test.numbers[0]}"):
                run = self._trained(arm, fold.training, patient, seed)
                if (run, arm.shots) not in known:
                    known[run, arm.shots] = self._error_mm(run, arm.shots, patient, seed)
                errors_mm.setdefault((study, arm.name), []).append(known[run, arm.shots])
        return {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "drrsim_version": drrsim.__version__,
            "frames_are": "simulated",
            "patients": len(self.cohort),
            "tested_patients": len(folds),
            "seeds": seeds,
            "steps": self.recipe.training.steps,
            "studies": {
                study: paired({arm.name: errors_mm[study, arm.name] for arm in own})
                for study, own in arms.items()
            },
        }

    def _trained(self, arm: Arm, others: Cohort, patient: Patient, seed: int) -> Path:
        recipe, day = self.recipe.changed(**arm.changes), Day.of(patient, None, seed)
        assert recipe.training is not None
        recipe = recipe.changed(training={"leaves_out": False})
        if arm.learns_from != "others":
            assert recipe.training is not None
            recipe = recipe.changed(
                training={"learning_rate": _SPECIFIC_RATE_SHARE * recipe.training.learning_rate}
            )
        if arm.learns_from == "treatment":
            motion = {
                "baseline_mm": day.baseline_mm,
                "amplitude_scale": day.amplitude_scale,
                "max_baseline_mm": 0,
            }
            recipe = recipe.changed(motion=motion, pose={"max_shift_mm": 0})
        names = [others.name(place) for place in range(len(others))] if arm.learns_from == "others" else []
        key = hashlib.sha256(
            f"{recipe.model_dump_json()}{day.voxels_sha256}{names}{seed}".encode()
        ).hexdigest()
        folder = self.folder / "runs" / key[:16]
        if not (folder / WEIGHTS).exists() or Run.read(folder).outcome is None:
            patients = others if arm.learns_from == "others" else Cohort([patient])
            train(
                recipe,
                patients,
                folder,
                seed=seed,
                backend=self.backend,
                device=self.device,
                threads=torch.get_num_threads(),
            )
        return folder

    def _error_mm(self, folder: Path, shots: int, patient: Patient, seed: int) -> float:
        run = Run.finished(folder)
        if shots:
            labelled = finetuning.simulated(run, patient, self.backend, seed=seed)
            base, folder = folder, folder.with_name(f"{folder.name}-{shots}")
            finetuning.finetune(base, labelled, folder, self.device, shots=shots, seed=seed)
        tracker = Forecaster(folder, run, patient, self.device, {})
        test: dict[str, Any] = {"recordings": _RECORDINGS, "duration_s": _DURATION_S, "seed": seed}
        findings = evaluate_forecasts(folder, tracker, patient, self.backend, **test)
        return float(findings.figures["methods"][OWN]["pooled"]["rms_mm"])


def paired(errors_mm: dict[str, list[float]]) -> Figures:
    """Each arm beside the first, by Wilcoxon's signed ranks over the same patients and seeds."""
    first_mm, rows = np.array(next(iter(errors_mm.values()))), {}
    for name, own_mm in errors_mm.items():
        rows[name] = {"rms_mm": float(np.mean(own_mm)), "sd_mm": float(np.std(own_mm)), "each_mm": own_mm}
        if (gaps_mm := own_mm - first_mm).any():
            rows[name] |= {"difference_mm": float(gaps_mm.mean()), "p": float(stats.wilcoxon(gaps_mm).pvalue)}
    return rows
