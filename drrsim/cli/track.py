"""`drrsim track`."""

import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import drrsim
from drrsim.cli import opening, options, parsing
from drrsim.cli.display import print_json, printable, with_progress

if TYPE_CHECKING:
    from drrsim.io.traces.trajectories import Trajectory

Planning = Annotated[
    str | None,
    typer.Option(help="The planning scan: for the first frame's DRR, and for a run of other patients."),
]


def track(
    run: options.RunPath,
    frames: Annotated[
        list[str],
        typer.Argument(
            metavar="FRAMES...",
            help="For each tube, a folder, a multi-frame file or a pattern; or what drrsim simulate wrote.",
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
    network: options.Network = None,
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
    gantry: options.FrameAngle = None,
    couch: options.FrameAngle = None,
    geometry: options.Geometry = None,
    kv_offset: options.KvOffset = None,
    header_isocenter: options.HeaderIsocenter = True,
    profile: options.Profiles = None,
    paint_out: Annotated[
        bool, typer.Option("--paint-out", help="Paint markers out of the frames first.")
    ] = False,
    check: Annotated[bool, typer.Option(help="Refuse a first frame that is unlike its DRR.")] = True,
    register: Annotated[
        bool,
        typer.Option("--register", help="Match the first frames to the CT, and allow for the set-up error."),
    ] = False,
    pose: Annotated[
        str | None, typer.Option(metavar="FILE", help="The set-up error, as drrsim register writes it.")
    ] = None,
    device: options.Device = None,
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Follow the target through a sequence of frames.

    Example: drrsim track run/ sequence/ -o track.csv
    """
    started_s = time.perf_counter()
    trajectory = drrsim.track(
        run,
        frames,
        filter=filtering,
        cutoff_hz=cutoff_hz,
        latency_ms=latency_ms,
        predictor=predictor,
        patient=patient,
        target=target,
        check=check,
        register=register,
        pose=pose,
        fps=fps,
        gantry_deg=parse_angle("--gantry", gantry),
        couch_deg=parse_angle("--couch", couch),
        geometry=geometry,
        kv_offset_deg=kv_offset,
        header_isocenter=header_isocenter,
        profile=profile,
        paint_out=paint_out,
        network=options.resolve_network(network),
        before=opening.first_network(before),
        device=device,
        threads=threads,
        output=output,
        overwrite=overwrite,
        progress=with_progress,
    )
    table, timing = output.expanduser(), trajectory.timing
    plot, animation, first = map(table.with_suffix, (".png", ".webp", ".first.png"))
    assert timing is not None
    if as_json:
        figures = summary(trajectory, table) | {"animation": str(animation), **timing._asdict()}
        if trajectory.latency_ms is not None:
            figures["latency_ms"] = trajectory.latency_ms
        if trajectory.similarity is not None:
            figures |= {"first_frame": str(first), "likeness": trajectory.similarity}
        if trajectory.pose is not None:
            figures["pose"] = trajectory.pose.tolist()
        print_json(figures | {"seconds": time.perf_counter() - started_s})
        return
    print(
        f"Found the target in {trajectory.found.sum():,} of {len(trajectory):,} frames, in "
        f"{timing.median_ms:.1f} ms each."
    )
    print_refusals(trajectory)
    if trajectory.pose is not None:
        from drrsim.geometry.transforms import along_axes

        shift_mm, turn_deg = drrsim.geometry.pose_parameters(trajectory.pose, trajectory.setup.isocenter)
        print(
            f"The patient lies {along_axes(shift_mm)} of the plan, "
            f"and is turned by {math.hypot(*turn_deg):.1f}°."
        )
    if timing.dropped_frames:
        print(f"At {timing.rate_hz:.3g} a second, {timing.dropped_frames:,} frames are missing.")
    if timing.filter != "none":
        print(f"The {timing.filter} filter delays the positions by {timing.filter_delay_ms:.0f} ms.")
    elif timing.cutoff_hz:
        print(
            f"{timing.rate_hz:.3g} frames a second hold nothing above the filter's {timing.cutoff_hz:g} Hz, "
            f"so nothing is filtered; --cutoff-hz takes up to {timing.rate_hz / 2.1:.2g}."
        )
    if trajectory.is_depth_estimated:
        print("One tube sees no depth: along the beam, positions are estimated from the motion model.")
    print(f"Wrote {printable(table)}, {printable(plot.name)} and {printable(animation.name)}.")
    if trajectory.first_frame is not None:
        print(f"{printable(first)} shows the first frame beside its DRR.")


def parse_angle(option: str, text: str | None) -> float | None:
    return None if text is None else parsing.parse_numbers(option, text, 1, "22.5")[0]


def summary(trajectory: "Trajectory", table: Path) -> dict[str, object]:
    return {
        "output": str(table),
        "plot": str(table.with_suffix(".png")),
        "frames": len(trajectory),
        "found": int(trajectory.found.sum()),
        "refusals": trajectory.refusals,
        "is_depth_estimated": trajectory.is_depth_estimated,
    }


def print_refusals(trajectory: "Trajectory") -> None:
    for reason, count in trajectory.refusals.most_common():
        print(f"  {count:,} gave no position: {reason}")
