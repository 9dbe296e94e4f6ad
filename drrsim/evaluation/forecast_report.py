"""The tables and pages of forecasts, and of the forecasting paper's comparisons."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from drrsim.evaluation import pages, plots
from drrsim.evaluation.errors import Figures
from drrsim.evaluation.findings import Findings
from drrsim.evaluation.report import RMS_TERMS
from drrsim.evaluation.tables import RMS, Table, counted, table_of
from drrsim.io.output.axes import AXES

_MOST_PLOTTED, _PLOTTED_S = 8, 60
# With fewer, Wilcoxon's p cannot reach 0.05.
_FEWEST_PAIRS = 6
_HOLD = "hold, true positions"


def circumstances(figures: Figures) -> str:
    day, count = figures["day"], len(figures["recordings"])
    which = (
        "The test day is a second scan."
        if day["is_second_scan"]
        else f"There is no second scan, so the test day is the planning scan with its baseline moved by "
        f"{np.linalg.norm(day['baseline_mm']):.1f} mm, its amplitude times {day['amplitude_scale']:.2f} "
        "(unless a trace of three axes has its own), and other breathing."
    )
    noise = f"the {day['degradation']} degradation" if day["degradation"] else "no noise"
    tuned = (
        f", and it is fine-tuned on {counted(figures['shots'], 'earlier shot')}" if figures["shots"] else ""
    )
    return (
        f"Measured on simulated frames with {noise}, over {count} {day['breathing']} "
        f"recording{'s' * (count > 1)} that training did not see. The test patient is {_patient(figures)}. "
        f"The {figures['network']} network has "
        f"{'' if day['is_trained_patient'] else 'not '}been trained on this patient{tuned}. {which}"
    )


def _patient(figures: Figures) -> str:
    """Never by a path, which may hold a name: a report may be shared with its run."""
    patient = figures["patient"]
    name = patient["phantom"] or f"the scan whose voxels' SHA-256 begins {patient['voxels_sha256'][:8]}"
    if patient["number"] is None:
        return str(name)
    return f"{name}, number {patient['number']} of those given to drrsim train, counting from 0"


def interval(figures: Figures) -> str:
    found = figures["interval"]
    if not found["frames"]:
        return "There is no interval: no held-out frames of this patient have calibrated one."
    return (
        f"The {found['level']:.0%} interval at {figures['ahead_ms'][-1]:g} ms has a median radius of "
        f"{found['median_radius_mm']:.1f} mm, and held {found['covered_share']:.1%} of the positions."
    )


def by_horizon(figures: Figures) -> Table:
    rows = {
        name: {f"{step}": one.get("rms_mm") for step, one in enumerate(method["by_step"])} | method
        for name, method in figures["methods"].items()
    }
    columns = {f"{ahead_ms:g} ms": f"{step}" for step, ahead_ms in enumerate(figures["ahead_ms"])}
    return table_of("RMS per axis by horizon, in mm", rows, columns | {"pooled": "pooled.rms_mm"})


def at_last_step(figures: Figures) -> Table:
    columns = {"given": "found_share", **RMS, **{f"RMS {axis}": f"rms_by_axis_mm.{axis}" for axis in AXES}}
    columns |= {"95th": "euclidean_p95_mm", "beyond 3 mm": "beyond_3_mm_share"}
    rows = {name: method["last_step"] for name, method in figures["methods"].items()}
    return table_of(f"{figures['ahead_ms'][-1]:g} ms ahead, in mm", rows, columns)


def by_recording(figures: Figures) -> Table:
    rows = {
        name: {
            f"{number}": one["methods"][name]["last_step"].get("rms_mm")
            for number, one in enumerate(figures["recordings"], 1)
        }
        for name in figures["methods"]
    }
    return table_of(
        "RMS per axis at the last step, by recording, in mm",
        rows,
        {key: key for key in next(iter(rows.values()))},
    )


def study_table(figures: Figures, study: str) -> Table:
    columns = {"RMS per axis": "rms_mm", "SD": "sd_mm", "change from first row": "difference_mm"}
    rows = figures["studies"][study] | {_HOLD: {"rms_mm": figures["hold_rms_mm"][study]}}
    return table_of(f"{study.capitalize()}, in mm", rows, columns | {"p": "p", "pairs": "pairs"})


def method_of_studies(figures: Figures) -> str:
    day = "a second scan" if figures["has_second_scans"] else "a day with another baseline and amplitude"
    tested, pairs = figures["tested_patients"], figures["tested_patients"] * figures["seeds"]
    who = "one is left out as the test" if tested == 1 else f"{tested} are left out in turn as the test"
    return (
        f"Measured on simulated frames. Of {figures['patients']} patients, {who}, with "
        f"{counted(figures['seeds'], 'seed')} and {counted(figures['steps'], 'step')} for each training. "
        f"Errors are RMS per axis (the 3D RMS divided by √3), pooled over the steps ahead, on "
        f"{figures['breathing']} breathing of {day}. p is Wilcoxon's against the first row, over pairs of a "
        "patient and a seed, with no correction for the number of comparisons."
    ) + (
        f" With {counted(pairs, 'pair')}, p cannot fall below {2 / 2**pairs:g}."
        if pairs < _FEWEST_PAIRS
        else ""
    )


def of_forecasts(findings: Findings) -> Iterator[str]:
    figures = findings.figures
    yield pages.text("h1", f"Forecasts of {figures['network']}") + pages.text("p", circumstances(figures))
    yield pages.table(by_horizon(figures)) + pages.picture(_horizons(figures), "Error against the horizon")
    yield pages.text(
        "p",
        f"{RMS_TERMS} Pooled is over the steps ahead. The two simple predictors are given the "
        "true positions, and the constant is each recording's true mean. The first quarter of a recording is "
        "not scored, up to 30 s, and nor are frames that fine-tuning may have seen.",
    )
    yield pages.table(at_last_step(figures)) + pages.text("p", interval(figures))
    yield pages.text("h2", "Recordings") + pages.table(by_recording(figures))
    for number, one in enumerate(findings.trajectories[:_MOST_PLOTTED], 1):
        shown = one.times_s > one.times_s[-1] - _PLOTTED_S
        curves_mm = {name: curve_mm[shown] for name, curve_mm in one.estimates_mm.items()}
        title = f"The end of recording {number}, as forecast {figures['ahead_ms'][-1]:g} ms before"
        yield pages.text("h3", title) + pages.picture(
            plots.trajectory(one.times_s[shown], curves_mm, one.truth_mm[shown]), title
        )


def of_studies(findings: Findings) -> Iterator[str]:
    figures = findings.figures
    yield pages.text("h1", "Comparisons of forecasters") + pages.text("p", method_of_studies(figures))
    for study, arms in figures["studies"].items():
        yield pages.table(study_table(figures, study))
        if study in figures["remarks"]:
            yield pages.text("p", figures["remarks"][study])
        yield pages.picture(_arms(arms, figures["hold_rms_mm"][study]), f"The errors of the study {study}")


def _arms(arms: Figures, hold_mm: float) -> Figure:
    figure = Figure((9, 1 + 0.3 * len(arms)), layout="constrained")
    axes, each_mm = figure.subplots(), np.array([arm["each_mm"] for arm in arms.values()])
    rows = np.arange(len(arms))
    axes.barh(rows, each_mm.mean(axis=1), 0.6, color=plots.COLOURS["forecast"], alpha=0.4, label="mean")
    axes.plot(each_mm.ravel(), rows.repeat(each_mm.shape[1]), "k.", label="one patient and seed")
    axes.axvline(hold_mm, color=plots.COLOURS[_HOLD], linestyle="--", label=_HOLD)
    axes.set(xlabel="RMS per axis, mm", yticks=rows, yticklabels=[*arms], ylim=(len(arms) - 0.5, -0.5))
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def _horizons(figures: Figures) -> Figure:
    figure = Figure((9, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, method in figures["methods"].items():
        errors_mm = [one.get("rms_mm", np.nan) for one in method["by_step"]]
        # The two constants can be all but equal.
        style = "x:" if name == "constant mean" else "o-"
        axes.plot(figures["ahead_ms"], errors_mm, style, color=plots.COLOURS[name], label=name)
    axes.set(xlabel="ms ahead", ylabel="RMS per axis, mm", ylim=(0, None))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    return figure
