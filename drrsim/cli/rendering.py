"""`drrsim render`."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from drrsim.cli import opening, options, parsing
from drrsim.cli.summary import RenderSummary

if TYPE_CHECKING:
    from drrsim.cli.exposure import Exposure
    from drrsim.io.output import Destination

Angles = Annotated[
    str, typer.Option(metavar="DEGREES", help="One angle, a list such as 0,22.5,90, or START:STOP:STEP.")
]


def render(
    patient: options.PatientPath,
    output: options.Output,
    target: options.Target = None,
    imager: options.ImagerName = "orthogonal",
    tubes: options.Tubes = None,
    size: options.Size = None,
    gantry: Angles = "0",
    couch: Angles = "0",
    pitch: Angles = "0",
    roll: Angles = "0",
    shift: options.Shift = "0,0,0",
    method: options.Method = "trilinear",
    antialias: Annotated[
        bool, typer.Option("--antialias", help="Average over each pixel, which coarse pixels need.")
    ] = False,
    energy_kev: options.EnergyKev = 50.0,
    window: Annotated[
        str | None,
        typer.Option(metavar="WHITE,BLACK", help="Line integrals. By default each image's own range."),
    ] = None,
    label_threshold_mm: options.LabelThreshold = None,
    label_opening_px: options.LabelOpening = 0,
    label_closing_px: options.LabelClosing = 0,
    degrade: options.Degrade = None,
    seed: Annotated[int, typer.Option(help="Of the noise.")] = 0,
    layer: options.Layer = None,
    series: options.Series = None,
    phase: options.Phase = None,
    label: options.Label = None,
    isocenter: options.Isocenter = None,
    position: options.Position = None,
    backend: options.BackendName = "auto",
    device: options.Device = None,
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Render radiographs and labels at every combination of the angles.

    Example: drrsim render ct-folder/ --target GTV --imager synctrax --couch 0:360:5 -o out/
    """
    import numpy as np

    from drrsim.cli.exposure import Exposure, Technique
    from drrsim.engine.backends import select_backend
    from drrsim.io.output import Destination

    started = time.perf_counter()
    angles = {"gantry": gantry, "couch": couch, "pitch": pitch, "roll": roll}
    lists = (parsing.parse_angles(f"--{name}", text) for name, text in angles.items())
    grid = dict(zip(angles, np.meshgrid(*lists, indexing="ij", sparse=True), strict=True))
    shift_mm = parsing.parse_point("--shift", shift)
    views = opening.open_imager(imager, tubes, size).views(**grid, shift_mm=shift_mm)
    labelling = label_threshold_mm, label_opening_px, label_closing_px
    technique = Technique(
        imager, method, antialias, energy_kev, *labelling, parsing.parse_window(window), degrade, seed
    )
    chosen_backend = select_backend(backend, device, threads)
    inputs = [opening.expanded(name) for name in (patient, target) if name]
    destination = Destination(opening.expanded(output), views, layer, overwrite, inputs)
    subject = opening.open_patient(patient, target, series, label, isocenter, position, phase, still=True)
    # A CT that is no phase of a 4D-CT is named "0", or "ct" if it was saved beside one.
    name = subject.phase_names[0]
    phase_name = None if name == "ct" or (name == "0" and not phase) else name
    summary = render_still(Exposure(technique, subject, views, chosen_backend), destination, phase_name)
    summary.show(destination, time.perf_counter() - started, as_json)


def render_still(exposure: "Exposure", destination: "Destination", phase: str | None = None) -> RenderSummary:
    summary, views = RenderSummary({**exposure.settings, "phase": phase}), exposure.views
    summary.save((exposure.batch(views[run], run.start) for run in exposure.runs(len(views))), destination)
    return summary
