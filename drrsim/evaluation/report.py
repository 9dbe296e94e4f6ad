"""The pages of a tracker, and of a trajectory beside its reference."""

from collections.abc import Iterator

from drrsim.arguments import Floats
from drrsim.evaluation import pages, plots, tables
from drrsim.evaluation.errors import Figures
from drrsim.evaluation.findings import Findings

RMS_TERMS = (
    "RMS per axis is the 3D RMS divided by √3; the median and the 95th percentile are of the 3D error."
)
_TERMS = (
    f"{RMS_TERMS} Found and within 2 mm are shares of all frames; the other figures are of the found frames. "
    "The constant guess is the mean true position."
)
_GRADES = (
    "The grade is Yan et al.'s, from px, the largest aligned RMS error along a row or column of SyncTraX's "
    "256 px images: excellent below 3, high below 8, moderate below 13, and otherwise low, as it is if over "
    "a tenth of the frames are lost."
)
_ALIGNED = "Alignment hides any constant offset from the reference. IQR is the interquartile range."
_IMAGES = "E is the larger of an image's two RMSEs, along x and y, once its mean offset is taken off."
_MOST_PLOTTED_SEQUENCES = 8


def circumstances(figures: Figures) -> str:
    test, count = figures["test"], figures["test"]["patients"]
    noise = f"the {test['degradation']} degradation" + f" × {test['noise_scale']:g}" * (
        test["noise_scale"] != 1
    )
    seen = count - test["unseen_patients"]
    who = f"{count} patients, of whom training saw {seen or 'none'}"
    if count == 1:
        who = "a patient that training saw" if seen else "a patient that training did not see"
    return (
        f"Measured on {figures['tracker']['frames']:,} simulated "
        f"{'pairs' if test['tubes'] > 1 else 'frames'} of {test['shape'][0]}×{test['shape'][1]} pixels, at "
        f"{test['energy_kev']:g} keV, with {'no noise' if test['condition'] == 'clean' else noise}. They "
        f"show {who}. The table is shifted by up to {test['max_shift_mm']:g} mm, which the tracker is not "
        "told."
    )


def latency(figures: Figures) -> str:
    times = figures["latency"]
    if not times["calls"]:
        return "No frame gave a position, so there is no latency to report."
    threads = "one CPU thread" if times["threads"] == 1 else f"{times['threads']} CPU threads"
    where = threads if times["device"] == "cpu" else times["device"]
    return (
        f"From the images to a position takes {times['median_ms']:.1f} ms at the median and "
        f"{times['p99_ms']:.1f} ms at the 99th percentile, on {where}."
    )


def of_run(findings: Findings) -> Iterator[str]:
    figures, training = findings.figures, findings.figures["training"]
    yield pages.text("h1", f"Evaluation of {figures['network']}")
    is_scanned = figures["test"]["motion"] in ("still", "phases")
    novelty = "The scans are not deformed, and the poses and" if is_scanned else "The deformations, poses and"
    yield pages.text("p", f"{circumstances(figures)} {novelty} noise are drawn apart from those of training.")
    yield pages.text(
        "p",
        f"It was trained for {training['steps']:,} steps in {training['minutes']:.1f} min. "
        f"{latency(figures)}",
    )
    yield from _positions(figures, findings.errors_mm)
    yield pages.table(tables.aligned(figures)) + pages.text("p", _ALIGNED)
    yield from map(
        pages.table, tables.one_tube({name: figures[name] for name in ("tracker", "template_matching")})
    )
    yield pages.text("h2", "Masks")
    if "dice" in figures["tracker"]:
        yield pages.table(tables.masks(figures))
    yield pages.picture(
        plots.examples(findings.examples), "Test images with their labels and the network's masks"
    )
    yield pages.text("p", "The label is green, and the network's mask orange.")
    yield pages.text("h2", "Breathing phase and noise")
    yield pages.picture(
        plots.error_by_phase_and_noise(figures["by_phase"], figures["by_condition"]),
        "Error by phase and by noise",
    )
    yield from map(pages.table, (tables.by_phase(figures), tables.by_condition(figures)))
    yield pages.text(
        "p", "Every row shows the same pairs. A variance is that of Gaussian noise, in greys of 0 to 255."
    )
    yield pages.text("h2", "Refusals")
    refusals = ", ".join(f"{reason} ({count})" for reason, count in figures["tracker"]["refusals"].items())
    yield pages.text("p", f"Test pairs with no position: {refusals or 'none'}.")
    yield pages.table(tables.traps(figures))
    if findings.trajectories:
        delay = f" The causal filter lags by {figures['filter_delay_ms']:.0f} ms." * bool(
            figures["filter_delay_ms"]
        )
        yield pages.text("h2", "Breathing sequences") + pages.text("p", _GRADES + delay)
    for number, (sequence, one) in enumerate(
        zip(figures["sequences"], findings.trajectories, strict=True), 1
    ):
        yield pages.table(tables.errors(sequence)._replace(title=f"Sequence {number}, in mm"))
        yield pages.table(tables.aligned(sequence))
        if number <= _MOST_PLOTTED_SEQUENCES:
            yield pages.picture(
                plots.trajectory(one.times_s, one.estimates_mm, one.truth_mm), f"Sequence {number}"
            )


def of_trajectory(findings: Findings) -> Iterator[str]:
    figures, [one] = findings.figures, findings.trajectories
    yield pages.text("h1", title_of_trajectory(figures)) + pages.text("p", compared(figures))
    own = "forecast" if "forecast" in figures else "tracker"

    def named(curves_mm: dict[str, Floats]) -> dict[str, Floats]:
        return {own if name == "tracker" else name: curve_mm for name, curve_mm in curves_mm.items()}

    yield pages.picture(
        plots.trajectory(one.times_s, named(one.estimates_mm), one.truth_mm),
        "The trajectory and its reference",
    )
    yield from _positions(figures, named(findings.errors_mm))
    yield pages.text("h2", "Alignment and spectrum")
    yield pages.text("p", f"{_ALIGNED} {grades(figures)} {estimated_reference(figures)}")
    yield from map(pages.table, tables.beside_reference(figures))
    curves_mm = named({"reference": one.truth_mm, "tracker": one.estimates_mm["tracker"]})
    yield pages.picture(plots.spectra(one.times_s, curves_mm), "The motion's spectrum")


def title_of_trajectory(figures: Figures) -> str:
    if "forecast" in figures:
        return f"A forecast {figures['forecast']['latency_ms']:g} ms ahead, beside its reference"
    return "A trajectory beside its reference"


def grades(figures: Figures) -> str:
    return f"{_GRADES} {_IMAGES * bool(figures['by_tube'])}".rstrip()


def compared(figures: Figures) -> str:
    text = f"{figures['frames']:,} frames are compared."
    if count := figures["frames_without_reference"]:
        text += f" The reference does not cover {count:,} more."
    cause = "a filter delays it"
    if forecast := figures.get("forecast"):
        cause = "the forecast trails the motion"
        if count := forecast["warm_up_frames"]:
            text += (
                f" The warm-up is left out: {tables.counted(count, 'frame')} with no forecast yet, in the "
                f"first {forecast['warm_up_s']:.1f} s."
            )
    if lag_s := figures["better_lag_s"]:
        text += (
            f" The track fits much better as if it were {abs(lag_s):.2f} s "
            f"{'late' if lag_s > 0 else 'early'}: {cause}, or the two clocks differ."
        )
    return text


def estimated_reference(figures: Figures) -> str:
    remark = "The reference is from one tube too, so its own depth is an estimate.\n"
    return remark * figures["is_reference_depth_estimated"]


def _positions(figures: Figures, errors_mm: dict[str, Floats]) -> Iterator[str]:
    yield pages.text("h2", "Position") + pages.table(tables.errors(figures)) + pages.text("p", _TERMS)
    yield pages.picture(plots.error_spread(errors_mm), "The spread of the errors")
    yield pages.table(tables.by_axis(figures))
