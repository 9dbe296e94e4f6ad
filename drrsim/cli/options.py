"""Options that several commands share, and the parsing of numbers as people type them."""

import math
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from drrsim.errors import InputError

if TYPE_CHECKING:
    from drrsim.anatomy import Patient
    from drrsim.geometry import Imager

MAX_ANGLES = 1_000_000
_PHANTOM = re.compile(r"phantom(?::(?P<kind>thorax|dynamic))?(?::(?P<seed>[0-9]{1,19}))?")

PatientPath = Annotated[
    str,
    typer.Argument(
        metavar="PATIENT",
        help="DICOM, a NIfTI, MHA or NRRD file, a folder of phases, a saved patient, or 'phantom'. "
        "'phantom:3' is another seed's thorax, and 'phantom:dynamic' a sphere on a rod.",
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

Output = Annotated[
    Path,
    typer.Option("--output", "-o", help="A folder for PNG files, or one .npz, .tif, .mha or .nii(.gz) file."),
]
Layer = Annotated[
    str | None,
    typer.Option(
        help="What a TIFF, MHA or NIfTI file holds: image, degraded, label, thickness or line_integral."
    ),
]
ImagerName = Annotated[str, typer.Option(help="orthogonal, synctrax, exactrac, truebeam, xvi or coronal.")]
Tubes = Annotated[str | None, typer.Option(metavar="N,N", help="Which of the imager's tubes.")]
Size = Annotated[
    str | None, typer.Option(metavar="ROWSxCOLUMNS", help="Divide the same panel into this many pixels.")
]
Shift = Annotated[str, typer.Option(metavar="X,Y,Z", help="The table's shift in mm.")]
Method = Annotated[str, typer.Option(help="trilinear or siddon.")]
EnergyKev = Annotated[float, typer.Option(help="The photon energy.")]
LabelThreshold = Annotated[float | None, typer.Option(help="Label only rays this long in the target.")]
LabelOpening = Annotated[int, typer.Option(help="Open the label with a disc this wide.")]
LabelClosing = Annotated[int, typer.Option(help="Then close it with a disc this wide.")]
Degrade = Annotated[str | None, typer.Option(help="Add fluoroscopy's noise: synctrax or gaussian.")]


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
    if not (named := _PHANTOM.fullmatch(path)):
        if path.startswith("phantom:") and not expanded(path).exists():
            raise InputError(f"unknown phantom {path!r}; write phantom, phantom:3 or phantom:dynamic:3")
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
    phantom = getattr(drrsim.phantoms, named["kind"] or "thorax")(int(named["seed"] or 0))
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


def open_imager(name: str, tubes: str | None, size: str | None) -> "Imager":
    from drrsim.geometry import Imager

    imager = Imager.preset(name, None if tubes is None else parse_counts("--tubes", tubes))
    if size is None:
        return imager
    sides = parse_counts("--size", size)
    if len(sides) > 2:
        raise InputError(f"--size takes one number or ROWSxCOLUMNS, not {size!r}")
    return imager.resized((sides[0], sides[-1]))


def expanded(name: str | Path) -> Path:
    # Unlike Path.expanduser, this leaves an unknown user's name as it is.
    return Path(os.path.expanduser(name))  # noqa: PTH111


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
        wanted = "one number" if count == 1 else f"{count} numbers"
        raise InputError(f"{option} takes {wanted}, such as {example}, not {text!r}")
    return numbers


def parse_point(option: str, text: str) -> list[float]:
    return parse_numbers(option, text, 3, "10,-5,0.5")


def parse_window(text: str | None) -> list[float] | None:
    if text is None:
        return None
    white, black = parse_numbers("--window", text, 2, "0,6.5")
    if white >= black:
        raise InputError(f"--window must be two rising line integrals, not {text!r}")
    return [white, black]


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
