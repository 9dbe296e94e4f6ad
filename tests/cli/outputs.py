"""Reading back what a command wrote."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image


def pngs(pattern):
    return np.stack([np.asarray(Image.open(path)) for path in sorted(Path().glob(pattern))])


def table(path):
    with Path(path).open(newline="") as file:
        rows = list(csv.DictReader(file))
    return {name: np.array([float(row[name]) for row in rows]) for name in rows[0]}


def names_here():
    return sorted(str(path) for path in Path().rglob("*"))
