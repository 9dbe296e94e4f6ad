"""Checks of the arguments that phantoms and edits share."""

import numpy as np
from numpy.typing import ArrayLike

from drrsim.arguments import MAX_SEED, Floats, finite, whole, within
from drrsim.errors import InputError
from drrsim.phantoms.mass import DIAMETER_LIMITS_MM


def generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(whole("seed", seed, 0, MAX_SEED))


def spacing_mm(value: ArrayLike) -> Floats:
    """One number or (x, y, z), as (x, y, z)."""
    spacing = finite("spacing_mm", value)
    if spacing.shape not in ((), (3,)):
        raise InputError(f"spacing_mm must be one number or (x, y, z), not of shape {spacing.shape}")
    return np.array([within("spacing_mm", step, 0.5, 10) for step in spacing * np.ones(3)])


def diameter_mm(name: str, value: float | None, default: float, spacing: Floats) -> float:
    """The diameter of a target that a grid of this spacing can hold."""
    diameter = default if value is None else within(name, value, *DIAMETER_LIMITS_MM)
    if diameter < 2 * spacing.max():
        raise InputError(f"a target of {diameter:g} mm needs a spacing_mm of {diameter / 2:g} or less")
    return diameter
