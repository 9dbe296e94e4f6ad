"""A view as the tags of an RT Image, and back.

The receptor's tags are in the IEC gantry frame. A tube that is fixed in the room is reached by turning the
gantry and then pitching it.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydicom.dataset import Dataset

from drrsim.arguments import Floats, finite, positive
from drrsim.errors import InputError
from drrsim.geometry import Imager, Placement, Views
from drrsim.geometry.transforms import X, Y, Z, lps_from_table, rotation, table_tilt
from drrsim.io.dicom.plans import shortest_deg

_PLAIN_AXES = np.array([[1.0, 0, 0], [0, -1, 0]])
_ROUNDING = 1e-9
_REQUIRED = ("GantryAngle", "RadiationMachineSAD", "ImagePlanePixelSpacing")
_DECIMALS = 9
# As a share of the image's side. A position of 0, 0 or of the wrong sign reaches this.
_BESIDE = 0.499


@dataclass(frozen=True, eq=False)
class Shot:
    """`vectors` are an `Imager`'s for one tube. `angles_deg` are the gantry, couch, pitch and roll."""

    vectors: Floats
    angles_deg: Floats
    isocenter_mm: Floats | None

    def views(self, shape: tuple[int, int], patient: Placement | None, kv_offset_deg: float) -> Views:
        """The table is shifted so that the header's isocentre, and not the patient's, is the machine's."""
        shift_mm = np.zeros(3)
        if patient is not None and self.isocenter_mm is not None:
            on_table_mm = (self.isocenter_mm - patient.isocenter) @ lps_from_table(patient)[:3, :3]
            shift_mm -= (table_tilt(*self.angles_deg[2:]) @ on_table_mm).round(_DECIMALS)
        gantry_deg, couch_deg, pitch_deg, roll_deg = self.angles_deg
        imager = Imager(self.vectors[None], shape, (1,), on_gantry=True)
        return imager.views((gantry_deg + kv_offset_deg) % 360, couch_deg, pitch_deg, roll_deg, shift_mm)


def read_shots(path: Path, dataset: Dataset, count: int) -> list[Shot]:
    """One for each frame. Each item of the exposure sequence may give the angles from its own frame on."""
    shape = int(dataset.Rows), int(dataset.Columns)
    exposures = list(dataset.get("ExposureSequence") or ())
    by_frame = {
        int(item.get("ReferencedFrameNumber") or place): item for place, item in enumerate(exposures, 1)
    }
    shots: list[Shot] = []
    current = Dataset()
    for frame in range(1, count + 1):
        # Several exposures of a single frame are a double exposure, and the image's own tags hold.
        own = by_frame.get(frame, Dataset()) if count > 1 or "GantryAngle" not in dataset else Dataset()
        current.update({element.tag: element for element in own if not element.is_empty})
        shots.append(shots[-1] if shots and not own else _shot(_Tags(path, [current, dataset]), shape))
    return shots


@dataclass(frozen=True)
class _Tags:
    path: Path
    datasets: list[Dataset]

    def has(self, keyword: str) -> bool:
        return any(one.get(keyword) not in (None, "") for one in self.datasets)

    def numbers(self, keyword: str, default: Any) -> Floats:
        given = next(
            (one.get(keyword) for one in self.datasets if one.get(keyword) not in (None, "")), default
        )
        return finite(f"{keyword} in {self.path}", given, np.shape(default))


def _shot(tags: _Tags, shape: tuple[int, int]) -> Shot:
    lacking = [keyword for keyword in _REQUIRED if not tags.has(keyword)]
    if not tags.has("RTImageSID") and not tags.has("XRayImageReceptorTranslation"):
        lacking.append("RTImageSID")
    if lacking:
        raise InputError(f"{tags.path} does not give its geometry: it has no {' or '.join(lacking)}")
    sad_mm = positive(f"RadiationMachineSAD in {tags.path}", tags.numbers("RadiationMachineSAD", 0))
    origin_mm = tags.numbers("XRayImageReceptorTranslation", (0, 0, 0))
    # An image that is rescaled to the isocentre changes its SID, and may keep its panel's translation.
    sid_mm = positive(f"RTImageSID in {tags.path}", tags.numbers("RTImageSID", sad_mm - origin_mm[Z]))
    row_mm, column_mm = positive(
        f"ImagePlanePixelSpacing in {tags.path}", tags.numbers("ImagePlanePixelSpacing", (0, 0))
    )
    if tags.datasets[-1].get("RTImagePlane") == "NON_NORMAL" and not tags.has("RTImageOrientation"):
        raise InputError(f"{tags.path} says that its panel is tilted, but has no RTImageOrientation")
    axes = tags.numbers("RTImageOrientation", _PLAIN_AXES.ravel()).reshape(2, 3)
    if np.abs(np.linalg.norm(axes, axis=1) - 1).max() > 0.02 or abs(np.cross(*axes)[Z]) < 0.05:
        raise InputError(f"RTImageOrientation in {tags.path} is not two unit vectors across the beam")
    steps_mm = axes * [[column_mm], [row_mm]]
    to_center_mm = (np.subtract(shape[::-1], 1) / 2) @ steps_mm
    offset_mm = np.append(tags.numbers("RTImagePosition", -to_center_mm[:2]) + to_center_mm[:2], 0)
    if (
        np.abs(offset_mm[:2]) >= np.subtract(shape[::-1], 1) @ np.abs(steps_mm[:, :2]) * _BESIDE + _ROUNDING
    ).any():
        raise InputError(
            f"RTImagePosition in {tags.path} puts the receptor's own centre at the image's edge or beyond; "
            "it should be the top left pixel's place, with x negative and y positive"
        )

    turn = rotation(Z, tags.numbers("XRayImageReceptorAngle", 0))
    steps_mm, center_mm = steps_mm @ turn.T, origin_mm + turn @ offset_mm
    normal = np.cross(*steps_mm)
    center_mm[Z] = sad_mm - sid_mm - normal[:2] @ center_mm[:2] / normal[Z]
    vectors = (
        np.array([(0, 0, sad_mm), center_mm, *steps_mm]) @ rotation(X, tags.numbers("GantryPitchAngle", 0)).T
    )
    gantry, couch, eccentric, pitch, roll = (
        tags.numbers(f"{name}Angle", 0)
        for name in ("Gantry", "PatientSupport", "TableTopEccentric", "TableTopPitch", "TableTopRoll")
    )
    angles_deg = np.array([gantry, couch + eccentric, shortest_deg(pitch), shortest_deg(roll)])
    isocenter_mm = tags.numbers("IsocenterPosition", (0, 0, 0)) if tags.has("IsocenterPosition") else None
    return Shot(vectors, angles_deg.round(_DECIMALS), isocenter_mm)


def check_views(views: Views) -> None:
    if views.parallel:
        raise InputError("an RT Image has a point source, so it cannot describe a parallel beam")


def tags_of(view: Views, patient: Placement) -> dict[str, Any]:
    """Of one view. Lists and floats are still to be formatted as their tags demand."""
    vectors, pose = view.centered().vectors_in_room()[0], view.poses[0]
    source_mm = vectors[0]
    sad_mm = np.linalg.norm(source_mm)
    gantry_deg = np.degrees(np.arctan2(source_mm[X], source_mm[Z])).round(_DECIMALS) % 360
    nod_deg = -np.degrees(np.arcsin(source_mm[Y] / sad_mm))
    _, center_mm, *steps = vectors @ rotation(Y, gantry_deg) @ rotation(X, nod_deg)
    steps_mm = np.array(steps)
    pixel_mm, normal = np.linalg.norm(steps_mm, axis=1), np.cross(*steps_mm)
    if abs(normal[Z]) < 0.05 * np.linalg.norm(normal):
        raise InputError("an RT Image cannot describe a panel that lies along the line to the isocentre")
    axes, height_mm = steps_mm / pixel_mm[:, None], normal @ center_mm / normal[Z]
    turn_deg = np.degrees(np.arctan2(axes[0, Y], axes[0, X])).round(_DECIMALS) % 360
    is_plain = np.abs(axes @ rotation(Z, turn_deg) - _PLAIN_AXES).max() < _ROUNDING
    turn_deg *= is_plain
    corner_mm = -(np.subtract(view.shape[::-1], 1) / 2) @ steps_mm @ rotation(Z, turn_deg)
    tags = {
        "RTImagePlane": "NORMAL" if is_plain else "NON_NORMAL",
        "RadiationMachineSAD": sad_mm,
        "RTImageSID": sad_mm - height_mm,
        "XRayImageReceptorTranslation": [*center_mm[:2], height_mm],
        "XRayImageReceptorAngle": turn_deg,
        "ImagePlanePixelSpacing": pixel_mm[::-1],
        "RTImagePosition": corner_mm[:2],
        "GantryAngle": gantry_deg,
        "BeamLimitingDeviceAngle": 0.0,
        "PatientSupportAngle": pose["couch_deg"] % 360,
        "TableTopPitchAngle": pose["pitch_deg"],
        "TableTopRollAngle": pose["roll_deg"],
        "IsocenterPosition": view.isocenter_mm(patient)[0],
        "PatientPosition": patient.position,
    }
    if abs(nod_deg) > _ROUNDING:
        tags["GantryPitchAngle"] = nod_deg
    if not is_plain:
        tags["RTImageOrientation"] = axes.ravel()
    return tags
