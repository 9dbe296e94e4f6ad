"""`train`: a recipe's network, after the one that comes before it in its pipeline."""

import math
import time
from collections.abc import Mapping
from pathlib import Path

import torch

from drrsim.arguments import one_of, positive, whole
from drrsim.data.cohort import Cohort, Patients
from drrsim.data.ranks import find_rank, local_ranks
from drrsim.data.recipes import BUILT_IN, Recipe
from drrsim.data.stored.manifest import differences
from drrsim.engine.backends import Backend
from drrsim.errors import InputError
from drrsim.io.output.staging import nearest_folder
from drrsim.io.paths import PathName
from drrsim.progress import Progress, unreported
from drrsim.tracking.devices import backend_beside, limit_torch, torch_device
from drrsim.tracking.readers import check_before
from drrsim.tracking.run import BEFORE, DESCRIPTION, Run
from drrsim.training.fitting import PRECISIONS, Stage, Workshop, check_network, fit
from drrsim.training.folders import clear_run, copy_run, refuse_taken
from drrsim.training.lesson import Watcher

# The stages of a pipeline see the same images.
_SHARED_SETTINGS = ("imager", "size_px", "pose", "motion", "markers", "render")
# A regressor of masks sees no image itself, so what its recipe says of images is for its masker.
_MASKER_SETTINGS = ("label", "failures", "degradation", "degraded_share", "augmentation")


def train(
    recipe: PathName | Recipe,
    patients: Patients,
    output: PathName,
    *,
    minutes: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    after: PathName | None = None,
    weights: PathName | None = None,
    leave_out: int | None = None,
    precision: str = "auto",
    backend: str | Backend = "auto",
    device: object = None,
    threads: int | None = None,
    cache_gib: float | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    watcher: Watcher | None = None,
    _started_s: float | None = None,
    _phantoms: Mapping[int, str] | None = None,
) -> Run:
    """Writes a run to the folder `output`, or resumes the one there.

    `minutes` bounds the whole time, preparation included. `steps` replaces those of each network.
    `after` is a finished run to use as the pipeline's first network, in place of training `training.after`.
    `weights` is a published Restormer to start from.
    `leave_out` is the number of a patient to keep back, in place of the last if the recipe `leaves_out`.
    """
    started_s = time.monotonic() if _started_s is None else _started_s
    recipe, folder, is_first = Recipe.load(recipe), Path(output).expanduser(), not find_rank().number
    seconds = math.inf if minutes is None else 60 * float(positive("minutes", minutes, ()))
    before = _recipe_before(recipe, after)
    if steps is not None:
        recipe = recipe.changed(training={"steps": steps})
        before = before and before.changed(training={"steps": steps})
    networks = [one.training.network for one in (before, recipe) if one and one.training]
    if weights is not None and networks[0] != "restormer":
        raise InputError("published weights are for a recipe that trains restormer")
    if after is not None and Path(after).expanduser().resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{after} is an input, so it cannot lie in the output")
    if (
        after is not None
        and not overwrite
        and (folder / BEFORE / DESCRIPTION).exists()
        and Run.read(folder / BEFORE).model_dump() != Run.read(after).model_dump()
    ):
        raise InputError(f"{folder / BEFORE} holds another first network; pass --overwrite to replace it")
    has_before = before is not None or after is not None
    earlier = None if overwrite else _unfinished(folder, recipe, seed, has_before)

    trains_on = torch_device(device)
    if (
        trains_on.type == "cuda"
        and find_rank().world_size > 1
        and (device or torch.cuda.device_count() < local_ranks())
    ):
        raise InputError(
            "under torchrun each process takes the GPU of its rank; let all see every GPU, and give no device"
        )
    renderer = backend_beside(trains_on, backend, threads)
    limit_torch(threads)
    cohort, left_out = _divided(Cohort(patients), recipe, leave_out)
    shop = Workshop(
        cohort,
        seed,
        renderer,
        trains_on,
        _precision(precision, trains_on),
        cache_gib,
        progress if progress and is_first else unreported,
        watcher or (lambda *_: None),
        dict(_phantoms or {}),
        left_out,
    )

    def make_room() -> None:
        """Only once the patients have proved usable, so that a mistake costs no earlier run."""
        if overwrite:
            clear_run(folder)
        if after is not None:
            clear_run(folder / BEFORE)
            copy_run(Path(after).expanduser(), folder / BEFORE)

    stage = Stage(recipe, folder, earlier, started_s, seconds, has_before, weights, make_room)
    if before is not None:
        first = None if overwrite else _stored(folder / BEFORE, before, seed, False)
        if first is None or first.outcome is None:
            first = fit(
                shop, Stage(before, folder / BEFORE, first, started_s, seconds / 2, False, weights, make_room)
            )
            started_s = time.monotonic()
        assert first.outcome is not None
        left_s = seconds - 60 * first.outcome.minutes
        stage = Stage(recipe, folder, earlier, started_s, left_s, has_before)
    return fit(shop, stage)


def _divided(cohort: Cohort, recipe: Recipe, number: int | None) -> tuple[Cohort, Cohort | None]:
    assert recipe.training is not None
    if number is None and not (recipe.training.leaves_out and len(cohort) > 1):
        return cohort, None
    folds = list(cohort.leave_one_out())
    fold = folds[-1 if number is None else whole("leave_out", number, 0, len(cohort) - 1)]
    return fold.training, fold.test


def _recipe_before(recipe: Recipe, after: PathName | None) -> Recipe | None:
    """That of the pipeline's first network, if it has one that is yet to be trained."""
    if recipe.training is None:
        names = [name for name in BUILT_IN if Recipe.load(name).training]
        raise InputError(f"this recipe has no training section; start from one of {', '.join(names)}")
    # A mistake shows now, and not after the first network's training.
    check_network(recipe)
    if after is not None or recipe.training.after is None:
        check_before(recipe, None if after is None else Run.finished(after).recipe)
        return None
    settings, name = recipe.to_dict(), one_of("training.after", recipe.training.after, BUILT_IN)
    shared = _SHARED_SETTINGS + _MASKER_SETTINGS * (recipe.training.reads == "masks")
    before = Recipe(**Recipe.load(name).to_dict() | {key: settings[key] for key in shared})
    check_before(recipe, before)
    return before


def _stored(folder: Path, recipe: Recipe, seed: int, has_before: bool) -> Run | None:
    nearest_folder(folder)
    if not (folder / DESCRIPTION).exists():
        refuse_taken(folder)
        return None
    run = Run.read(folder)
    found, wanted = (
        run.model_dump(mode="json"),
        {"settings": recipe.to_dict(), "seed": seed, "has_before": has_before},
    )
    if causes := [text for name, value in wanted.items() for text in differences(name, found[name], value)]:
        raise InputError(
            f"{folder} holds another training: {causes[0].replace('settings.', '')}. Repeat its settings to "
            "resume it, choose another folder, or pass --overwrite"
        )
    return run


def _unfinished(folder: Path, recipe: Recipe, seed: int, has_before: bool) -> Run | None:
    run = _stored(folder, recipe, seed, has_before)
    if run is not None and run.outcome is not None:
        raise InputError(f"{folder} holds a finished run; choose another folder, or pass --overwrite")
    return run


def _precision(name: str, device: torch.device) -> str:
    if (name := one_of("precision", name, ("auto", *PRECISIONS))) != "auto":
        return name
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    # Without these instructions bfloat16 is slower than float32.
    return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
