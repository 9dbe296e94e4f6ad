"""The thorax phantom, assembled from its parts."""

import numpy as np
from numpy.typing import ArrayLike

from drrsim.anatomy import Patient
from drrsim.anatomy.patient import AIR_HU
from drrsim.arguments import Floats, finite, whole
from drrsim.errors import InputError
from drrsim.phantoms.canvas import Canvas
from drrsim.phantoms.habitus import SIDES, Habitus
from drrsim.phantoms.lungs import Lung, tumor
from drrsim.phantoms.organs import BLOOD_HU, airways, mediastinum, paint_abdomen, paint_body
from drrsim.phantoms.skeleton import paint_skeleton

_LOW_MM, _HIGH_MM = np.array([-234.0, -134, -350]), np.array([234.0, 146, 55])
_SPACING_RANGE_MM = (0.5, 10.0)
_DIAMETER_RANGE_MM = (4.0, 60.0)
_TUMOR_HU = 35


def thorax(
    seed: int = 0, *, spacing_mm: ArrayLike = (1.25, 1.25, 2.0), tumor_diameter_mm: float | None = None
) -> Patient:
    """A synthetic CT from the neck to the upper abdomen, arms raised, with a lung tumour as the target.

    Each `seed` is another patient, and the same patient at any `spacing_mm`, which is one number or
    (x, y, z), from 0.5 to 10. `tumor_diameter_mm`, from 4 to 60, is that of a sphere of the tumour's volume.
    By default the seed draws it from 20 to 35.
    """
    # With a stream to itself, the tumour can change while the rest of the patient stays the same.
    rng, tumor_rng = np.random.default_rng(whole("seed", seed, 0, 2**64 - 1)).spawn(2)
    spacing = _within("spacing_mm", spacing_mm, _SPACING_RANGE_MM)
    if spacing.shape not in ((), (3,)):
        raise InputError(f"spacing_mm must be one number or (x, y, z), not of shape {spacing.shape}")
    diameter_mm = tumor_rng.uniform(20, 35)
    if tumor_diameter_mm is not None:
        diameter_mm = float(_within("tumor_diameter_mm", tumor_diameter_mm, _DIAMETER_RANGE_MM, ()))
    if diameter_mm < 2 * spacing.max():
        raise InputError(f"a tumour of {diameter_mm:g} mm needs a spacing_mm of {diameter_mm / 2:g} or less")

    habitus = Habitus(rng)
    organs, bronchial_tree = mediastinum(habitus), airways()
    neighbours = [piece for shape, _ in organs for piece in shape] + bronchial_tree
    lungs = [Lung(habitus, side, neighbours, rng) for side in SIDES]

    ct, mask = (Canvas(_LOW_MM, _HIGH_MM, spacing * np.ones(3), habitus.scale, fill) for fill in (AIR_HU, 0))
    paint_body(ct, habitus)
    paint_abdomen(ct, habitus, rng)
    for lung in lungs:
        ct.paint(lung.shape, habitus.lung_hu)
        ct.paint_threads(lung.vessels_mm(rng), BLOOD_HU)
    for shape, hu in organs:
        ct.paint(shape, hu)
    ct.paint(bronchial_tree, AIR_HU, rind=(1.5, BLOOD_HU))
    paint_skeleton(ct, habitus)
    mass = tumor(lungs, diameter_mm, habitus.scale, tumor_rng)
    ct.paint(mass, _TUMOR_HU)
    mask.paint(mass, 1)
    return Patient(ct.volume(np.rint(ct.values, out=ct.values).astype(np.int16)), mask.volume(mask.values))


def _within(
    name: str, value: ArrayLike, limits: tuple[float, float], shape: tuple[int, ...] | None = None
) -> Floats:
    array = finite(name, value, shape)
    if ((array < limits[0]) | (array > limits[1])).any():
        raise InputError(f"{name} must be from {limits[0]:g} to {limits[1]:g}, not {value!r}")
    return array
