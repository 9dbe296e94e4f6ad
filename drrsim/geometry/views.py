"""A batch of posed sources and detectors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from drrsim.arguments import Floats, finite, positive, whole
from drrsim.errors import InputError
from drrsim.geometry.transforms import (
    PatientMatrices,
    Placement,
    Setup,
    Y,
    Z,
    lps_from_table,
    rigid_poses,
    rotation,
    table_angles_deg,
    table_tilt,
)

ANGLES = ("gantry_deg", "couch_deg", "pitch_deg", "roll_deg")
POSE = np.dtype([("tube", np.int64), *((name, np.float64) for name in ANGLES), ("shift_mm", np.float64, 3)])

# Rays that cross at less than this leave the depth undetermined.
MIN_STEREO_ANGLE_DEG = 1.0

MAX_PANEL_PX = 16_384
# Keeps every coordinate well inside what the kernels' float32 can resolve.
MAX_DISTANCE_MM = 1e6
# In pixels across the image: enough for matrices that were stored as float32.
_SAME_CAMERA_PX = 0.05


def image_shape(shape: Any, most: tuple[int, int] = (MAX_PANEL_PX, MAX_PANEL_PX)) -> tuple[int, int]:
    try:
        rows, columns = shape
    except (TypeError, ValueError):
        raise InputError(f"shape must be (rows, columns), not {shape!r}") from None
    return whole("rows", rows, 1, most[0]), whole("columns", columns, 1, most[1])


def check_reach(name: str, lengths_mm: Floats) -> None:
    if (np.abs(lengths_mm) > MAX_DISTANCE_MM).any():
        raise InputError(f"{name} reaches more than {MAX_DISTANCE_MM:,.0f} mm from the isocentre")


def on_table(vectors: Floats, gantry_deg: ArrayLike, poses: NDArray[np.void]) -> Floats:
    """Vectors `[..., 4, 3]` of the fixed frame, turned with the gantry, in the table frame of `poses`."""
    # Vectors are rows, so multiplying by a rotation on the right undoes it.
    vectors = vectors @ (rotation(Y, np.negative(gantry_deg)) @ rotation(Z, poses["couch_deg"]))
    vectors[..., :2, :] -= poses["shift_mm"][..., None, :]
    return vectors @ table_tilt(poses["pitch_deg"], poses["roll_deg"])


@dataclass(frozen=True, eq=False)
class Views:
    """N poses of a source and a panel, all with one image size. `Imager.views` makes them.

    Views do not depend on a patient. An index, a slice, a list of indices or a boolean mask takes some of
    them, always as `Views`. Pixels are (column, row), with their centres at whole numbers. Images are
    seen from the source, but a C-arm's and a chest stand's from the panel. Wherever a method takes a
    `patient`, a `drrsim.geometry.Setup` serves too.

    Attributes:
        vectors: `[N, 4, 3]` in mm: the source, the panel's centre, and the steps to the next column and the
            next row. They are in the table frame, which is the fixed frame carried along with the table.
        poses: `[N]` records of `tube`, `gantry_deg`, `couch_deg`, `pitch_deg`, `roll_deg` and `shift_mm`.
        parallel: Whether every ray runs as the one from the source to the panel's centre does.
        field_radius_px: The radius of a circular field of view about `center_px`, or None.
        shape: The images' (rows, columns).
        center_px: Where the panel's centre falls in the image, as (column, row). Only a crop moves it.
        position: How every patient is placed for these views, such as "HFS", or None for as scanned.

    Example:
        >>> views = drrsim.Imager.linac().views(gantry=range(0, 360, 10))
        >>> views[:4].crop(64, 64, (128, 96)).shifted((0, 0, 5)).turned(couch_deg=10)
        Views(4 of 128×96 pixels, cone beam)
    """

    vectors: Floats
    poses: NDArray[np.void]
    parallel: bool
    field_radius_px: float | None
    shape: tuple[int, int]
    center_px: tuple[float, float]
    position: str | None = None

    @classmethod
    def joined(cls, parts: Sequence["Views"]) -> "Views":
        """Put batches of views one after another.

        Args:
            parts: Views with the same image size, crop, kind of beam and field of view.

        Returns:
            All the views, in order.
        """
        kinds = {(one.shape, one.center_px, one.parallel, one.field_radius_px, one.position) for one in parts}
        if len(kinds) != 1:
            raise InputError(
                "views can be joined only if they share their size, beam and field, and position"
            )
        vectors = np.concatenate([one.vectors for one in parts])
        return replace(parts[0], vectors=vectors, poses=np.concatenate([one.poses for one in parts]))

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, index: Any) -> "Views":
        chosen = index if isinstance(index, slice) else np.ravel(np.arange(len(self))[index])
        return replace(self, vectors=self.vectors[chosen], poses=self.poses[chosen])

    def __repr__(self) -> str:
        beam = "parallel" if self.parallel else "cone"
        return f"Views({len(self)} of {self.shape[0]}×{self.shape[1]} pixels, {beam} beam)"

    def crop(self, top: int, left: int, shape: tuple[int, int]) -> "Views":
        """Take a rectangle of each image. Its line integrals equal those of the whole image, bit for bit.

        Args:
            top: The first row that is kept.
            left: The first column that is kept.
            shape: The (rows, columns) that are kept.

        Returns:
            The cropped views. The field of view stays where it is on the panel.
        """
        top = whole("top", top, 0, self.shape[0] - 1)
        left = whole("left", left, 0, self.shape[1] - 1)
        shape = image_shape(shape, most=(self.shape[0] - top, self.shape[1] - left))
        center_px = (self.center_px[0] - left, self.center_px[1] - top)
        return replace(self, shape=shape, center_px=center_px)

    def uncropped(self) -> "Views":
        """Widen a crop until the panel's centre is the image's centre again.

        Returns:
            The smallest such views that hold these pixels, which may be less than the whole panel.
        """
        sides = zip(self.center_px, self.shape[::-1], strict=True)
        column, row = (max(center, side - 1 - center) for center, side in sides)
        if (column, row) == self.center_px and self.shape == (2 * row + 1, 2 * column + 1):
            return self
        rows, columns = (min(int(2 * half) + 1, MAX_PANEL_PX) for half in (row, column))
        return replace(self, shape=(rows, columns), center_px=(column, row))

    def resized(self, shape: tuple[int, int]) -> "Views":
        """Divide the same images into other pixels.

        Args:
            shape: The new (rows, columns). With a circular field of view, the proportions must stay.

        Returns:
            Views that see the same region.
        """
        row_scale, column_scale = np.divide(self.shape, image_shape(shape))
        radius_px = self.field_radius_px
        if radius_px is not None:
            if row_scale != column_scale:
                raise InputError(f"a circular field needs the proportions of {self.shape}, not {shape}")
            radius_px /= float(row_scale)
        vectors = self.vectors * np.array([[1], [1], [column_scale], [row_scale]])
        column, row = (np.add(self.center_px, 0.5) * shape[::-1] / self.shape[::-1] - 0.5).tolist()
        sides = image_shape(shape)
        return replace(self, vectors=vectors, field_radius_px=radius_px, shape=sides, center_px=(column, row))

    def with_vectors(self, vectors: ArrayLike) -> "Views":
        """Put the sources and the panels elsewhere.

        Args:
            vectors: `[N, 4, 3]` in mm, in place of `vectors`.

        Returns:
            Views with those vectors, and all else as it was.
        """
        given = finite("`vectors=`", vectors, self.vectors.shape)
        check_reach("`vectors=`", given)
        source, center, column_step, row_step = given.transpose(1, 0, 2)
        if not np.vecdot(np.cross(column_step, row_step), center - source).all():
            raise InputError("`vectors=` has a panel with no area, or a source in its panel's plane")
        return replace(self, vectors=given)

    def shifted(self, shift_mm: ArrayLike) -> "Views":
        """Shift the table further.

        Args:
            shift_mm: `[3]`, along the axes that `Imager.views` takes. It is added to every view's shift.

        Returns:
            The shifted views.
        """
        move_mm, vectors, poses = finite("shift_mm", shift_mm, (3,)), self.vectors.copy(), self.poses.copy()
        vectors[:, :2] -= (move_mm @ self._tilts())[:, None]
        poses["shift_mm"] += move_mm
        return replace(self, vectors=vectors, poses=poses)

    def turned(
        self,
        gantry_deg: ArrayLike = 0,
        couch_deg: ArrayLike = 0,
        pitch_deg: ArrayLike = 0,
        roll_deg: ArrayLike = 0,
    ) -> "Views":
        """Turn the gantry and the table further. Each angle is in degrees, and is one number or `[N]`.

        Args:
            gantry_deg: Added to the gantry angle.
            couch_deg: Added to the couch angle.
            pitch_deg: Added to the table's pitch.
            roll_deg: Added to the table's roll.

        Returns:
            The turned views.
        """
        poses = self.poses.copy()
        for name, turn_deg in zip(ANGLES, (gantry_deg, couch_deg, pitch_deg, roll_deg), strict=True):
            poses[name] += finite(name, turn_deg, None if np.size(turn_deg) == 1 else (len(self),))
        return replace(self, vectors=on_table(self.vectors_in_room(), gantry_deg, poses), poses=poses)

    def posed(self, pose: ArrayLike, patient: Placement) -> "Views":
        """Move the patient rigidly, by moving the table.

        Args:
            pose: `[4, 4]`, or `[N, 4, 4]` with one for each view. The point p appears at pose · p, in LPS.
            patient: Gives the isocentre and the position.

        Returns:
            Views that see the unmoved patient as these would see the moved one. Their couch angle, pitch,
            roll and shift include the pose.
        """
        to_lps = lps_from_table(self.setup(patient))
        moves = np.linalg.inv(to_lps) @ rigid_poses(pose, len(self)) @ to_lps
        turns, poses = moves[:, :3, :3], self.poses.copy()
        vectors = self.vectors.copy()
        vectors[:, :2] -= moves[:, None, :3, 3]
        couches, tilts = rotation(Z, poses["couch_deg"]), self._tilts()
        shifts_mm = couches @ (poses["shift_mm"][..., None] + tilts @ moves[:, :3, 3:])
        poses["couch_deg"], poses["pitch_deg"], poses["roll_deg"] = table_angles_deg(couches @ tilts @ turns)
        poses["shift_mm"] = (rotation(Z, -poses["couch_deg"]) @ shifts_mm)[..., 0]
        return replace(self, vectors=vectors @ turns, poses=poses)

    def pose_from(self, reference: "Views", patient: Placement) -> Floats:
        """Find the rigid move of the patient that makes other views into these. It is the inverse of `posed`.

        Args:
            reference: One view, or one for each of these, with the same pixels and source-to-panel distance.
            patient: Gives the isocentre and the position.

        Returns:
            `[N, 4, 4]` in LPS, with which `reference` sees the moved patient as these see the unmoved one.

        Example:
            >>> setup, imager = drrsim.geometry.Setup(np.zeros(3)), drrsim.Imager.preset("c-arm")
            >>> imager.views(shift_mm=(0, 25, 0)).pose_from(imager.views(), setup)[0, :3, 3].round().tolist()
            [0.0, 0.0, 25.0]
        """
        if not isinstance(reference, Views) or len(reference) not in (1, len(self)):
            raise InputError(f"the reference must be one view, or one for each of {self}, not {reference!r}")
        (own, own_rays), (theirs, their_rays) = self.cameras(patient), reference.cameras(patient)
        if not self.parallel:
            # A panel twice as far and twice as large sees the same.
            own_rays, their_rays = own_rays / own_rays[:, 2:, 2:], their_rays / their_rays[:, 2:, 2:]
        gaps_px = np.linalg.solve(their_rays, own_rays - their_rays) * (*self.shape[::-1], 1)
        poses = theirs @ np.linalg.inv(own)
        differ = np.abs(gaps_px).max(initial=0) > _SAME_CAMERA_PX or self.parallel != reference.parallel
        if differ or (np.linalg.det(poses) < 0).any():
            raise InputError(
                "no rigid move makes the reference into these views: their pixels or their distances from "
                "the source to the panel differ, or one is the other's mirror image; see `at_distances`"
            )
        return poses

    def cameras(self, patient: Placement) -> tuple[Floats, Floats]:
        """Split each view into where its camera stands and how that camera's panel lies.

        A camera's frame starts at the source. Its x and y run along the panel towards the next column and the
        next row, and its z squarely onto the panel. It is left-handed if the image is seen from the panel.

        Args:
            patient: Gives the isocentre and the position.

        Returns:
            `[N, 4, 4]` maps from that frame to LPS, and `[N, 3, 3]` maps from (column, row, 1) to the pixel's
            centre in that frame, in mm.
        """
        source, center, column_step, row_step = self.vectors_lps(patient).transpose(1, 0, 2)
        corner = center - self.center_px[0] * column_step - self.center_px[1] * row_step
        axes, panels_mm = np.linalg.qr(np.stack([column_step, row_step, corner - source], axis=-1))
        signs, frames = np.sign(panels_mm.diagonal(0, 1, 2)), np.tile(np.eye(4), (len(self), 1, 1))
        frames[:, :3, :3], frames[:, :3, 3] = axes * signs[:, None], source
        return frames, panels_mm * signs[..., None]

    @property
    def sad_mm(self) -> Floats:
        """`[N]`: from the source to the machine's isocentre."""
        return np.vecdot(self._isocenter_on_table_mm() - self.vectors[:, 0], self._beams())

    @property
    def sid_mm(self) -> Floats:
        """`[N]`: from the source through the machine's isocentre to the panel's plane."""
        source, center, column_step, row_step = self.vectors.transpose(1, 0, 2)
        normal = np.cross(column_step, row_step)
        return np.vecdot(center - source, normal) / np.vecdot(self._beams(), normal)

    def _beams(self) -> Floats:
        along = (self.vectors[:, 1] if self.parallel else self._isocenter_on_table_mm()) - self.vectors[:, 0]
        return along / np.linalg.norm(along, axis=1, keepdims=True)

    def at_distances(self, sad_mm: ArrayLike | None = None, sid_mm: ArrayLike | None = None) -> "Views":
        """Move the source and the panel along the beam. The pixels keep their size on the panel.

        Args:
            sad_mm: From the source to the isocentre: one number, or `[N]`. By default it stays.
            sid_mm: From the source to the panel, likewise. It must be at least `sad_mm`.

        Returns:
            The views at those distances.

        Example:
            >>> views = drrsim.Imager.preset("c-arm").views(lao=[0, 30]).at_distances(sid_mm=[1000, 1100])
            >>> views.sad_mm.round().tolist(), views.sid_mm.round().tolist()
            ([750.0, 750.0], [1000.0, 1100.0])
        """
        if sad_mm is None and sid_mm is None:
            return self
        before = np.stack([self.sad_mm, self.sid_mm])
        after = before.copy()
        for row, (name, given) in enumerate({"`sad_mm`": sad_mm, "`sid_mm`": sid_mm}.items()):
            if given is not None:
                after[row] = positive(name, given, None if np.size(given) == 1 else (len(self),))
                check_reach(name, after[row])
        for sad, sid in after.T[after[1].round(6) < after[0].round(6)][:1]:
            raise InputError(
                f"a `sid_mm` of {sid:g} puts the panel in front of the isocentre, at a `sad_mm` of {sad:g}"
            )
        (away_mm, longer_mm), vectors = after - before, self.vectors.copy()
        vectors[:, :2] += (
            np.stack([-away_mm, longer_mm - away_mm], axis=1)[..., None] * self._beams()[:, None]
        )
        return replace(self, vectors=vectors)

    def c_arm_angles_deg(self, patient: Placement) -> tuple[Floats, Floats]:
        """Find where each panel stands about the patient, whatever the imager and the table have done.

        Args:
            patient: Gives the isocentre and the position.

        Returns:
            The LAO and the cranial angles, each `[N]`: DICOM's Positioner Primary and Secondary Angle.

        Example:
            >>> views = drrsim.Imager.preset("c-arm").views(rao=30, cranial=20)
            >>> np.round(views.c_arm_angles_deg(drrsim.geometry.Setup(np.zeros(3)))).tolist()
            [[-30.0], [20.0]]
        """
        left, posterior, superior = lps_from_table(self.setup(patient))[:3, :3] @ self._beams().T
        angles_rad = np.arctan2(left, -posterior), np.arctan2(superior, np.hypot(left, posterior))
        lao_deg, cranial_deg = np.degrees(angles_rad).round(9) + 0
        return lao_deg, cranial_deg

    def setup(self, patient: Placement) -> Setup:
        """Say how a patient is placed for these views.

        Args:
            patient: Gives the isocentre, and the position unless the views have their own.

        Returns:
            The isocentre and the position to which `vectors` and `poses` refer.
        """
        return Setup(patient.isocenter, self.position or patient.position)

    def vectors_as_scanned(self, patient: Placement) -> Floats:
        """Express `vectors` in the table frame of the patient's own position.

        Args:
            patient: Gives the position.

        Returns:
            `[N, 4, 3]` in mm: `vectors` itself, unless the views place the patient another way.
        """
        if self.position in (None, patient.position):
            return self.vectors
        return self.vectors @ lps_from_table(self.setup(patient))[:3, :3].T @ lps_from_table(patient)[:3, :3]

    def vectors_to_cast(self, patient: Placement) -> Floats:
        """Give the vectors whose rays a renderer follows.

        Args:
            patient: Gives the position.

        Returns:
            `vectors_as_scanned`, with a C-arm's or a chest stand's rays twice as long. Such a panel stands so
            close that it could cut through a patient whom nobody has placed.
        """
        return lengthened(self.vectors_as_scanned(patient), self)

    def field_mask(self) -> NDArray[np.bool_]:
        """Find the pixels inside the field of view.

        Returns:
            bool `[H, W]`. It is all true unless the field of view is circular.
        """
        return self.sees(np.indices(self.shape, np.float64)[::-1].transpose(1, 2, 0))

    def sees(self, pixels: ArrayLike) -> NDArray[np.bool_]:
        """Say whether places on the panel lie in the image and inside the field of view.

        Args:
            pixels: `[..., 2]` as (column, row).

        Returns:
            bool `[...]`, which is false for NaN.
        """
        return self.contains(*np.moveaxis(np.asarray(pixels), -1, 0))

    def contains(self, column: Any, row: Any) -> Any:
        """The same as `sees`, for a `column` and a `row` that are NumPy, torch or CuPy arrays."""
        rows, columns = self.shape
        in_image = (column >= -0.5) & (column <= columns - 0.5) & (row >= -0.5) & (row <= rows - 0.5)
        squares = (column - self.center_px[0]) ** 2 + (row - self.center_px[1]) ** 2
        return in_image & (squares <= (self.field_radius_px or np.inf) ** 2)

    def vectors_lps(self, patient: Placement) -> Floats:
        """Express `vectors` in a patient's coordinates.

        Args:
            patient: Gives the isocentre and the position.

        Returns:
            `[N, 4, 3]` in mm LPS.
        """
        matrix = lps_from_table(self.setup(patient))
        vectors = self.vectors @ matrix[:3, :3].T
        vectors[:, :2] += matrix[:3, 3]
        return vectors

    def vectors_in_room(self) -> Floats:
        """Express `vectors` in the fixed frame, at each view's gantry angle.

        Returns:
            `[N, 4, 3]` in mm from the machine's isocentre.
        """
        vectors = self.vectors @ self._tilts().transpose(0, 2, 1)
        vectors[:, :2] += self.poses["shift_mm"][:, None]
        return vectors @ rotation(Z, -self.poses["couch_deg"])

    def centered(self) -> "Views":
        """Describe cropped views as whole, smaller panels.

        Returns:
            The same rays, with the panel's centre at the image's centre. If that moves the centre, a
            circular field of view is dropped.
        """
        center_px = ((self.shape[1] - 1) / 2, (self.shape[0] - 1) / 2)
        vectors, move_mm = self.vectors.copy(), np.subtract(center_px, self.center_px) @ self.vectors[:, 2:]
        vectors[:, 1] += move_mm
        vectors[:, 0] += move_mm * self.parallel
        field_radius_px = self.field_radius_px if center_px == self.center_px else None
        return replace(self, vectors=vectors, center_px=center_px, field_radius_px=field_radius_px)

    def matrices(self, patient: Placement) -> Floats:
        """Give each view's projection matrix.

        Args:
            patient: Gives the isocentre and the position.

        Returns:
            `[N, 3, 4]` maps from (x, y, z, 1) in mm LPS to w·(column, row, 1), with w = 1 on the panel. They
            remember their patient for `Imager.from_matrices`, until any arithmetic is done on them.
        """
        source, center, column_step, row_step = self.vectors_lps(patient).transpose(1, 0, 2)
        corner = center - self.center_px[0] * column_step - self.center_px[1] * row_step
        depth, origin = (center - source, corner) if self.parallel else (corner - source, source)
        inverse = np.linalg.inv(np.stack([column_step, row_step, depth], axis=-1))
        matrices = np.concatenate([inverse, -inverse @ origin[..., None]], axis=-1)
        if self.parallel:
            matrices[:, 2] = (0, 0, 0, 1)
        return PatientMatrices.of(matrices, lps_from_table(patient))

    def project(self, points_mm: ArrayLike, patient: Placement) -> Floats:
        """Find the pixels onto which points fall, in every view.

        Args:
            points_mm: `[..., 3]` in mm LPS.
            patient: Gives the isocentre and the position.

        Returns:
            `[N, ..., 2]` as (column, row). They may lie outside the image, and are NaN behind the source.

        Example:
            >>> setup = drrsim.geometry.Setup(np.zeros(3))
            >>> views = drrsim.Imager.linac(shape=(101, 101), pixel_mm=1.5).views(gantry=[0, 180])
            >>> views.project((10, 0, 20), setup).round(3).tolist()
            [[60.0, 30.0], [40.0, 30.0]]
        """
        points = finite("points_mm", points_mm)
        if points.shape[-1:] != (3,):
            raise InputError(f"points_mm must end in an axis of 3, not be of shape {points.shape}")
        pixels = self._pixels_of(points.reshape(-1, 3), patient)
        return pixels.reshape(len(self), *points.shape[:-1], 2)

    def project_each(self, points_mm: ArrayLike, patient: Placement) -> Floats:
        """Project a different point in each view, as for a moving target.

        Args:
            points_mm: `[N, 3]` in mm LPS.
            patient: Gives the isocentre and the position.

        Returns:
            `[N, 2]` as (column, row), or NaN behind the source.
        """
        return self._pixels_of(finite("points_mm", points_mm, (len(self), 3))[:, None], patient)[:, 0]

    def _pixels_of(self, points_mm: Floats, patient: Placement) -> Floats:
        matrices = self.matrices(patient)
        scaled = points_mm @ matrices[..., :3].transpose(0, 2, 1) + matrices[:, None, :, 3]
        return scaled[..., :2] / np.where(scaled[..., 2:] > 0, scaled[..., 2:], np.nan)

    def pixel_at_isocenter_mm(self) -> Floats:
        """Find the size of a pixel at the machine's isocentre.

        Returns:
            `[N]` in mm: the side of a square of that area.
        """
        source, center, column_step, row_step = self.vectors.transpose(1, 0, 2)
        normal = np.cross(column_step, row_step)
        share = np.vecdot(self._isocenter_on_table_mm() - source, normal) / np.vecdot(center - source, normal)
        return np.sqrt(np.linalg.norm(normal, axis=1)) * (1 if self.parallel else np.abs(share))

    def isocenter_mm(self, patient: Placement) -> Floats:
        """Find the point of the patient that the table's shift has brought to the machine's isocentre.

        Args:
            patient: Gives the isocentre and the position.

        Returns:
            `[N, 3]` in mm LPS.
        """
        matrix = lps_from_table(self.setup(patient))
        return self._isocenter_on_table_mm() @ matrix[:3, :3].T + matrix[:3, 3]

    def _isocenter_on_table_mm(self) -> Floats:
        return -(self.poses["shift_mm"][:, None] @ self._tilts())[:, 0]

    def _tilts(self) -> Floats:
        return table_tilt(self.poses["pitch_deg"], self.poses["roll_deg"])

    def rays(self, pixels: ArrayLike, patient: Placement) -> tuple[Floats, Floats]:
        """Find where the rays of some pixels start and end.

        Args:
            pixels: `[N, ..., 2]` as (column, row), with the view on the first axis.
            patient: Gives the isocentre and the position.

        Returns:
            The starts at the source and the ends on the panel, each `[N, ..., 3]` in mm LPS.
        """
        offsets = finite("pixels", pixels)
        if offsets.ndim < 2 or len(offsets) != len(self) or offsets.shape[-1] != 2:
            raise InputError(f"pixels must be [{len(self)}, ..., 2], one for each view, not {offsets.shape}")
        vectors = self.vectors_lps(patient)
        in_panel = (offsets.reshape(len(self), -1, 2) - self.center_px) @ vectors[:, 2:]
        starts = vectors[:, :1] + in_panel * self.parallel
        shape = (*offsets.shape[:-1], 3)
        return starts.reshape(shape), (vectors[:, 1:2] + in_panel).reshape(shape)

    def triangulate(self, pixels: ArrayLike, patient: Placement) -> Floats:
        """Find points from their pixels in all N views, whose rays must cross at 1° or more.

        Args:
            pixels: `[N, ..., 2]` as (column, row), with the view on the first axis.
            patient: Gives the isocentre and the position.

        Returns:
            `[..., 3]` in mm LPS: the points with the least sum of squared distances from their rays. For two
            views, that is the midpoint of the rays' closest approach.

        Example:
            >>> setup, views = drrsim.geometry.Setup(np.zeros(3)), drrsim.Imager.preset("synctrax").views()
            >>> views.triangulate(views.project((10, -5, 20), setup), setup).round(3).tolist()
            [10.0, -5.0, 20.0]
        """
        starts, ends = self.rays(pixels, patient)
        along = (ends - starts) / np.linalg.norm(ends - starts, axis=-1, keepdims=True)
        return nearest_to_rays(starts, along)


def lengthened(vectors: Any, views: Views) -> Any:
    """`vectors`, which may be a tensor, with the rays as long as `Views.vectors_to_cast` has them."""
    if views.position is None or views.parallel:
        return vectors
    longer = 2 * vectors
    longer[:, :2] -= vectors[:, :1]
    return longer


def nearest_to_rays(starts: Floats, along: Floats, prior: Floats | None = None) -> Floats:
    """Rays `[views, ..., 3]`, with unit directions. If they hardly cross, `prior` gives the depth."""
    across = np.eye(3) - along[..., :, None] * along[..., None, :]
    normal_matrix = across.sum(axis=0)
    if prior is not None:
        pull = (across @ (starts - prior)[..., None]).sum(axis=0)
        return prior + (np.linalg.pinv(normal_matrix, rtol=0.02) @ pull)[..., 0]
    if (np.linalg.eigvalsh(normal_matrix)[..., 0] < 1 - np.cos(np.radians(MIN_STEREO_ANGLE_DEG))).any():
        raise InputError(
            f"triangulation needs two views whose rays cross at {MIN_STEREO_ANGLE_DEG:g}° or more"
        )
    return np.linalg.solve(normal_matrix, (across @ starts[..., None]).sum(axis=0))[..., 0]
