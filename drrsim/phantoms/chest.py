"""The thorax phantom, assembled from its parts."""

from numpy.typing import ArrayLike

from drrsim.anatomy import Patient
from drrsim.anatomy.patient import AIR_HU
from drrsim.phantoms import checks
from drrsim.phantoms.canvas import Canvas
from drrsim.phantoms.habitus import SIDES, Habitus
from drrsim.phantoms.lungs import Lung, tumor
from drrsim.phantoms.mass import TUMOR_HU, USUAL_DIAMETERS_MM
from drrsim.phantoms.organs import BLOOD_HU, airways, mediastinum, paint_abdomen, paint_body, scan_bounds_mm
from drrsim.phantoms.skeleton import paint_skeleton


def thorax(
    seed: int = 0, *, spacing_mm: ArrayLike = (1.25, 1.25, 2.0), tumor_diameter_mm: float | None = None
) -> Patient:
    """A synthetic CT from the neck to the upper abdomen, arms raised, with a lung tumour as the target.

    Each `seed` is another patient, and the same patient at any `spacing_mm`, which is one number or
    (x, y, z), from 0.5 to 10. `tumor_diameter_mm`, from 4 to 60, is that of a sphere of the tumour's volume.
    By default the seed draws it from 20 to 35.
    """
    # With a stream to itself, the tumour can change while the rest of the patient stays the same.
    rng, tumor_rng = checks.generator(seed).spawn(2)
    spacing = checks.spacing_mm(spacing_mm)
    drawn_mm = tumor_rng.uniform(*USUAL_DIAMETERS_MM)
    diameter_mm = checks.diameter_mm("tumor_diameter_mm", tumor_diameter_mm, drawn_mm, spacing)

    habitus = Habitus(rng)
    organs, bronchial_tree = mediastinum(habitus), airways()
    neighbours = [piece for shape, _ in organs for piece in shape] + bronchial_tree
    lungs = [Lung(habitus, side, neighbours, rng) for side in SIDES]

    ct, mask = (Canvas(*scan_bounds_mm(habitus), spacing, habitus.scale, fill) for fill in (AIR_HU, 0))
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
    ct.paint(mass, TUMOR_HU)
    mask.paint(mass, 1)
    return Patient(ct.rounded(), mask.volume(mask.values))
