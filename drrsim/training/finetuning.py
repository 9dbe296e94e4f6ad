"""A forecasting network adapted to one patient's day by LoRA, from a few labelled frames."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from drrsim.anatomy import Patient
from drrsim.arguments import Floats, positive, whole
from drrsim.data.days import Day, Treatment
from drrsim.data.stored.manifest import describe_patient
from drrsim.engine.backends import Backend
from drrsim.errors import InputError
from drrsim.geometry import Setup
from drrsim.io.output.staging import staged_folder
from drrsim.io.paths import PathName, existing
from drrsim.models.forecasters import MAX_HORIZON
from drrsim.models.lora import attach
from drrsim.motion import Signal
from drrsim.progress import Progress, unreported
from drrsim.tracking.adapter import Adapter
from drrsim.tracking.forecaster import WindowReader, scale_for, with_motion
from drrsim.tracking.poses import nominal_views
from drrsim.tracking.predictors import radii_mm
from drrsim.tracking.run import ADAPTER, PatientRecord, Run
from drrsim.tracking.scales import Scale
from drrsim.training.folders import RUN_FILES, copy_run

MAX_SHOTS = 20
# Simulated shots come from this much of the day's first recording, and tests only from later.
LEAD_S = 30.0
_MOST_HELD_OUT = 256


@dataclass(frozen=True)
class Labelled:
    """Frames in a row, at the network's rate and size."""

    frames: NDArray[np.uint8]
    offsets_mm: Floats
    """`[N, 3]` from the isocentre, with NaN for a frame that has no label."""
    setup: Setup
    scale: Scale
    origin: dict[str, Any]
    """The `Adapter`'s fields for simulated shots."""


def base_run(folder: PathName) -> Run:
    run = Run.finished(folder)
    if run.recipe.task != "forecasting":
        raise InputError(
            f"only a forecasting network can be fine-tuned, and {folder} holds {run.training.network}"
        )
    if (existing(folder) / ADAPTER).exists():
        raise InputError(f"{folder} is fine-tuned already; start from its base run")
    return run


def simulated(
    run: Run,
    patient: Patient,
    backend: Backend,
    *,
    second_scan: Patient | None = None,
    trace: Signal | None = None,
    seed: int = 0,
    phantom: str | None = None,
) -> Labelled:
    day, record = (
        Day.of(patient, second_scan, seed),
        PatientRecord(**describe_patient(0, patient), phantom=phantom),
    )
    patient = with_motion(patient, run)
    run.refuse_seen(day.voxels_sha256)
    scale = scale_for(run, patient)
    treatment = Treatment(
        run.recipe, second_scan or patient, day, nominal_views(run), run.recipe.degradation, backend
    )
    recording = treatment.synthetic(0, LEAD_S) if trace is None else treatment.measured(trace, LEAD_S)
    images, offsets_mm = map(np.concatenate, zip(*treatment.film(recording), strict=True))
    origin = {"patient": record, "day": day, "recording": recording.key}
    return Labelled(images[:, 0], offsets_mm, treatment.setup, scale, origin)


def finetune(
    base: PathName,
    labelled: Labelled,
    output: Path,
    device: torch.device,
    *,
    shots: int = MAX_SHOTS,
    rank: int = 4,
    steps: int = 100,
    learning_rate: float = 1e-2,
    seed: int = 0,
    progress: Progress = unreported,
) -> Adapter:
    """A shot is one window of frames, with the labels of its last frame and of those within the horizon."""
    run, folder, scale = base_run(base), existing(base), labelled.scale
    past, ahead = run.recipe.window.past_frames, np.arange(1 + run.recipe.window.future_frames)
    padded_mm = np.vstack([labelled.offsets_mm, np.full((len(ahead), 3), np.nan)])
    lasts = np.arange(past - 1, len(labelled.frames))
    counts = np.isfinite(padded_mm[lasts[:, None] + ahead, 0]).sum(axis=1)
    if not counts.any():
        raise InputError(
            f"no label is of frame {past - 1} or later, and the network reads {past} frames at a time"
        )
    chosen, held_out = _divided(lasts[counts > 0], counts[counts > 0], whole("shots", shots, 1, MAX_SHOTS))

    def windows(ends: NDArray[np.int64]) -> tuple[torch.Tensor, torch.Tensor]:
        images = labelled.frames[ends[:, None] + np.arange(1 - past, 1)]
        return torch.from_numpy(images).to(device), torch.from_numpy(
            padded_mm[ends[:, None] + ahead]
        ).float().to(device)

    def errors_mm(ends: NDArray[np.int64]) -> Floats:
        images, truth_mm = windows(ends)
        with torch.no_grad():
            return (reader(images)["offsets_mm"] - truth_mm).cpu().double().numpy()

    torch.manual_seed(whole("seed", seed, 0, 2**64 - 1))
    reader = WindowReader(run.load_network(folder), scale).to(device).eval()
    base_offset_mm = np.nanmean(errors_mm(chosen), axis=(0, 1))
    weights = attach(reader.network, whole("rank", rank, 1, 64))
    optimizer = torch.optim.Adam(weights.values(), float(positive("learning_rate", learning_rate, ())))
    images, truth_mm = windows(chosen)
    is_known, best = truth_mm.isfinite(), (np.inf, weights)
    for _ in progress(range(whole("steps", steps, 1, 100_000)), "Fine-tuning"):
        # The decoder follows its own steps, as it will in use: there may be no label to feed it.
        misses = (reader(images)["offsets_mm"] - truth_mm.nan_to_num()) / reader.unit_mm
        loss = misses[is_known].square().mean().sqrt()
        # At a constant rate the loss keeps bouncing, so the last step is seldom the best.
        if loss.item() < best[0]:
            best = loss.item(), {name: weight.detach().clone() for name, weight in weights.items()}
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    reader.network.load_state_dict(best[1], strict=False)

    used = np.unique(chosen[:, None] + ahead)
    adapter = Adapter(
        shots=len(chosen),
        rank=rank,
        steps=steps,
        scale=scale,
        isocenter_mm=labelled.setup.isocenter.tolist(),
        position=labelled.setup.position,
        label_mean_mm=np.nanmean(padded_mm[used], axis=0).tolist(),
        base_offset_mm=base_offset_mm.tolist(),
        interval_mm=radii_mm(np.linalg.norm(errors_mm(held_out), axis=2)) if len(held_out) else None,
        last_frame=len(labelled.frames) - 1,
        **labelled.origin,
    )
    with staged_folder(output, [output / name for name in RUN_FILES if (output / name).exists()]) as draft:
        copy_run(folder, draft)
        (draft / ADAPTER).write_bytes(adapter.encoded(best[1]))
    return adapter


def _divided(
    ends: NDArray[np.int64], counts: NDArray[np.int64], shots: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The windows to train on, and later ones that share no label with them, for the interval."""
    span = int(counts.max())
    # Where every frame has a label, the last third is kept back.
    is_plenty = (counts == span).sum() >= 3 * max(shots, MAX_SHOTS)
    early = ends[: 2 * len(ends) // 3] if is_plenty else ends
    fullest = early[counts[: len(early)] >= np.sort(counts[: len(early)])[::-1][:shots][-1]]
    chosen = fullest[np.unique(((np.arange(shots) + 0.5) * len(fullest) / shots).astype(int))]
    return chosen, ends[ends >= early[-1] + MAX_HORIZON + 1][:_MOST_HELD_OUT] if is_plenty else ends[:0]
