"""`drrsim demo`."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from drrsim.cli import opening, options
from drrsim.cli.demo_training import train_and_report
from drrsim.cli.display import print_json, printable
from drrsim.cli.rendering import render_still
from drrsim.errors import InputError

_FPS = 7
_DURATION_S = 3
# A large tumour, a small panel and oblique views make it plain to an untrained eye.
_TUMOUR_MM = 45
_SHAPE, _PIXEL_MM = (256, 256), 1.1
_GANTRY_DEG = 45


def demo(
    output: options.Output = Path("drrsim-demo"),
    train: Annotated[
        bool,
        typer.Option("--train", help="Instead train a tracker on it and test that, within five minutes."),
    ] = False,
    minutes: Annotated[float | None, typer.Option(help="For the training itself. By default 3.")] = None,
    backend: options.BackendName = "auto",
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Film the built-in thorax as it breathes, and render labelled fluoroscopy of it from all sides.

    Example: drrsim demo -o demo/
    """
    if train:
        train_and_report(opening.expanded(output), minutes, backend, overwrite, as_json)
        return
    if minutes is not None:
        raise InputError("--minutes belongs to --train")
    from drrsim import phantoms
    from drrsim.cli.aiming import Aim
    from drrsim.cli.driving import open_drive
    from drrsim.cli.exposure import Exposure, Technique
    from drrsim.cli.filming import Changes, film
    from drrsim.engine.backends import select_backend
    from drrsim.geometry import Imager
    from drrsim.io.output import Destination
    from drrsim.io.output.sequence import ANIMATION_NAME, SHEET_NAME, TRAJECTORY_NAME
    from drrsim.io.output.stack import stack_suffix
    from drrsim.io.output.staging import locked
    from drrsim.motion import Breathing

    started, path, chosen_backend = time.perf_counter(), opening.expanded(output), select_backend(backend)
    drive = open_drive("cos4", _FPS, _DURATION_S, period_s=_DURATION_S)
    all_sides = Imager.preset("synctrax").views(couch=range(0, 360, 5))
    stereo = Imager.linac(shape=_SHAPE, pixel_mm=_PIXEL_MM, tube_angles_deg=(0, 90)).views(
        gantry=[_GANTRY_DEG] * len(drive.shape)
    )
    # A single file has room for one set of views.
    sequence = None if stack_suffix(path) else Destination(path, stereo, None, overwrite, fps=_FPS)
    stills = Destination(path / "all_sides" if sequence else path, all_sides, None, overwrite)

    patient = phantoms.thorax(tumor_diameter_mm=_TUMOUR_MM)
    technique = Technique("synctrax", degrade="synctrax")
    with locked(path):
        summary = render_still(Exposure(technique, patient, Aim(all_sides), chosen_backend), stills)
        if sequence is None:
            summary.show(stills, time.perf_counter() - started, as_json)
            return
        filming_started = time.perf_counter()
        exposure = Exposure(replace(technique, imager="linac"), patient, Aim(stereo), chosen_backend)
        # Whole numbers of breaths and beats let the animation loop without a jump.
        changes = Changes(heartbeat_mm=2, heart_rate_bpm=80)
        filmed = film(exposure, Breathing(patient), drive, changes, sequence)

    now = time.perf_counter()
    if as_json:
        breathing = filmed.report(sequence, now - filming_started)
        print_json({**summary.report(stills, now - started), "breathing": breathing})
        return
    print(f"Wrote the demo in {now - started:.1f} s, on {chosen_backend.describe()}. Look at:")
    for file, what in (
        (path / ANIMATION_NAME, "Start here, in a browser: one breath in stereo, clean and noisy."),
        (path / TRAJECTORY_NAME, "Where the tumour truly is in each of those frames."),
        (stills.path / SHEET_NAME, "SyncTraX fluoroscopy of the same patient, still, as the couch turns."),
    ):
        print(f"  {printable(file)}\n      {what}")
