"""`drrsim track` and `drrsim export`."""

import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from drrsim.cli import opening, options, parsing
from drrsim.cli.cohorts import Source
from drrsim.cli.display import print_json, printable, with_progress
from drrsim.errors import InputError

if TYPE_CHECKING:
    from drrsim.anatomy import Patient
    from drrsim.io.films import Film
    from drrsim.tracking import Tracker

Angle = Annotated[str | None, typer.Option(metavar="DEGREES", help="For folders of PNG files.")]
Planning = Annotated[
    str | None,
    typer.Option(help="The planning scan, if the run is not this patient's: for its isocentre and motion."),
]
_OF_A_SEQUENCE = ("trajectory", "views", "animation", "contact_sheet")


def track(
    run: options.RunPath,
    frames: Annotated[
        list[Path],
        typer.Argument(
            metavar="FRAMES...", help="The output of drrsim simulate, or a folder of PNG files for each tube."
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The CSV. A PNG plot and a WebP animation go beside it.")
    ],
    filtering: Annotated[
        str,
        typer.Option(
            "--filter", help="zero-phase, causal or none. It acts where the recipe or --cutoff-hz has one."
        ),
    ] = "zero-phase",
    cutoff_hz: Annotated[float | None, typer.Option(help="Of the Butterworth filter.")] = None,
    before: options.Before = None,
    patient: Planning = None,
    target: options.Target = None,
    latency_ms: Annotated[
        float | None, typer.Option(help="Also forecast this far ahead, from past frames only.")
    ] = None,
    predictor: Annotated[
        str | None, typer.Option(help="linear or hold, for a run that does not forecast itself.")
    ] = None,
    fps: options.Fps = None,
    gantry: Angle = None,
    couch: Angle = None,
    device: options.Device = None,
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Follow the target through a sequence of frames.

    Example: drrsim track run/ sequence/ -o track.csv
    """
    from drrsim.arguments import one_of
    from drrsim.io.output.staging import nearest_folder, staged_file
    from drrsim.io.paths import existing, new_file

    filtering, paths = one_of("filter", filtering, ("zero-phase", "causal", "none")), [*map(existing, frames)]
    table = new_file(output, (".csv", ".CSV"), overwrite)
    files = [
        table,
        *(new_file(table.with_suffix(suffix), (suffix,), overwrite) for suffix in (".png", ".webp")),
    ]
    nearest_folder(table.parent)
    for file in files:
        if (
            file.exists()
            and any(file.parent.samefile(path) for path in paths)
            and file.stem in _OF_A_SEQUENCE
        ):
            raise InputError(f"{file} belongs to the sequence, so it cannot be the output too")
    given = {"cutoff_hz": cutoff_hz, "latency_ms": latency_ms, "predictor": predictor}
    limits = {name: value for name, value in given.items() if value is not None} | dict.fromkeys(
        ["cutoff_hz"] * (filtering == "none")
    )
    tracker = opening.open_tracker(run, before, device, threads, patient=_planning(patient, target), **limits)
    if tracker.latency_ms is None:
        parsing.refuse_unused("needs --latency-ms", predictor=predictor)
    from drrsim.cli.following import follow

    followed = follow(
        tracker, _open_film(tracker, paths, fps, gantry, couch), filtering == "causal", with_progress
    )
    with ExitStack() as stack:
        followed.save(*(stack.enter_context(staged_file(file)) for file in files))
    figures = {"output": str(table), "plot": str(files[1]), "animation": str(files[2]), **followed.figures()}
    if as_json:
        print_json(figures)
        return
    refusals = Counter(figures["refusals"]).most_common()
    print(
        f"Found the target in {figures['found']:,} of {figures['frames']:,} frames, in "
        f"{figures['median_ms']:.1f} ms each."
    )
    for reason, count in refusals:
        print(f"  {count:,} gave no position: {reason}")
    if figures["filter"] != "none":
        print(f"The {figures['filter']} filter delays the positions by {figures['filter_delay_ms']:.0f} ms.")
    print(f"Wrote {printable(table)}, {printable(files[1].name)} and {printable(files[2].name)}.")


def export(
    run: options.RunPath,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default model.onnx in RUN.")
    ] = None,
    before: options.Before = None,
    patient: Planning = None,
    target: options.Target = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Save a run's networks as one ONNX file, after checking it against torch.

    Example: drrsim export run/ -o tracker.onnx
    """
    from drrsim.io.paths import new_file

    started_s, path = time.perf_counter(), new_file(output or run / "model.onnx", (".onnx",), overwrite)
    tracker = opening.open_tracker(run, before, "cpu", None, patient=_planning(patient, target))
    from drrsim.tracking.export import export

    gaps = export(tracker, path)
    if as_json:
        print_json(
            {"output": str(path), "largest_differences": gaps, "seconds": time.perf_counter() - started_s}
        )
        return
    print(f"Wrote {printable(path)}, which gives {', '.join(gaps)}.")
    print(f"In ONNX Runtime these differ from torch's by {max(gaps.values()):.1e} at most.")


def _planning(patient: str | None, target: str | None) -> "Patient | None":
    if patient is None:
        parsing.refuse_unused("needs --patient", target=target)
    return None if patient is None else Source(patient, target)()


def _open_film(
    tracker: "Tracker", paths: list[Path], fps: float | None, gantry: str | None, couch: str | None
) -> "Film":
    from drrsim.geometry.views import ANGLES
    from drrsim.io.films import read_film

    film = read_film(paths, tracker.imager.tubes, fps)
    if film.views is not None:
        if (gantry, couch) != (None, None):
            raise InputError("a simulated sequence states its own angles; leave out --gantry and --couch")
        return film
    angles_deg = [tracker.views.poses[0][name] for name in ANGLES]
    for place, (name, text) in enumerate({"gantry": gantry, "couch": couch}.items()):
        low, high = getattr(tracker.run.recipe.pose, f"{name}_deg")[:2]
        if text is None and low != high:
            raise InputError(f"the run covers {name} angles from {low:g} to {high:g}; give --{name}")
        if text is not None:
            [angles_deg[place]] = parsing.parse_numbers(f"--{name}", text, 1, "22.5")
    return replace(film, views=tracker.imager.views([angles_deg[0]] * len(film.time_s), *angles_deg[1:]))
