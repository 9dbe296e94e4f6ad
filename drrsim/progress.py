"""How long work reports on itself, without knowing who listens."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

Progress = Callable[[Sequence[Any], str], Iterable[Any]]
"""Called with the items of a slow loop and a description, as `tqdm` and `rich.progress.track` are."""


def unreported(steps: Sequence[Any], description: str) -> Iterable[Any]:
    return steps
