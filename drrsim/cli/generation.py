"""`drrsim recipe` and `drrsim generate`."""

import time
from dataclasses import asdict
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from drrsim.cli import options
from drrsim.cli.display import print_json, printable, with_progress
from drrsim.cli.opening import named_phantom, open_patient
from drrsim.errors import InputError

if TYPE_CHECKING:
    from drrsim.anatomy import Patient

_RECIPE_HELP = "A YAML file, or a built-in name; 'drrsim recipe' lists them."


def recipe(
    name: Annotated[str | None, typer.Argument(metavar="[RECIPE]", help=_RECIPE_HELP)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Print a recipe with all its settings, to edit and pass back. With no RECIPE, list the built-in ones.

    Example: drrsim recipe segmentation > mine.yaml
    """
    from drrsim.data.recipes import BUILT_IN, Recipe

    if name is not None:
        found = Recipe.load(name)
        print_json(found.to_dict()) if as_json else print(found.to_yaml(), end="")
    else:
        print_json(list(BUILT_IN)) if as_json else print(*BUILT_IN, sep="\n")


def generate(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help=_RECIPE_HELP)],
    patients: Annotated[list[str], typer.Argument(metavar="PATIENT...", help=options.PATIENT_HELP)],
    output: Annotated[Path, typer.Option("--output", "-o", help="A new folder, or one to resume.")],
    samples: Annotated[int, typer.Option(help="How many, over all ranks.")] = 1024,
    seed: int = 0,
    split: Annotated[
        str, typer.Option(help="training, validation or test, which share no sample.")
    ] = "training",
    layout: Annotated[
        str, typer.Option(help="webdataset for tar shards, or nnunet for PNG folders.")
    ] = "webdataset",
    samples_per_shard: Annotated[int, typer.Option(help="Ranks divide the work by whole shards.")] = 1000,
    target: Annotated[
        list[str] | None,
        typer.Option(help="A structure's name or a mask file. Give it once, or once for each PATIENT."),
    ] = None,
    series: options.Series = None,
    label: options.Label = None,
    position: options.Position = None,
    center_on_target: Annotated[
        bool,
        typer.Option("--center-on-target", help="Put each isocentre at its target, whatever the plan says."),
    ] = False,
    backend: options.BackendName = "auto",
    device: options.Device = None,
    threads: options.Threads = None,
    cache_gib: Annotated[
        float | None,
        typer.Option(help="Memory for prepared patients. By default a quarter of the machine's."),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Write a dataset. Run it again to resume, or under torchrun to divide it among processes.

    Example: drrsim generate segmentation ct-1/ ct-2/ --target GTV --samples 100000 -o dataset/
    """
    from drrsim import data
    from drrsim.data.ranks import find_rank

    found = data.Recipe.load(recipe)
    targets = _targets(target or [], patients)

    def opened(path: str, own_target: str | None) -> "Patient":
        choices = (None, None) if named_phantom(path) else (series, label)
        patient = open_patient(path, own_target, *choices, None, position, still=found.motion.kind == "still")
        return patient.replace(isocenter=None) if center_on_target else patient

    rank, start_s = find_rank(), time.perf_counter()
    outcome = data.generate(
        found,
        [partial(opened, *source) for source in zip(patients, targets, strict=True)],
        output,
        samples=samples,
        seed=seed,
        split=split,
        layout=layout,
        samples_per_shard=samples_per_shard,
        backend=backend,
        device=device,
        threads=threads,
        cache_gib=cache_gib,
        progress=None if rank.number else with_progress,
    )
    seconds = time.perf_counter() - start_s
    if as_json:
        print_json({"output": str(output), "rank": rank.number, **asdict(outcome), "seconds": seconds})
        return
    who = f"Rank {rank.number} wrote" if rank.world_size > 1 else "Wrote"
    kept = f", and kept {outcome.kept_samples:,}" if outcome.kept_samples else ""
    state = "is complete" if outcome.is_complete else "waits for other ranks"
    if not outcome.written_samples + outcome.kept_samples:
        print(f"Rank {rank.number} has no shard to write; a lower --samples-per-shard would give it some.")
        return
    print(
        f"{who} {outcome.written_samples:,} samples{kept} in {seconds:.1f} s on {outcome.backend}. "
        f"{printable(output)} {state}."
    )


def _targets(given: list[str], patients: list[str]) -> list[str | None]:
    """One for each patient. It also refuses a missing path, before any is read."""
    from drrsim.io.paths import existing, names_image_file

    count = len([existing(path) for path in patients if not named_phantom(path)])
    if len(given) not in (0, min(count, 1), count):
        raise InputError(
            f"there are {len(given)} of --target for {count} patients that take one; give it once, or once "
            "for each PATIENT that is not a phantom"
        )
    if len(given) == 1 < count and names_image_file(given[0]):
        raise InputError("a mask file belongs to one patient, so give --target once for each PATIENT")
    each = cycle(given)
    return [None if named_phantom(path) else next(each, None) for path in patients]
