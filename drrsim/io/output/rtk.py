"""A projection stack and its geometry, for the Reconstruction Toolkit.

Its frame is the table's, so the patient's long axis is its axis of rotation. Its detector's second axis
points up, so a stack's rows run the other way than an image's.
"""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from drrsim.arguments import Floats
from drrsim.errors import InputError
from drrsim.geometry import Views
from drrsim.geometry.transforms import X, Y, Z, rotation
from drrsim.io.output.stack import write_itk_stack

STACK_NAME, GEOMETRY_NAME = "projections.mha", "geometry.xml"
_TOLERANCE = 1e-6
_DECIMALS = 9


def check_views(views: Views) -> None:
    steps_mm = views.vectors[:, 2:]
    products = steps_mm @ steps_mm.transpose(0, 2, 1)
    if np.abs(products - np.diag(products[0].diagonal())).max() > _TOLERANCE * products[0].max():
        raise InputError("RTK takes rectangular pixels of one size in all views")
    beams = views.vectors[:, 1] - views.vectors[:, 0]
    if views.parallel and np.abs(steps_mm @ beams[..., None]).max() > _TOLERANCE * np.abs(beams).max():
        raise InputError("RTK takes a parallel beam only at right angles to its panel")


def save(line_integrals: NDArray[Any], views: Views, folder: Path) -> None:
    views = views.centered()
    write_itk_stack(line_integrals[:, ::-1].astype(np.float32, copy=False), views, folder / STACK_NAME)
    _write_geometry(views, folder / GEOMETRY_NAME)


def _write_geometry(views: Views, path: Path) -> None:
    root = ElementTree.Element("RTKThreeDCircularGeometry", version="3")
    for vectors in views.vectors:
        projection = ElementTree.SubElement(root, "Projection")
        for name, value in _parameters(vectors, views.parallel).items():
            rows = (" ".join(f"{number + 0:.15g}" for number in row) for row in np.atleast_2d(value))
            ElementTree.SubElement(projection, name).text = "  ".join(rows)
    ElementTree.indent(root)
    text = ElementTree.tostring(root, "unicode")
    path.write_text(f'<?xml version="1.0"?>\n<!DOCTYPE RTKGEOMETRY>\n{text}\n')


def _parameters(vectors: Floats, is_parallel: bool) -> dict[str, float | Floats]:
    right, down = vectors[2:] / np.linalg.norm(vectors[2:], axis=1, keepdims=True)
    normal = np.cross(down, right)
    # The columns of Ry(gantry) · Rx(out of plane) · Rz(in plane) are the panel's axes.
    gantry_deg = np.degrees(np.arctan2(normal[X], normal[Z])).round(_DECIMALS) % 360
    out_of_plane_deg = (
        np.degrees(np.arctan2(-normal[Y], np.hypot(normal[X], normal[Z]))).round(_DECIMALS) % 360
    )
    turned = rotation(Y, gantry_deg) @ rotation(X, out_of_plane_deg)
    in_plane_deg = np.degrees(np.arctan2(*(right @ turned)[1::-1])).round(_DECIMALS) % 360
    turned = turned @ rotation(Z, in_plane_deg)
    source_mm, center_mm = (vectors[:2] @ turned).round(_DECIMALS)
    distance_mm = 0 if is_parallel else source_mm[Z] - center_mm[Z]
    if is_parallel:
        matrix = np.array([[1, 0, 0, -center_mm[X]], [0, 1, 0, -center_mm[Y]], [0, 0, 0, 1]])
    else:
        onto_panel = np.diag([-distance_mm, -distance_mm, 1])
        onto_panel[:2, 2] = (source_mm - center_mm)[:2]
        matrix = onto_panel @ np.column_stack([np.eye(3), -source_mm])
    matrix[:, :3] = matrix[:, :3] @ turned.T
    return {
        "GantryAngle": gantry_deg,
        "OutOfPlaneAngle": out_of_plane_deg,
        "InPlaneAngle": in_plane_deg,
        "SourceToIsocenterDistance": source_mm[Z],
        "SourceToDetectorDistance": distance_mm,
        "SourceOffsetX": source_mm[X] * (not is_parallel),
        "SourceOffsetY": source_mm[Y] * (not is_parallel),
        "ProjectionOffsetX": center_mm[X],
        "ProjectionOffsetY": center_mm[Y],
        "Matrix": matrix,
    }
