"""Tables, progress and JSON on the terminal."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def printable(text: object) -> str:
    """Text from a user's file, on one line and without control codes that a terminal would obey."""
    return "".join(letter if letter.isprintable() else " " for letter in str(text))


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(heading, overflow="fold") for heading in headings)
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*("" if cell is None else printable(cell) for cell in row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(printable(title), style="bold")
    console.print(table)


def with_progress(items: Sequence[Item], description: str) -> Iterator[Item]:
    """Shows a bar on standard error, if that is a terminal."""
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    yield from track(items, description, console=console, transient=True, disable=not console.is_terminal)
