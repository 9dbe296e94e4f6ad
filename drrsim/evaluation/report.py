"""One HTML page that needs no other file, and no network."""

import base64
from collections.abc import Iterator
from html import escape
from io import BytesIO

from matplotlib.figure import Figure

from drrsim.evaluation import plots, tables
from drrsim.evaluation.errors import Figures
from drrsim.evaluation.findings import FORMAT, Findings

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #212529; background: white;
  max-width: 56rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #dee2e6 }
img { width: 100% }
div { overflow-x: auto; margin: 1rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
caption { text-align: left; font-weight: 600; white-space: nowrap }
th, td { padding: .2rem .6rem; text-align: right; border-bottom: 1px solid #e9ecef }
thead th { font-weight: normal; color: #495057 }
tbody th { text-align: left; font-weight: normal; padding-left: 0; white-space: nowrap }
"""
_TERMS = (
    "RMS is over the three axes, which is the Euclidean RMS divided by √3. The median and the 95th "
    "percentile are Euclidean. Found and within 2 mm are shares of all frames; the other figures are of "
    "the found frames. Aligned errors have their mean taken off, which hides any constant offset. The "
    "constant guess is the mean true position."
)
_GRADES = (
    "A grade is Yan et al.'s: the largest aligned RMS error along a row or column of SyncTraX's 256 px "
    "images. Below 3 px it is excellent, below 8 high, and below 13 moderate. It is low otherwise, or if a "
    "tenth of the frames are lost."
)
_MOST_PLOTTED_SEQUENCES = 8


def html_of(findings: Findings) -> str:
    parts = _of_run(findings) if "test" in findings.figures else _of_trajectory(findings)
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{FORMAT}</title><style>{_STYLE}</style>\n" + "\n".join(parts) + "\n</html>\n"
    )


def circumstances(figures: Figures) -> str:
    test, count = figures["test"], figures["test"]["patients"]
    noise = f"the {test['degradation']} degradation" + f" × {test['noise_scale']:g}" * (
        test["noise_scale"] != 1
    )
    return (
        f"Measured on {figures['tracker']['frames']:,} simulated pairs of "
        f"{test['shape'][0]}×{test['shape'][1]} pixels, at {test['energy_kev']:g} keV, with "
        f"{'no noise' if test['condition'] == 'clean' else noise}. They show {count} "
        f"patient{'s' * (count > 1)}, of whom training did not see {test['unseen_patients']}. The table is "
        f"shifted by up to {test['max_shift_mm']:g} mm, which the tracker is not told."
    )


def latency(figures: Figures) -> str:
    times = figures["latency"]
    if not times["calls"]:
        return "No pair gave a position, so there is no latency to report."
    where = f"{times['threads']} CPU threads" if times["device"] == "cpu" else times["device"]
    return (
        f"From a pair to a position takes {times['median_ms']:.1f} ms at the median and "
        f"{times['p99_ms']:.1f} ms at the 99th percentile, on {where}."
    )


def _of_run(findings: Findings) -> Iterator[str]:
    figures, training = findings.figures, findings.figures["training"]
    yield _text("h1", f"Evaluation of {figures['network']}")
    is_scanned = figures["test"]["motion"] in ("still", "phases")
    novelty = "The scans are not deformed, and the poses and" if is_scanned else "The deformations, poses and"
    yield _text("p", f"{circumstances(figures)} {novelty} noise are drawn apart from those of training.")
    yield _text(
        "p",
        f"It was trained for {training['steps']:,} steps in {training['minutes']:.1f} min. "
        f"{latency(figures)}",
    )
    yield from _positions(findings)
    yield _text("h2", "Masks")
    if "dice" in figures["tracker"]:
        yield _table(tables.masks(figures))
    yield _picture(plots.examples(findings.examples), "Test images with their labels and the network's masks")
    yield _text("p", "The label is green, and the network's mask orange.")
    yield _text("h2", "Breathing phase and noise")
    yield _picture(
        plots.error_by_phase_and_noise(figures["by_phase"], figures["by_condition"]),
        "Error by phase and by noise",
    )
    yield from map(_table, (tables.by_phase(figures), tables.by_condition(figures)))
    yield _text(
        "p", "Every row shows the same pairs. A variance is that of Gaussian noise, in greys of 0 to 255."
    )
    yield _text("h2", "Refusals")
    refusals = ", ".join(f"{reason} ({count})" for reason, count in figures["tracker"]["refusals"].items())
    yield _text("p", f"Test pairs with no position: {refusals or 'none'}.")
    yield _table(tables.traps(figures))
    if findings.trajectories:
        delay = f" The causal filter lags by {figures['filter_delay_ms']:.0f} ms." * bool(
            figures["filter_delay_ms"]
        )
        yield _text("h2", "Breathing sequences") + _text("p", _GRADES + delay)
    for number, (sequence, one) in enumerate(
        zip(figures["sequences"], findings.trajectories, strict=True), 1
    ):
        yield _table(tables.errors(sequence)._replace(title=f"Sequence {number}, in mm"))
        if number <= _MOST_PLOTTED_SEQUENCES:
            yield _picture(
                plots.trajectory(one.times_s, one.estimates_mm, one.truth_mm), f"Sequence {number}"
            )


def _of_trajectory(findings: Findings) -> Iterator[str]:
    figures, [one] = findings.figures, findings.trajectories
    yield _text("h1", "A trajectory beside its reference")
    left_out = figures["frames_without_reference"]
    yield _text(
        "p", f"{len(one.times_s):,} frames are compared; {left_out:,} more have no reference. {_GRADES}"
    )
    yield _picture(
        plots.trajectory(one.times_s, one.estimates_mm, one.truth_mm), "The trajectory and its reference"
    )
    yield from _positions(findings)


def _positions(findings: Findings) -> Iterator[str]:
    yield _text("h2", "Position") + _table(tables.errors(findings.figures)) + _text("p", _TERMS)
    yield _picture(plots.error_spread(findings.errors_mm), "The spread of the errors")
    yield _table(tables.by_axis(findings.figures))


def _text(tag: str, text: str) -> str:
    return f"<{tag}>{escape(text)}</{tag}>"


def _table(table: tables.Table) -> str:
    head = "".join(_text("th", heading) for heading in table.headings)
    body = "".join(
        f"<tr>{_text('th', name)}{''.join(_text('td', cell) for cell in cells)}</tr>"
        for name, *cells in table.rows
    )
    caption = _text("caption", table.title)
    return f"<div><table>{caption}<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>"


def _picture(figure: Figure, description: str) -> str:
    figure.savefig(file := BytesIO(), format="png", dpi=130)
    content = base64.b64encode(file.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{content}">'
