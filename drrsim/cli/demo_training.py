"""`drrsim demo --train`: the commands that lead from a patient to a report, one after another."""

import json
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

from drrsim.cli import evaluation, simulation, tracking, training
from drrsim.cli.display import print_json, printable

# The rest takes about a minute on two cores.
_TRAINING_MINUTES = 3
_TEST_PAIRS = 200


def train_and_report(
    folder: Path, minutes: float | None, backend: str, overwrite: bool, as_json: bool
) -> None:
    from drrsim.io.output.staging import locked
    from drrsim.io.paths import new_file

    started_s, run, sequence = time.perf_counter(), folder / "run", folder / "sequence"
    table, page = new_file(folder / "track.csv", (".csv",), overwrite), folder / "report.html"
    evaluation.report_path(page, overwrite)

    def figures_of(command: Any, *arguments: Any, **options: Any) -> dict[str, Any]:
        with redirect_stdout(output := StringIO()):
            command(*arguments, **options, overwrite=overwrite, as_json=True)
        return json.loads(output.getvalue())

    minutes = _TRAINING_MINUTES if minutes is None else minutes
    with locked(folder):
        trained = figures_of(training.train, "tracker", ["phantom"], run, minutes=minutes, backend=backend)
        scene = {"duration": 8, "signal": "irregular", "degrade": "synctrax"}
        figures_of(simulation.simulate, "phantom", sequence, **scene, backend=backend)
        tracked = figures_of(tracking.track, run, [str(sequence)], table)
        pairs = max(round(_TEST_PAIRS * min(minutes / _TRAINING_MINUTES, 1)), 8)
        tested = figures_of(
            evaluation.evaluate, run, output=page, samples=pairs, sequences=1, backend=backend
        )
    seconds = time.perf_counter() - started_s
    if as_json:
        print_json({"training": trained, "tracking": tracked, "evaluation": tested, "seconds": seconds})
        return
    evaluation.show(tested)
    print(f"Trained and tested a tracker in {seconds / 60:.1f} min. Look at:")
    for file, what in (
        (page, "The report. Open it in a browser."),
        (tracked["animation"], "The tracker at work on 8 s of noisy fluoroscopy."),
        (run, "The run, for drrsim track, drrsim export and drrsim.Tracker.load."),
    ):
        print(f"  {printable(file)}\n      {what}")
