"""A grid of values in patient space, and its resampling."""

from itertools import permutations, product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from drrsim.anatomy.images import ForeignImage, voxels_of
from drrsim.arguments import Floats, finite, is_tensor, positive, refuse_gradient
from drrsim.errors import InputError

# The kernels index voxels with 32 bits; this leaves room for their border of air.
MAX_VOXELS = 2_000_000_000
MAX_SIDE = 16_000
# Headers round their direction cosines to less than this.
_RIGHT_ANGLE_TOLERANCE = 1e-4


def check_size(shape: tuple[int, ...]) -> None:
    """Refuse a grid past the limits, given only its shape."""
    if max(shape) > MAX_SIDE or np.prod(shape, dtype=np.float64) > MAX_VOXELS:
        raise InputError(
            f"a volume of {'×'.join(map(str, shape))} voxels is past the limits of "
            f"{MAX_VOXELS:,} voxels and {MAX_SIDE:,} a side"
        )


class Volume:
    """An array of voxels placed in the patient's LPS coordinates, as SimpleITK places an image.

    The array is indexed `[z, y, x]`, while points, indices, `spacing` and `origin` are (x, y, z).
    Each argument becomes an attribute of the same name.

    Args:
        array: Real numbers `[z, y, x]`, or `[z, y, x, 3]` for a displacement field, whose vectors are in mm
            along the LPS axes. It is not copied. A field may be a torch tensor, which is kept as `tensor`.
            A renderer reads that, and gives it its gradient.
        spacing: The distance between voxels along (x, y, z), in mm.
        origin: The centre of the first voxel, in mm LPS.
        direction: `[3, 3]`, or nine numbers row by row. Its columns are the unit vectors of the x, y and z
            indices in LPS, and may be skewed, as in a tilted scan. By default the identity.

    Example:
        >>> ct = drrsim.Volume(np.zeros((10, 20, 30), np.int16), spacing=(1, 1, 2.5), origin=(-15, -10, 0))
        >>> ct.shape
        (10, 20, 30)
        >>> ct.to_lps((0, 0, 4)).tolist()
        [-15.0, -10.0, 10.0]
        >>> ct.part(np.s_[2:4, 0:5, 0:5]).origin.tolist()
        [-15.0, -10.0, 5.0]
    """

    _held: tuple[Any, NDArray[Any]] | None = None

    def __init__(
        self,
        array: ArrayLike,
        spacing: ArrayLike,
        origin: ArrayLike = (0, 0, 0),
        direction: ArrayLike | None = None,
    ) -> None:
        if is_tensor(array) and array.ndim == 4 and array.is_floating_point():
            host = array.detach().cpu()
            self._held = array, (host.float() if host.element_size() < 4 else host).numpy()
            array = self._held[1]
        refuse_gradient("a volume that is no field", array, "give it to `Renderer.project` as `attenuation=`")
        self.array: NDArray[Any] = np.asarray(array)
        shape = self.array.shape
        if len(shape) < 3 or shape[3:] not in ((), (3,)) or not self.array.size:
            raise InputError(f"a volume must be [z, y, x], or [z, y, x, 3] for a field, not of shape {shape}")
        if self.array.dtype.kind not in "biuf":
            raise InputError(f"a volume must hold real numbers, not {self.array.dtype}")
        check_size(shape[:3])
        self.spacing = positive("spacing", spacing, (3,))
        self.origin = finite("origin", origin, (3,))
        axes = np.eye(3) if direction is None else finite("direction", direction)
        self.direction = finite("direction", axes.reshape(3, 3) if axes.shape == (9,) else axes, (3, 3))
        is_unit = np.allclose(np.linalg.norm(self.direction, axis=0), 1, atol=1e-3)
        if not is_unit or abs(np.linalg.det(self.direction)) < 0.1:
            raise InputError("the columns of direction must be three independent unit vectors")

    @staticmethod
    def from_image(image: ForeignImage) -> "Volume":
        """Take the voxels and the geometry of another library's image.

        Args:
            image: A SimpleITK image, a nibabel image, a MONAI `MetaTensor` or a TorchIO image, with one
                channel. A TorchIO subject stands for its scalar image. RAS is turned to LPS.

        Returns:
            The same values in the same places, as `[z, y, x]`.

        Example:
            >>> import SimpleITK as sitk
            >>> image = sitk.Image((30, 20, 10), sitk.sitkInt16)
            >>> image.SetSpacing((1, 1, 2.5))
            >>> drrsim.Volume.from_image(image)
            Volume(30×20×10 int16 at 1×1×2.5 mm)
        """
        arrays, affine = voxels_of(image)
        if len(arrays) > 1:
            raise InputError(f"the image has {len(arrays)} channels or phases, and a volume has one")
        return from_affine(np.ascontiguousarray(arrays[0]), affine)

    def __repr__(self) -> str:
        size = "×".join(map(str, self.array.shape[2::-1]))
        return f"Volume({size} {self.array.dtype} at {'×'.join(f'{step:.3g}' for step in self.spacing)} mm)"

    @property
    def tensor(self) -> Any:
        """The torch tensor that a field was made from, unless `array` has been replaced. Otherwise None."""
        return self._held[0] if self._held and self._held[1] is self.array else None

    @property
    def shape(self) -> tuple[int, ...]:
        """The grid's size, as (z, y, x)."""
        return self.array.shape[:3]

    @property
    def affine(self) -> Floats:
        """The `[4, 4]` map from an index (x, y, z, 1) to mm LPS."""
        matrix = np.eye(4)
        matrix[:3, :3] = self.direction * self.spacing
        matrix[:3, 3] = self.origin
        return matrix

    @property
    def voxel_mm3(self) -> float:
        """The volume of one voxel, in mm³."""
        return abs(float(np.linalg.det(self.direction * self.spacing)))

    @property
    def center_mm(self) -> Floats:
        """The middle of the grid, `[3]` in mm LPS."""
        return self.to_lps((np.array(self.array.shape[2::-1]) - 1) / 2)

    @property
    def is_skewed(self) -> bool:
        """Whether the axes are not at right angles, as in a scan with a tilted gantry."""
        return not np.allclose(self.direction.T @ self.direction, np.eye(3), atol=_RIGHT_ANGLE_TOLERANCE)

    def with_array(self, array: ArrayLike) -> "Volume":
        """Place other values as these are placed.

        Args:
            array: `[z, y, x]` or `[z, y, x, 3]`. It is not copied, and its size may differ.

        Returns:
            A volume with this one's spacing, origin and direction.
        """
        return Volume(array, self.spacing, self.origin, self.direction)

    def shares_grid(self, other: "Volume") -> bool:
        """Say whether two volumes have the same voxels in the same places.

        Args:
            other: The volume to compare with. Its values do not matter.

        Returns:
            True if the shapes are equal and the corners agree to a hundredth of a voxel.
        """
        bounds = self.box_of(other) if self.shape == other.shape else None
        return bounds is not None and not bounds[0].any()

    def box_of(self, other: "Volume") -> NDArray[np.int64] | None:
        """Find where another volume lies among this one's voxels.

        Args:
            other: The volume to place. It may reach beyond this one.

        Returns:
            `[2, 3]`: its first voxel's index (z, y, x) here, and that plus its shape. None unless its voxels
            fall on this volume's lattice, to a hundredth of a voxel.
        """
        steps = np.diag(np.maximum(np.subtract(other.shape[::-1], 1), 1))
        corners = np.vstack([(0, 0, 0), steps])
        offsets = self.to_index(other.to_lps(corners)) - corners
        first = np.rint(offsets[0]).astype(np.int64)
        return (
            np.array([first[::-1], first[::-1] + other.shape]) if abs(offsets - first).max() < 0.01 else None
        )

    def to_lps(self, index: ArrayLike) -> Floats:
        """Convert indices to points in the patient.

        Args:
            index: `[..., 3]` as (x, y, z). Whole numbers are the centres of voxels.

        Returns:
            `[..., 3]` in mm LPS.
        """
        return np.asarray(index) @ (self.direction * self.spacing).T + self.origin

    def to_index(self, points_mm: ArrayLike) -> Floats:
        """Convert points in the patient to continuous indices.

        Args:
            points_mm: `[..., 3]` in mm LPS.

        Returns:
            `[..., 3]` as (x, y, z), which is the reverse of the array's order. They may lie outside the grid.
        """
        return (np.asarray(points_mm) - self.origin) @ np.linalg.inv(self.direction * self.spacing).T

    def corners_mm(self, beyond: float = 0) -> Floats:
        """Find the corners of the grid.

        Args:
            beyond: How far out from the corner voxels' centres, in voxels. 0.5 gives the outer faces.

        Returns:
            `[8, 3]` in mm LPS, from the first voxel's corner to the last one's.
        """
        return self.to_lps([*product(*((-beyond, side - 1 + beyond) for side in self.shape[::-1]))])

    def part(self, box: tuple[slice, ...]) -> "Volume":
        """Take a box of voxels, which keep their places.

        Args:
            box: Three slices (z, y, x), such as `np.s_[-10:, :, 5:20]`, with no steps.

        Returns:
            A volume that shares this one's memory.
        """
        if len(box) != 3 or not all(isinstance(side, slice) and side.step in (None, 1) for side in box):
            raise InputError(f"box must be three slices (z, y, x) with no steps, not {box}")
        refuse_gradient("the field", self.tensor, "slice the tensor itself")
        z, y, x = (side.indices(size)[0] for side, size in zip(box, self.shape, strict=True))
        return Volume(self.array[box], self.spacing, self.to_lps((x, y, z)), self.direction)

    def cropped(self, above: float = 0) -> "Volume":
        """Take the smallest box of a scalar volume that holds every value above a level.

        Args:
            above: The level, in the array's units.

        Returns:
            A volume that shares this one's memory. It is the first voxel alone if no value is that high.
        """
        in_plane = self.array.max(axis=0)
        profiles = self.array.max(axis=(1, 2)), in_plane.max(axis=1), in_plane.max(axis=0)
        spans = [np.flatnonzero(profile > np.float64(above)) for profile in profiles]
        return self.part(tuple(slice(span[0], span[-1] + 1) if span.size else slice(0, 1) for span in spans))

    def compacted(self) -> "Volume":
        """Crop a mask to its values above zero, and copy them so that the whole array can be freed.

        Returns:
            The cropped volume, with an array of its own.
        """
        box = self.cropped()
        return box.with_array(box.array.copy())

    def upright(self) -> "Volume":
        """Reorder and reverse the indices, so that x, y and z run as nearly as they can along L, P and S.

        Returns:
            The same voxels in the same places. It shares this volume's memory.
        """
        refuse_gradient("the field", self.tensor, "reorder the tensor itself")
        order = list(max(permutations(range(3)), key=lambda axes: np.abs(self.direction[:, axes]).trace()))
        signs = np.where(self.direction[:, order].diagonal() < 0, -1, 1)
        array = np.moveaxis(self.array, [2 - axis for axis in order], (2, 1, 0))
        first = np.zeros(3)
        first[order] = np.where(signs < 0, np.subtract(array.shape[2::-1], 1), 0)
        array = array[:: signs[2], :: signs[1], :: signs[0]]
        return Volume(array, self.spacing[order], self.to_lps(first), self.direction[:, order] * signs)

    def centroid_mm(self) -> Floats:
        """Find the mean position of a mask, weighted by its values.

        Returns:
            `[3]` in mm LPS.
        """
        box = self.cropped()
        profiles = [box.array.sum(axis=others, dtype=np.float64) for others in ((0, 1), (0, 2), (1, 2))]
        return box.to_lps([np.average(np.arange(len(weights)), weights=weights) for weights in profiles])


def from_affine(array: NDArray[Any], affine: Floats) -> Volume:
    """`affine` maps an index (x, y, z, 1) to mm LPS. Its last row may be left out."""
    spacing_mm = np.linalg.norm(affine[:3, :3], axis=0)
    return Volume(array, spacing_mm, affine[:3, 3], affine[:3, :3] / spacing_mm)


def resampled(volume: Volume, grid: Volume, outside: float | None = None) -> Volume:
    """`volume`, or a field, read trilinearly at the voxels of `grid`, as float32.

    Beyond its last voxels it falls to `outside`, or else continues with its edge values. Nothing is averaged:
    for a much coarser grid, start from `reduced(volume, ...)`.
    """
    from scipy.ndimage import affine_transform

    reverse = [2, 1, 0, 3]
    to_source = (np.linalg.inv(volume.affine) @ grid.affine)[reverse][:, reverse]
    edge = {"mode": "nearest"} if outside is None else {"mode": "grid-constant", "cval": outside}
    source = volume.array.astype(np.float32) if volume.array.dtype == np.float16 else volume.array
    components = np.moveaxis(source.reshape(*volume.shape, -1), -1, 0)
    read = [affine_transform(part, to_source, 0, grid.shape, np.float32, 1, **edge) for part in components]
    values = np.stack(read, axis=-1).reshape(grid.shape + source.shape[3:])
    return grid.with_array(values)


def reduced(volume: Volume, spacing_mm: float) -> Volume:
    """The float32 means of blocks of whole voxels, about `spacing_mm` wide. Incomplete blocks are dropped."""
    factors = np.clip(np.rint(spacing_mm / volume.spacing), 1, volume.shape[::-1]).astype(int)
    values = volume.array
    # Axes with long strides go first, so that the bulk of the sums run along memory.
    for axis in np.argsort(np.abs(values.strides[:3]))[::-1]:
        factor, rows = factors[2 - axis], np.moveaxis(values, axis, 0)
        if factor > 1:
            end = len(rows) // factor * factor
            total = rows[:end:factor].astype(np.float32)
            for first in range(1, factor):
                total += rows[first:end:factor]
            values = np.moveaxis(total, 0, axis)
    means = np.divide(values, factors.prod(), dtype=np.float32, order="C")
    return Volume(means, volume.spacing * factors, volume.to_lps((factors - 1) / 2), volume.direction)


def bordered(volume: Volume) -> Volume:
    """`volume` inside a border of zeros that is one voxel wide."""
    return Volume(np.pad(volume.array, 1), volume.spacing, volume.to_lps((-1, -1, -1)), volume.direction)


def centers_mm(grid: Volume, where: NDArray[Any]) -> Floats:
    """The centres `[n, 3]` of the voxels at which `where` is true."""
    return grid.to_lps(np.argwhere(where)[:, ::-1])


def to_image(volume: Volume) -> Any:
    import SimpleITK as sitk

    image = sitk.GetImageFromArray(volume.array, isVector=volume.array.ndim == 4)
    image.SetSpacing(volume.spacing.tolist())
    image.SetOrigin(volume.origin.tolist())
    image.SetDirection(volume.direction.ravel().tolist())
    return image
