"""`drrsim render` and `drrsim demo`."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from drrsim.cli import options
from drrsim.cli.display import print_json, printable, with_progress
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
_NOTABLE_TRUNCATION = 0.01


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
    from drrsim.io import output as writers

    started = time.perf_counter()
    output = output.expanduser()
    views = _views(
        imager, tubes, size, {"gantry": gantry, "couch": couch, "pitch": pitch, "roll": roll}, shift
    )
    limits = None if window is None else options.parse_numbers("--window", window, 2, "0,6.5")
    degradation = None if degrade is None else Degradation.preset(degrade)
    chosen_backend = select_backend(backend, device, threads)
    writers.check_destination(output, views, layer, overwrite)
    subject = options.open_patient(patient, target, series, label, isocenter, position)
    renderer = Renderer(subject, method, chosen_backend, energy_kev=energy_kev)
    truncated_shares: list[float] = []

    def batches() -> Iterator[writers.Batch]:
        step = max(1, _BATCH_PIXELS // (views.shape[0] * views.shape[1]))
        for first in with_progress(range(0, len(views), step), "Rendering"):
            frames = renderer.render(
                views[first : first + step],
                label_threshold_mm=label_threshold_mm,
                label_opening_px=label_opening_px,
                label_closing_px=label_closing_px,
                window=limits,
            )
            degraded = degradation and degradation(frames.image, seed, first, backend=chosen_backend)
            truncated_shares.extend(frames.truncated_share)
            yield writers.Batch.from_frames(frames, degraded, subject, chosen_backend)

    writers.save(batches(), views, output, layer, overwrite)
    _report(
        output, views, chosen_backend.describe(), truncated_shares, time.perf_counter() - started, as_json
    )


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


def _report(
    output: Path, views: "Views", backend: str, truncated_shares: list[float], seconds: float, as_json: bool
) -> None:
    if as_json:
        facts = {"output": str(output), "views": len(views), "shape": views.shape, "backend": backend}
        print_json({**facts, "seconds": seconds, "max_truncated_share": max(truncated_shares)})
        return
    what = f"{len(views)} view{'s' * (len(views) > 1)} of {views.shape[0]}×{views.shape[1]}"
    print(f"Wrote {what} to {printable(output)} in {seconds:.1f} s, on {backend}.")
    if output.is_dir():
        print(f"Look at {printable(output / 'contact_sheet.png')}")
    if truncated := sum(share > _NOTABLE_TRUNCATION for share in truncated_shares):
        print(
            f"In {truncated} of them, up to {max(truncated_shares):.0%} of the rays pass through the CT's "
            "cut ends inside the patient, and so look too bright."
        )
