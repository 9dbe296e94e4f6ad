"""Options that several commands share, and the parsing of numbers as people type them."""

import math
import re
from typing import TYPE_CHECKING, Annotated

import typer

from drrsim.errors import InputError

if TYPE_CHECKING:
    from drrsim.anatomy import Patient

MAX_ANGLES = 1_000_000

PatientPath = Annotated[
    str,
    typer.Argument(
        metavar="PATIENT",
        help="DICOM, a NIfTI, MHA or NRRD file, a folder of phases, a saved patient, or 'phantom'.",
    ),
]
Target = Annotated[str | None, typer.Option(help="A structure's name, a mask file, or a folder of masks.")]
Series = Annotated[
    str | None,
    typer.Option(help="Which CT, by its number in 'drrsim inspect' ('#10'), its description, or 4D:1."),
]
Phase = Annotated[
    str | None,
    typer.Option(help="Which phase of a 4D-CT, as 'drrsim inspect' names it. A mask file belongs to it."),
]
Label = Annotated[int | None, typer.Option(help="Which value of a mask file with several.")]
Isocenter = Annotated[
    str | None,
    typer.Option(metavar="X,Y,Z", help="In mm LPS. By default the plan's, or the target's centroid."),
]
Position = Annotated[str | None, typer.Option(help="HFS, HFP, FFS or FFP, in place of what the files say.")]
BackendName = Annotated[str, typer.Option("--backend", help="auto, cpu, cuda or cupy.")]
Device = Annotated[str | None, typer.Option(help="Which GPU, such as cuda:1.")]
Threads = Annotated[int | None, typer.Option(help="CPU threads. By default one for each core.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace earlier output.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")]


def open_patient(
    path: str,
    target: str | None,
    series: str | None,
    label: int | None,
    isocenter: str | None,
    position: str | None,
    phase: str | None = None,
    *,
    still: bool = False,
) -> "Patient":
    import drrsim

    isocenter_mm = None if isocenter is None else parse_point("--isocenter", isocenter)
    if path != "phantom":
        return drrsim.load(
            path,
            target,
            series=series,
            label=label,
            isocenter=isocenter_mm,
            position=position,
            phase=phase,
            still=still,
        )
    if (target, series, label, phase) != (None,) * 4:
        raise InputError(
            "the phantom has its own target, and takes no --target, --series, --label or --phase"
        )
    phantom = drrsim.phantoms.thorax()
    return drrsim.Patient(
        phantom.ct,
        phantom.target,
        phantom.isocenter if isocenter_mm is None else isocenter_mm,
        position or phantom.position,
        phases=phantom.phases,
        phase_targets=phantom.phase_targets,
        phase_names=phantom.phase_names,
        motion=phantom.motion,
    )


def parse_angles(option: str, text: str) -> list[float]:
    """A list of angles, or of START:STOP:STEP ranges, which leave STOP out."""
    angles: list[float] = []
    for item in _items(text):
        match [_number(option, part) for part in item.split(":")]:
            # A lone number beside a range is more likely the rest of a decimal, as in 0:90:22,5.
            case [angle] if ":" not in text:
                angles.append(angle)
            case [start, stop, step] if step and (stop - start) / step > 0:
                # The margin keeps rounding from letting STOP in, as in 0:2.1:0.3.
                count = (stop - start) / step * (1 - 1e-12)
                if len(angles) + count > MAX_ANGLES:
                    raise InputError(f"{option} {text} is more than {MAX_ANGLES:,} angles")
                angles.extend(round(start + step * index, 9) for index in range(math.ceil(count)))
            case _:
                raise InputError(
                    f"{option} {text} must be angles such as 0,22.5 or a range START:STOP:STEP towards STOP"
                )
    return angles


def parse_numbers(option: str, text: str, count: int, example: str) -> list[float]:
    numbers = [_number(option, item) for item in _items(text)]
    if len(numbers) != count:
        raise InputError(f"{option} takes {count} numbers, such as {example}, not {text!r}")
    return numbers


def parse_point(option: str, text: str) -> list[float]:
    return parse_numbers(option, text, 3, "10,-5,0.5")


def parse_counts(option: str, text: str) -> list[int]:
    """Whole numbers, as in 1,3 or 768x1024."""
    items = _items(re.sub("[xX×]", ",", text))
    if not all(item.isdecimal() and len(item) < 10 for item in items):
        raise InputError(f"{option} takes whole numbers, not {text!r}")
    return [int(item) for item in items]


def _items(text: str) -> list[str]:
    bare = re.sub(r"\s*:\s*", ":", text.strip().strip("()[]").strip())
    return re.split(r"\s*,\s*|\s+", bare)


def _number(option: str, text: str) -> float:
    try:
        number = float(text.replace("−", "-").removesuffix("°"))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{option} needs a number where it has {text!r}")
    return number
