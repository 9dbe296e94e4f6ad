"""`drrsim check` and `drrsim bench`."""

from dataclasses import asdict
from typing import Annotated

import typer

from drrsim.cli import opening, options
from drrsim.cli.display import print_json, print_table, with_progress


def check(as_json: options.AsJson = False) -> None:
    """Hold every backend on this machine against the float64 reference.

    Example: drrsim check
    """
    from drrsim.bench.accuracy import Examination
    from drrsim.engine.backends import survey_backends

    backends, absent = survey_backends()
    examination = Examination()
    findings = [list(examination.run(backend)) for backend in with_progress(backends, "Checking")]
    passed = all(one.passed for row in findings for one in row)
    if as_json:
        checks = [{**asdict(one), "passed": one.passed} for row in findings for one in row]
        print_json({"passed": passed, "checks": checks, "absent": absent})
    else:
        rows = [
            [row[0].backend, *(f"{one.error:.1e}{'' if one.passed else ' FAILS'}" for one in row)]
            for row in findings
        ]
        bounds = ["bound", *(f"{one.bound:.1e}" for one in findings[0])]
        print_table("Relative error", ["Backend", *(one.quantity for one in findings[0])], [*rows, bounds])
        for reason in absent:
            print(f"Not checked: {reason}.")
        print("All checks passed." if passed else "Some checks failed.")
    if not passed:
        raise typer.Exit(1)


def bench(
    patient: options.PatientPath = "phantom",
    target: options.Target = None,
    series: options.Series = None,
    label: options.Label = None,
    isocenter: options.Isocenter = None,
    position: options.Position = None,
    size: Annotated[int, typer.Option(min=8, help="The images' side in pixels.")] = 256,
    rounds: Annotated[int, typer.Option(min=1, help="How often each side is timed.")] = 3,
    backend: options.BackendName = "auto",
    device: options.Device = None,
    threads: options.Threads = None,
    as_json: options.AsJson = False,
) -> None:
    """Time this machine, beside the peers that are installed.

    Example: drrsim bench ct-folder/ --target GTV
    """
    from drrsim.bench.comparisons import Arena
    from drrsim.bench.timing import decide
    from drrsim.engine.backends import select_backend

    chosen_backend = select_backend(backend, device, threads)
    subject = opening.open_patient(patient, target, series, label, isocenter, position, still=True)
    contests = list(Arena(subject, chosen_backend, size).contests())
    results = [decide(work, set_up(), rounds) for work, set_up in with_progress(contests, "Timing")]
    setting = {"backend": chosen_backend.describe(), "ct": repr(subject.ct), "size": size}
    if as_json:
        print_json({**setting, "results": [asdict(result) for result in results]})
        return
    print_table(
        "{ct}, {size}×{size} pixels, {backend}".format(**setting),
        results[0].HEADINGS,
        [one.cells() for one in results],
    )
    if any(result.peer is None for result in results):
        print("The extra 'bench' installs RTK and Plastimatch; nanodrr is the peer on a GPU.")
