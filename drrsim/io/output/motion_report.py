"""One self-contained page about a patient's motion. It names no input, which may bear the patient's name."""

import warnings
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from io import BytesIO
from typing import Any

import numpy as np

from drrsim.anatomy import Patient
from drrsim.io.output.axes import AXES, along_axes
from drrsim.motion.assessment import PhaseFit, follows_phases

_NOTABLE_DISTANCE_MM = 3.0
_STYLE = (
    "body{font:15px/1.45 system-ui,sans-serif;max-width:1200px;margin:2em auto;padding:0 1em;color:#222;"
    "background:#fff}img{max-width:100%}table{border-collapse:collapse}"
    "th,td{padding:.2em .8em;text-align:right;border-bottom:1px solid #ddd}"
)
_KINDS = {
    "mid-position": "The CT is the median of the phases, each moved to where its tissue lies on average.",
    "end-exhale": "The CT is the end-exhale phase, which is the one whose largest move is 0.",
    "single-ct": "The motion is modelled from one CT's anatomy. It was not measured in this patient.",
}


def fit_table(fits: Sequence[PhaseFit]) -> tuple[list[str], list[tuple[str, ...]]]:
    """The headings and the rows, without the columns that nothing was measured for."""
    targets = [fit.target_mm or (None,) * 3 for fit in fits]
    columns: dict[str, tuple[str, list[Any]]] = {
        "Phase": ("s", [fit.name for fit in fits]),
        "Lung error before, HU": (".0f", [fit.error_before_hu for fit in fits]),
        "After, HU": (".0f", [fit.error_after_hu for fit in fits]),
        "Smallest Jacobian": (".2f", [fit.smallest_jacobian for fit in fits]),
        "Largest move, mm": (".1f", [fit.largest_move_mm for fit in fits]),
        **{
            f"Target {name}, mm": (".1f", [point[axis] for point in targets])
            for axis, name in enumerate(AXES)
        },
        "From drawn contour, mm": (".2f", [fit.contour_distance_mm for fit in fits]),
    }
    cells = {
        heading: ["" if value is None else format(value, style) for value in values]
        for heading, (style, values) in columns.items()
        if any(value is not None for value in values)
    }
    return list(cells), list(zip(*cells.values(), strict=True))


def remarks(patient: Patient, fits: Sequence[PhaseFit], alignment: dict[str, Any] | None) -> Iterator[str]:
    yield f"The patient lies {patient.position}, with the isocentre at {_point(patient.isocenter)} mm LPS."
    if patient.target is None:
        yield "There is no target. Give one with --target to get labels and a path."
    else:
        travel_mm = np.ptp([fit.target_mm or [] for fit in fits], axis=0)
        volume_ml = patient.target.array.sum(dtype=np.float64) * patient.target.voxel_mm3 / 1000
        yield f"The target holds {volume_ml:.1f} mL, and travels {along_axes(travel_mm)}."
    worst = max(fits, key=lambda fit: fit.contour_distance_mm or 0)
    if (worst.contour_distance_mm or 0) > _NOTABLE_DISTANCE_MM:
        yield (
            f"In phase {worst.name} the target lies {worst.contour_distance_mm:.1f} mm from the contour "
            "drawn there. Either the motion or that contour is wrong."
        )
    if alignment is not None:
        yield (
            f"Aligning shifted the patient by {along_axes(alignment['shift_mm'])}, and turned it by "
            f"{_point(alignment['rotation_deg'])}° about those axes at the isocentre."
        )


def report_page(patient: Patient, fits: list[PhaseFit], alignment: dict[str, Any] | None) -> str:
    import matplotlib.style

    assert patient.motion is not None
    kind, (headings, rows) = patient.motion.kind, fit_table(fits)
    summary = f"The model is {kind}, with {len(fits)} phases. {_KINDS.get(kind, '')}"
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>Motion report</title>',
        f"<style>{_STYLE}</style><h1>Motion report</h1>",
        *(f"<p>{escape(text)}</p>" for text in (summary, *remarks(patient, fits, alignment))),
        f"<h2>Phases</h2><table>{_row('th', headings)}{''.join(_row('td', row) for row in rows)}</table>",
        "<p>A Jacobian is a local ratio of volumes, and a field folds unless all are above 0. Positions are "
        "centroids in LPS.</p>",
    ]
    # Phases are named by the user's files: their names are not formulas, and may need glyphs that fonts lack.
    with matplotlib.style.context(["default", {"text.parse_math": False}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        for title, caption, figure in _figures(patient, fits):
            picture = BytesIO()
            figure.savefig(picture, format="png", dpi=100)
            parts.append(f"<h2>{title}</h2><p>{caption}</p>")
            parts.append(
                f'<img alt="{title}" src="data:image/png;base64,{b64encode(picture.getvalue()).decode()}">'
            )
    return "\n".join([*parts, "</html>\n"])


def _figures(patient: Patient, fits: list[PhaseFit]) -> Iterator[tuple[str, str, Any]]:
    from drrsim.io.output.motion_pictures import MotionPictures

    assert patient.motion is not None
    pictures = MotionPictures(patient, patient.motion.fields, fits)
    planes = f"Coronal and sagittal planes through {_point(pictures.through_mm)} mm LPS."
    if follows_phases(patient):
        caption = (
            "The model's CT minus the scanned phase, before and after its field deforms it. The table's lung "
            f"error is the root mean square of this difference inside the lungs. {planes}"
        )
        yield "The phase that differs most", caption, pictures.worst_phase()
        yield "Every phase", "The same differences, in the coronal plane.", pictures.every_phase()
    caption = f"The model's CT, deformed to its two extremes. The dashed lines are at fixed heights. {planes}"
    yield "The breath", caption, pictures.breath()
    if patient.target is not None:
        yield "The target's path", "Its centroid, phase by phase and from the side.", pictures.target_path()


def _row(tag: str, cells: Iterable[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"


def _point(values: Iterable[float]) -> str:
    return f"({', '.join(f'{value:z.1f}' for value in values)})"
