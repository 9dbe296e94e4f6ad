"""Learning curves, as a table and as a picture."""

from pathlib import Path

import numpy as np

from drrsim.io.output.encoding import write_rows
from drrsim.tracking.run import CURVES, CURVES_PICTURE

Point = dict[str, float]
"""One validation: `step`, `minutes`, `learning_rate`, `training_loss`, then `loss` and the scores."""

_FACTS = ("step", "minutes", "learning_rate", "training_loss")


def scores_in(point: Point) -> Point:
    return {name: value for name, value in point.items() if name not in _FACTS}


def write_curves(points: list[Point], folder: Path) -> None:
    with (folder / CURVES).open("w", newline="") as table:
        write_rows(table, {name: np.array([point[name] for point in points]) for name in points[0]})


def draw_curves(points: list[Point], folder: Path) -> None:
    from matplotlib.figure import Figure

    names, steps = list(scores_in(points[0])), [point["step"] for point in points]
    figure = Figure((3.6 * len(names), 3), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        axes.plot(steps, [point[name] for point in points], ".-", label="validation")
        axes.set(xlabel="step", title=name, yscale="log" if name == "error_mm" else "linear")
        axes.grid(alpha=0.3, which="both")
    figure.axes[0].plot(steps, [point["training_loss"] for point in points], label="training")
    figure.axes[0].legend()
    figure.savefig(folder / CURVES_PICTURE)
