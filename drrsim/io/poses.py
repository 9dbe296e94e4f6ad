"""Rigid poses in a file."""

import json
from itertools import filterfalse
from pathlib import Path
from typing import Any

import numpy as np

from drrsim.arguments import Floats, finite
from drrsim.errors import InputError
from drrsim.io.paths import PathName, existing, reading
from drrsim.io.traces.tables import MAX_BYTES, TextTable, is_number

_KEY = "pose"


def read_poses(path: PathName) -> Floats:
    """`[P, 4, 4]` from NumPy's files, JSON, or a table with 4 or all 16 numbers on each line."""
    path = existing(path)
    with reading(path):
        numbers = finite(f"the pose in {path}", _numbers(path))
    is_table = numbers.ndim == 2 and numbers.shape[1] in (4, 16) and numbers.size % 16 == 0
    if not numbers.size or not (is_table or numbers.shape[1:] == (4, 4) or numbers.shape == (16,)):
        raise InputError(
            f"{path} must hold 4×4 matrices, or rows of 16 numbers, not an array {list(numbers.shape)}"
        )
    return numbers.reshape(-1, 4, 4)


def _numbers(path: Path) -> Any:
    match path.suffix.lower():
        case ".npy":
            return np.load(path)
        case ".npz":
            with np.load(path) as arrays:
                return _chosen(path, arrays)
        case ".json":
            if path.stat().st_size > MAX_BYTES:
                raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB")
            document = json.loads(path.read_bytes())
            return _chosen(path, document) if isinstance(document, dict) else document
        case ".tfm" | ".mat" | ".h5":
            raise InputError(f"{path} is not read as a pose; save the matrix as text, JSON or .npy")
    table = TextTable(path)
    if table.width not in (4, 16) or table.numeric[0]:
        raise InputError(f"{path} must have 4 or 16 numbers on each line, and nothing else")
    values, lines = table.read(table.numeric, strict=True)
    # A damaged first row passes for headings.
    damaged = [
        line for line, row in enumerate(table.preamble, 1) if 2 * sum(map(is_number, row)) > table.width
    ]
    for line in [*filterfalse(table.is_comment, damaged), *np.compress(np.isnan(values).any(axis=1), lines)][
        :1
    ]:
        raise InputError(f"{table.quote(line)} lacks a number")
    return values


def _chosen(path: Path, named: Any) -> Any:
    if "best_pose" in named and _KEY not in named:
        raise InputError(f"{path} is a match that was not found, so it holds no pose")
    if len(named) != 1 and _KEY not in named:
        raise InputError(f"{path} must hold one array, or one that is named {_KEY}")
    return named[_KEY if _KEY in named else next(iter(named))]
