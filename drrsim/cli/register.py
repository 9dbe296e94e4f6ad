"""`drrsim register`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import drrsim
from drrsim.cli import opening, options, parsing
from drrsim.cli.display import print_json, print_table, printable
from drrsim.errors import InputError, refuse_unused

if TYPE_CHECKING:
    from drrsim.registration import Registration

Angles = Annotated[
    str | None,
    typer.Option(metavar="DEGREES", help="For frames that state none. One, or one for each of FRAMES."),
]


def register(
    patient: options.PatientPath,
    frames: Annotated[
        list[str],
        typer.Argument(
            metavar="FRAMES...",
            help="For each tube or view, a file, a folder or a pattern; or what drrsim wrote.",
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A JSON file. The overlay goes beside it.")
    ] = None,
    target: options.Target = None,
    structures: options.Structures = None,
    isocenter: options.Isocenter = None,
    position: options.Position = None,
    phase: options.Phase = None,
    region: Annotated[
        str | None, typer.Option(help="Match on this in the end: spine, target, or a --structure's name.")
    ] = None,
    margin_mm: Annotated[float | None, typer.Option(help="Round the region's shadow. By default 5.")] = None,
    rotations: Annotated[bool, typer.Option(help="Fit rotations too, or only a shift.")] = True,
    motion: Annotated[
        bool, typer.Option("--motion", help="Fit the breath and a baseline shift too.")
    ] = False,
    pose: Annotated[str | None, typer.Option(metavar="FILE", help="A first guess, as a 4×4 matrix.")] = None,
    search_mm: Annotated[
        float | None, typer.Option(help="How far to search. By default 100, or 25 with --pose.")
    ] = None,
    search_deg: Annotated[float | None, typer.Option(help="By default 30, or 0 with --pose.")] = None,
    frame: Annotated[
        str | None,
        typer.Option(
            metavar="N,N", help="Which time steps, from 0. By default the first, or eight of an arc."
        ),
    ] = None,
    imager: Annotated[
        str | None, typer.Option(help="A preset or a file, for frames with no geometry.")
    ] = None,
    tubes: options.Tubes = None,
    gantry: Angles = None,
    couch: Angles = None,
    geometry: options.Geometry = None,
    fps: options.Fps = None,
    kv_offset: options.KvOffset = None,
    header_isocenter: options.HeaderIsocenter = True,
    profile: options.Profiles = None,
    backend: options.BackendName = "auto",
    device: options.Device = None,
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Match X-rays to the CT, and give the couch move that undoes the set-up error.

    It ends with status 1 if the match is not to be trusted.

    Example: drrsim register ct-folder/ ap.dcm lateral.dcm --region spine -o match.json
    """
    from drrsim.io.loading import Source
    from drrsim.io.paths import expanded
    from drrsim.simulation.reading import is_simulated

    steps = None if frame is None else parsing.parse_counts("--frame", frame)
    shared: dict[str, Any] = {
        "pose": pose,
        "frame": steps[0] if steps and len(steps) == 1 else steps,
        "imager": imager,
        "tubes": opening.parse_panel(tubes, None)[0],
        "gantry_deg": None if gantry is None else parsing.parse_angles("--gantry", gantry),
        "couch_deg": None if couch is None else parsing.parse_angles("--couch", couch),
        "geometry": geometry,
        "fps": fps,
        "kv_offset_deg": kv_offset,
        "header_isocenter": header_isocenter,
        "profile": profile,
        "output": output,
        "overwrite": overwrite,
    }
    rigid = {"region": region, "margin_mm": margin_mm, "search_mm": search_mm, "search_deg": search_deg}
    if motion:
        refuse_unused("does not go with --motion", **rigid, rotations=None if rotations else False)
    if is_simulated(expanded(frames[0])):
        refuse_unused(
            "does not go with frames that drrsim wrote, which have their own",
            isocenter=isocenter,
            position=position,
        )
    source = Source(
        patient,
        target,
        position=position,
        phase=phase,
        isocenter_mm=parsing.parse_isocenter(isocenter),
        structures=structures,
    )
    scan = source()
    renderer = drrsim.Renderer(scan, backend=backend, device=device, threads=threads)
    result: Registration
    if motion:
        result = drrsim.fit_motion(scan, frames, renderer=renderer, **shared)
    else:
        result = drrsim.register(renderer, frames, rotations=rotations, **rigid, **shared)  # type: ignore[arg-type]
    picture = output and printable(output.expanduser().with_suffix(".png"))
    if as_json:
        print_json(result.summary())
    elif result.found:
        _print_match(result)
        if output:
            print(f"Wrote {printable(output.expanduser())}. Look at the overlay, {picture}.")
    if not result.found:
        raise InputError(
            f"no match: {result.reason}. "
            + (f"Look at {picture}" if output else "Give --output for an overlay")
        )


def _print_match(result: "Registration") -> None:
    from drrsim.geometry.transforms import along_axes

    print(
        f"The patient lies {along_axes(result.shift_mm)} of the plan. "
        f"The similarity is {result.similarity:.2f}."
    )
    names = ("lateral (X)", "longitudinal (Y)", "vertical (Z)", "rotation", "pitch", "roll")
    parts = zip(names, result.correction, result.uncertainty, [" mm"] * 3 + ["°"] * 3, strict=True)
    rows = [(name, f"{move:+z.2f}{unit}", f"{error:.2f}{unit}") for name, move, error, unit in parts]
    print_table("Couch correction, IEC 61217", ("axis", "move", "standard error"), rows)
    if result.unseen_direction is not None:
        beam = "({:z.2f}, {:z.2f}, {:z.2f})".format(*result.unseen_direction)
        print(
            f"One direction of view hardly sees a shift along its beam, {beam} in LPS: "
            f"±{result.uncertainty_mm:.1f} mm."
        )
    if isinstance(result, drrsim.registration.MotionFit):
        print(f"The breath is at {result.inhale:z.0%} of the model's inhale.")
        print(f"The baseline has moved {along_axes(result.baseline_mm)}.")
