"""Which pictures of a folder are one sequence, and in what order."""

import re
from pathlib import Path

import numpy as np

from drrsim.errors import InputError
from drrsim.io.paths import natural_key
from drrsim.io.phase_names import grouped

_DIGITS = re.compile(r"\d+")
_NUMBER = re.compile(r"(?:(?<![^\W_])-)?\d+(?:\.\d+)?")
# Windows numbers copies from the second on.
_COPY = re.compile(r" \(\d+\)$")
_MOST_TUBES, _KINDS_SHOWN = 4, 6


def one_sequence(name: str, pictures: list[Path]) -> list[Path]:
    """A lone picture of another name, such as a preview, is no frame."""
    kinds = grouped(
        pictures, lambda file: (_NUMBER.sub("*", _COPY.sub("", file.stem)) + file.suffix).casefold()
    )
    kinds = [kind for kind in kinds if len(kind) > 1] or kinds
    patterns = [_NUMBER.sub("*", kind[0].name) for kind in kinds] if kinds[1:] else _tube_patterns(kinds[0])
    if patterns:
        listed = ", ".join(f"'{pictures[0].with_name(pattern)}'" for pattern in patterns[:_KINDS_SHOWN])
        raise InputError(f"{name} holds {len(patterns)} sets of pictures; name one, in quotes: {listed}")
    return in_order(kinds[0])


def in_order(pictures: list[Path]) -> list[Path]:
    """2 comes before 10, and 0.25 before 0.5, unless what follows the point is a count."""
    counted = sorted(pictures, key=lambda file: natural_key(str(file.with_suffix("")).casefold()))
    numbers = frame_numbers(counted)
    if numbers is not None and (np.diff(numbers) == 1).all():
        return counted
    return sorted(counted, key=lambda file: [abs(float(text)) for text in _NUMBER.findall(str(file))])


def frame_numbers(files: list[Path]) -> list[int] | None:
    """The first number in their names that rises from each to the next."""
    rows = [[*map(int, _DIGITS.findall(file.stem))] for file in files]
    columns = zip(*rows, strict=True) if len({*map(len, rows)}) == 1 else ()
    return next(([*one] for one in columns if all(map(int.__lt__, one, one[1:]))), None)


def _tube_patterns(files: list[Path]) -> list[str]:
    """Where one number takes a few values, and the same frames come again under each."""
    parts = [re.split(r"(\d+)", file.name) for file in files]
    for place in range(1, len(parts[0]), 2) if len({*map(len, parts)}) == 1 else ():
        tubes = sorted({one[place] for one in parts})
        others = {(*one[:place], *one[place + 1 :]) for one in parts}
        if 1 < len(tubes) <= min(_MOST_TUBES, len(others)) and len(others) <= 0.6 * len(files):
            blanked = [_DIGITS.sub("*", part) for part in parts[0]]
            return ["".join([*blanked[:place], tube, *blanked[place + 1 :]]) for tube in tubes]
    return []
