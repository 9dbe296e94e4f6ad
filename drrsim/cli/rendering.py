"""`drrsim render` and `drrsim demo`."""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import drrsim
from drrsim.cli import options
from drrsim.cli.display import with_progress
from drrsim.cli.summary import RenderSummary
from drrsim.errors import InputError

if TYPE_CHECKING:
    from drrsim.geometry import Views

Output = Annotated[
    Path,
    typer.Option("--output", "-o", help="A folder for PNG files, or one .npz, .tif, .mha or .nii(.gz) file."),
]
Angles = Annotated[
    str, typer.Option(metavar="DEGREES", help="One angle, a list such as 0,22.5,90, or START:STOP:STEP.")
]

# Views are rendered and written this many pixels at a time.
_BATCH_PIXELS = 1 << 21


def render(
    patient: options.PatientPath,
    output: Output,
    target: options.Target = None,
    imager: Annotated[str, typer.Option(help="orthogonal, synctrax, exactrac, truebeam, xvi or coronal.")] = (
        "orthogonal"
    ),
    tubes: Annotated[str | None, typer.Option(metavar="N,N", help="Which of the imager's tubes.")] = None,
    size: Annotated[
        str | None, typer.Option(metavar="ROWSxCOLUMNS", help="Divide the same panel into this many pixels.")
    ] = None,
    gantry: Angles = "0",
    couch: Angles = "0",
    pitch: Angles = "0",
    roll: Angles = "0",
    shift: Annotated[str, typer.Option(metavar="X,Y,Z", help="The table's shift in mm.")] = "0,0,0",
    method: Annotated[str, typer.Option(help="trilinear or siddon.")] = "trilinear",
    energy_kev: Annotated[float, typer.Option(help="The photon energy.")] = 50.0,
    window: Annotated[
        str | None,
        typer.Option(metavar="WHITE,BLACK", help="Line integrals. By default each image's own range."),
    ] = None,
    label_threshold_mm: Annotated[
        float | None, typer.Option(help="Label only rays this long in the target.")
    ] = None,
    label_opening_px: Annotated[int, typer.Option(help="Open the label with a disc this wide.")] = 0,
    label_closing_px: Annotated[int, typer.Option(help="Then close it with a disc this wide.")] = 0,
    degrade: Annotated[
        str | None, typer.Option(help="Add fluoroscopy's noise: synctrax or gaussian.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Of the noise.")] = 0,
    layer: Annotated[
        str | None,
        typer.Option(
            help="What a TIFF, MHA or NIfTI file holds: image, degraded, label, thickness or line_integral."
        ),
    ] = None,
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
    from drrsim.engine import Renderer
    from drrsim.engine.backends import select_backend
    from drrsim.fluoro import Degradation
    from drrsim.io.output import Batch, Destination

    started = time.perf_counter()
    angles = {"gantry": gantry, "couch": couch, "pitch": pitch, "roll": roll}
    views = _views(imager, tubes, size, angles, shift)
    render_options: dict[str, Any] = {
        "label_threshold_mm": label_threshold_mm,
        "label_opening_px": label_opening_px,
        "label_closing_px": label_closing_px,
        "window": None if window is None else options.parse_numbers("--window", window, 2, "0,6.5"),
    }
    degradation = None if degrade is None else Degradation.preset(degrade).with_field_of(views)
    chosen_backend = select_backend(backend, device, threads)
    inputs = [_expanded(name) for name in (patient, target) if name]
    destination = Destination(_expanded(output), views, layer, overwrite, inputs)
    subject = options.open_patient(patient, target, series, label, isocenter, position, phase, still=True)
    renderer = Renderer(subject, method, chosen_backend, energy_kev=energy_kev)
    settings = {
        "version": drrsim.__version__,
        "backend": chosen_backend.describe(),
        "imager": imager,
        "views": len(views),
        "shape": views.shape,
        "parallel": views.parallel,
        "field_radius_px": views.field_radius_px,
        "isocenter_mm": subject.isocenter.tolist(),
        "position": subject.position,
        # A CT that is no phase of a 4D-CT is named "0", or "ct" if it was saved beside one.
        "phase": name if (name := subject.phase_names[0]) not in ("0", "ct") or phase else None,
        "method": renderer.method,
        "energy_kev": energy_kev,
        **render_options,
        "degrade": degrade,
        "seed": seed,
    }
    summary = RenderSummary(settings)

    def batches() -> Iterator[Batch]:
        step = max(1, _BATCH_PIXELS // (views.shape[0] * views.shape[1]))
        for first in with_progress(range(0, len(views), step), "Rendering"):
            frames = renderer.render(views[first : first + step], **render_options)
            degraded = degradation and degradation(frames.image, seed, first, backend=chosen_backend)
            batch = Batch.from_frames(frames, degraded, subject, chosen_backend)
            summary.add(batch)
            yield batch
        summary.refuse_if_blank()

    destination.save(batches(), json.dumps(settings, indent=2))
    summary.show(destination, time.perf_counter() - started, as_json)


def demo(
    output: Output = Path("drrsim-demo"),
    backend: options.BackendName = "auto",
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Render labelled fluoroscopy of the built-in thorax.

    Example: drrsim demo -o demo/
    """
    render(
        "phantom",
        output,
        imager="synctrax",
        couch="0:360:5",
        degrade="synctrax",
        backend=backend,
        overwrite=overwrite,
        as_json=as_json,
    )


def _views(
    imager_name: str, tubes: str | None, size: str | None, angles: dict[str, str], shift: str
) -> "Views":
    import numpy as np

    from drrsim.geometry import Imager

    imager = Imager.preset(imager_name, None if tubes is None else options.parse_counts("--tubes", tubes))
    if size is not None:
        sides = options.parse_counts("--size", size)
        if len(sides) > 2:
            raise InputError(f"--size takes one number or ROWSxCOLUMNS, not {size!r}")
        imager = imager.resized((sides[0], sides[-1]))
    lists = (options.parse_angles(f"--{name}", text) for name, text in angles.items())
    grid = dict(zip(angles, np.meshgrid(*lists, indexing="ij", sparse=True), strict=True))
    return imager.views(**grid, shift_mm=options.parse_point("--shift", shift))


def _expanded(name: str | Path) -> Path:
    # Unlike Path.expanduser, this leaves an unknown user's name as it is.
    return Path(os.path.expanduser(name))  # noqa: PTH111
