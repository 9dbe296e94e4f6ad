"""`drrsim calibrate`."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from drrsim.cli import options, parsing
from drrsim.cli.display import print_json, printable, with_progress
from drrsim.errors import InputError

_MODELS = ("intensifier", "flat-panel")
_TOLERANCE = 0.1


def calibrate(
    frames: Annotated[
        str, typer.Argument(help="100 or more of a still phantom: a folder, a file or a pattern.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The YAML profile. A PNG figure and NPZ maps go beside it.")
    ],
    model: Annotated[
        str | None, typer.Option(help="intensifier or flat-panel. By default the second for linear frames.")
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(metavar="ROWSxCOLUMNS", help="Measure at this size, which training will use."),
    ] = None,
    pixel_mm: Annotated[float | None, typer.Option(help="A flat panel's, if the files do not say.")] = None,
    open_level: Annotated[
        float | None,
        typer.Option(help="The open beam over the full scale. By default the brightest region's."),
    ] = None,
    polarity: Annotated[
        str, typer.Option(help="air-bright or air-dark, as a viewer shows it.")
    ] = "air-bright",
    response: Annotated[
        str | None,
        typer.Option(help="linear or logarithmic. By default what DICOM says, or else the model's."),
    ] = None,
    crop: Annotated[
        str | None, typer.Option(metavar="TOP,LEFT,ROWS,COLUMNS", help="The panel's place in the files.")
    ] = None,
    transpose: Annotated[bool, typer.Option("--transpose", help="Swap rows and columns.")] = False,
    flip_horizontal: Annotated[bool, typer.Option("--flip-horizontal", help="Then mirror them.")] = False,
    flip_vertical: Annotated[bool, typer.Option("--flip-vertical", help="Or turn them upside down.")] = False,
    field_radius_px: Annotated[
        float | None, typer.Option(help="Of a round field, in the files' pixels.")
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Fit a device's noise, and save it with the way that its frames are stored, as a profile.

    Example: drrsim calibrate phantom-frames/ -o linac.yaml
    """
    import numpy as np

    from drrsim.arguments import one_of
    from drrsim.data.recipes.profile import SUFFIXES, Profile
    from drrsim.evaluation.calibration_plot import calibration_figure
    from drrsim.fluoro import calibration
    from drrsim.io import read_frames
    from drrsim.io.output.staging import staged_file
    from drrsim.io.paths import new_file, refuse_inputs
    from drrsim.recorded.conversion import Converter

    started_s, path = time.perf_counter(), new_file(output, SUFFIXES, overwrite)
    files = [path, *(new_file(path.with_suffix(suffix), (suffix,), overwrite) for suffix in (".png", ".npz"))]
    model, recording = model and one_of("model", model, _MODELS), read_frames(frames)
    refuse_inputs(files, [entry.path for entry in recording.entries])
    is_linear = model == "flat-panel" if recording.is_linear is None else recording.is_linear
    stored = {"polarity": polarity, "response": response or ("linear" if is_linear else "logarithmic")}
    turns = {"transpose": transpose, "flip_horizontal": flip_horizontal, "flip_vertical": flip_vertical}
    places = {"crop_px": crop and parsing.parse_counts("--crop", crop), "field_radius_px": field_radius_px}
    conversion = Profile.load({"frames": stored | turns | places}).frames
    assert conversion is not None
    converter, shape = Converter(recording, conversion), None if size is None else parsing.parse_size(size)
    shares = calibration.Mapped(recording, lambda greys: converter.panel(greys, shape))

    fitted: calibration.Calibration[Any]
    if (model or _MODELS[converter.is_linear]) == "intensifier":
        parsing.refuse_unused("is for --model flat-panel", pixel_mm=pixel_mm, open_level=open_level)
        fitted = calibration.calibrate_intensifier(shares, converter.is_linear, with_progress)
    elif not converter.is_linear:
        raise InputError(
            "a flat panel is fitted to linear frames; for logarithmic ones, use --model intensifier"
        )
    elif (spacing_mm := recording.pixel_mm if pixel_mm is None else (pixel_mm,) * 2) is None:
        raise InputError(f"{frames} does not give the size of its pixels; give --pixel-mm")
    else:
        sides_mm = np.multiply(spacing_mm, converter.box_px[2:])[:: -1 if transpose else 1]
        fitted = calibration.calibrate_flat_panel(
            shares, sides_mm / shares[0].shape, open_level, with_progress
        )

    profile, gaps = (
        Profile(**Profile.spelt_out(fitted.degradation), frames=conversion),
        fitted.measured.worst_gaps(fitted.simulated),
    )
    with ExitStack() as stack:
        text, figure, maps = (stack.enter_context(staged_file(file)) for file in files)
        text.write_text(profile.to_yaml())
        calibration_figure(*fitted).savefig(figure, dpi=100)
        arrays: dict[str, Any] = {"mean": fitted.measured.mean, "inside": fitted.measured.inside}
        for name in gaps:
            arrays |= {
                name: getattr(fitted.measured, name),
                f"simulated_{name}": getattr(fitted.simulated, name),
            }
        np.savez_compressed(maps, **arrays)
    rows, columns = fitted.measured.mean.shape
    if as_json:
        paths = dict(zip(("output", "figure", "maps"), map(str, files), strict=True))
        figures = {"frames": len(recording), "shape": [rows, columns], "worst_gaps": gaps}
        print_json(
            {
                **paths,
                **figures,
                "profile": profile.model_dump(exclude_none=True),
                "seconds": time.perf_counter() - started_s,
            }
        )
        return
    print(f"Fitted a {profile.name} to {len(recording):,} frames of {rows}×{columns}.")
    print(
        "Binned by grey and by radius, its noise is within {probability:.1%} of the measured probability and "
        "{amplitude:.1%} of the amplitude.".format(**gaps)
    )
    if max(gaps.values()) > _TOLERANCE:
        print(f"That is more than {_TOLERANCE:.0%}, so this device's noise has a form that the model lacks.")
    print(f"Wrote {printable(path)}, for --degrade and recipes. Look at {printable(files[1])}")
