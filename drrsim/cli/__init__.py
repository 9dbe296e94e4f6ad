"""The `drrsim` command. Each command imports the engine only when it runs, which keeps `--help` quick."""

import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer

import drrsim
from drrsim import errors
from drrsim.cli import (
    bench,
    calibrate,
    check,
    compare,
    demo,
    evaluate,
    export,
    finetune,
    generate,
    inspect,
    marker,
    motion,
    recipe,
    register,
    render,
    simulate,
    track,
    train,
)
from drrsim.cli.display import printable, stderr_discarded, with_flags
from drrsim.errors import DrrsimError, Notice, note_what_is_kept

# True also of a job that resumes, when it is stopped before it has opened its folder.
_DISCARDED = "Half-written files are discarded, and all that was saved before is kept."


@contextmanager
def _explained_stops() -> Iterator[None]:
    """Says what Ctrl-C, SIGTERM or a full disk leaves. Typer would swallow Ctrl-C before `main` saw it."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, OSError) as error:
        if not hasattr(error, "__notes__"):
            note_what_is_kept(error, _DISCARDED, "to finish")
        if not isinstance(error, OSError):
            print(f"stopped: {printable(' '.join(error.__notes__))}", file=sys.stderr)
        raise


app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (
    demo.demo,
    inspect.inspect,
    render.render,
    motion.motion,
    simulate.simulate,
    recipe.recipe,
    generate.generate,
    calibrate.calibrate,
    train.train,
    finetune.finetune,
    register.register,
    track.track,
    marker.marker,
    evaluate.evaluate,
    compare.compare,
    export.export,
    check.check,
    bench.bench,
):
    app.command()(_explained_stops()(command))


@app.callback(invoke_without_command=True)
def overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Radiographs, tumour labels and fluoroscopy from a CT.

    Example: drrsim render ct-folder/ --target GTV --gantry 0:360:10 -o out/
    """
    if version or context.invoked_subcommand is None:
        print(f"drrsim {drrsim.__version__}" if version else context.get_help())
        raise typer.Exit


def run_program() -> None:
    """`main`, with the settings that belong to a whole process."""
    # A scheduler's SIGTERM then unwinds like Ctrl-C, which removes unfinished output.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    errors.around_native_call = stderr_discarded
    sys.exit(main())


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status. Whatever the user can mend is reported in one line."""
    arguments = sys.argv[1:] if arguments is None else arguments

    def worded(message: object) -> str:
        command = typer.main.get_group(app).commands.get(arguments[0])
        parameters = command.params if command else []
        flags = [flag for one in parameters for flag in (*one.opts, *one.secondary_opts)]
        return printable(with_flags(str(message), flags))

    try:
        with _plain_notices(worded):
            return app(arguments, prog_name="drrsim", standalone_mode=False) or 0
    except typer.TyperException as error:
        cause, status = error.format_message(), error.exit_code
    except (DrrsimError, OSError, MemoryError) as error:
        cause, status = ". ".join([str(error) or "out of memory", *getattr(error, "__notes__", ())]), 1
    print(f"error: {worded(cause)}", file=sys.stderr)
    return status


@contextmanager
def _plain_notices(worded: Callable[[object], str]) -> Iterator[None]:
    """Each once, and without the place in the code."""
    usual, shown = warnings.showwarning, set[str]()

    def show(message: Warning | str, category: type[Warning], *rest: Any, **options: Any) -> None:
        if category is not Notice:
            usual(message, category, *rest, **options)
        elif str(message) not in shown:
            shown.add(str(message))
            print(f"note: {worded(message)}", file=sys.stderr)

    with warnings.catch_warnings(action="always", category=Notice):
        warnings.showwarning = show
        yield
