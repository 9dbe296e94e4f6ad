"""Views as the cameras of nanodrr 0.1 and DiffDRR 0.6, and back. Neither library is imported.

Both work in RAS, with a camera frame at the source whose z axis meets the panel squarely. nanodrr's x and y
run along the image's columns and rows. DiffDRR's y runs up the image, and its x either way.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from drrsim.arguments import Floats, detached, finite, one_of, positive
from drrsim.errors import InputError
from drrsim.geometry.imager import Imager
from drrsim.geometry.transforms import Placement, lps_from_table
from drrsim.geometry.views import Views, image_shape

_RAS_FROM_LPS = np.diag([-1.0, -1, 1, 1])
# By the `orientation` of `diffdrr.data.read`: what turns its camera frame before the pose does.
_REORIENTATIONS = {
    "AP": np.array([[1.0, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 1]]),
    "PA": np.array([[1.0, 0, 0, 0], [0, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 1]]),
    "None": np.eye(4),
}
# Wide enough for views that have been through float32.
_TOLERANCE_MM, _TOLERANCE = 1e-2, 1e-5


class NanodrrCamera(NamedTuple):
    """The arguments of `nanodrr.drr.render` that describe N views. Its arrays are float32.

    Attributes:
        k_inv: `[N, 3, 3]`: from (column, row, 1), with pixel centres at halves, to rays of unit depth.
        rt_inv: `[N, 4, 4]`: from the camera's frame to RAS. It mirrors for an image that is seen from the
            panel, as nanodrr's own "PA" does.
        sdd: `[N]`: from the source squarely to the panel, in mm.
        height: The number of rows.
        width: The number of columns.
        orthographic: Whether the beam is parallel.

    Example:
        >>> setup = drrsim.geometry.Setup(np.zeros(3))
        >>> drrsim.geometry.to_nanodrr(drrsim.Imager.preset("c-arm").views(), setup).sdd.tolist()
        [1200.0]
    """

    k_inv: NDArray[np.float32]
    rt_inv: NDArray[np.float32]
    sdd: NDArray[np.float32]
    height: int
    width: int
    orthographic: bool


class DiffdrrCamera(NamedTuple):
    """What DiffDRR needs to render N views.

    Attributes:
        pose: float32 `[N, 4, 4]`, for `diffdrr.pose.RigidTransform`. It never mirrors.
        intrinsics: The keywords of `diffdrr.drr.DRR`: `sdd`, `height`, `width`, `delx`, `dely`, `x0`, `y0`
            and `reverse_x_axis`.

    Example:
        >>> patient, views = drrsim.phantoms.thorax(spacing_mm=8), drrsim.Imager.linac().views()
        >>> drrsim.geometry.to_diffdrr(views, patient).intrinsics["reverse_x_axis"]
        True
    """

    pose: NDArray[np.float32]
    intrinsics: dict[str, Any]


def to_nanodrr(views: Views, patient: Placement) -> NanodrrCamera:
    """Give views to nanodrr, for a `Subject` that it has read from the patient's CT.

    Args:
        views: N views. A circular field of view is left out.
        patient: Gives the isocentre and the position.

    Returns:
        `k_inv`, `rt_inv`, `sdd`, `height`, `width` and `orthographic`, as nanodrr names them.

    Example:
        >>> patient, views = drrsim.phantoms.thorax(spacing_mm=8), drrsim.Imager.linac().views([0, 90])
        >>> drrsim.geometry.to_nanodrr(views, patient).rt_inv.shape
        (2, 4, 4)
    """
    to_lps, panels_mm = _cameras(views, patient)
    depths_mm, from_halves = panels_mm[:, 2, 2], np.array([[1, 0, -0.5], [0, 1, -0.5], [0, 0, 1]])
    k_inv, rt_inv = panels_mm @ from_halves / depths_mm[:, None, None], _RAS_FROM_LPS @ to_lps
    return NanodrrCamera(_single(k_inv), _single(rt_inv), _single(depths_mm), *views.shape, views.parallel)


def from_nanodrr(
    k_inv: ArrayLike,
    rt_inv: ArrayLike,
    sdd: ArrayLike,
    height: int,
    width: int,
    orthographic: bool = False,
    *,
    patient: Placement,
) -> Views:
    """Make views from nanodrr's cameras. The arguments are those of its `render`, as tensors or arrays.

    Args:
        k_inv: `[3, 3]` or `[N, 3, 3]`: the inverse intrinsic matrices, as from `make_k_inv`.
        rt_inv: `[4, 4]` or `[N, 4, 4]`: from the camera's frame to RAS, as from `make_rt_inv`.
        sdd: From the source to the panel in mm: one number, or `[N]`.
        height: The number of rows.
        width: The number of columns.
        orthographic: Whether the beam is parallel.
        patient: The patient whose CT nanodrr has read, or a `Setup`.

    Returns:
        N views of tube 1 that show this patient as nanodrr does.

    Example:
        >>> patient, views = drrsim.phantoms.thorax(spacing_mm=8), drrsim.Imager.linac().views([0, 90])
        >>> drrsim.geometry.from_nanodrr(*drrsim.geometry.to_nanodrr(views, patient), patient=patient)
        Views(2 of 256×256 pixels, cone beam)
    """
    rows, columns = shape = image_shape((height, width))
    inverses, depths_mm = _matrices("k_inv", k_inv, 3), positive("sdd", detached(sdd)).ravel()
    to_lps = _RAS_FROM_LPS @ _matrices("rt_inv", rt_inv, 4)
    if len(counts := {len(inverses), len(depths_mm), len(to_lps)} - {1}) > 1:
        raise InputError(f"k_inv, rt_inv and sdd must describe as many views, or one, not {sorted(counts)}")
    if (np.abs(inverses[:, [0, 1], [0, 1]]) >= 1).any():
        raise InputError("k_inv must be the inverse of the intrinsic matrix, but it holds focal lengths")
    panels_mm = depths_mm[:, None, None] * inverses @ [[1, 0, columns / 2], [0, 1, rows / 2], [0, 0, 1]]
    return _views(to_lps, panels_mm, shape, bool(orthographic), patient)


def to_diffdrr(
    views: Views, patient: Placement, *, orientation: str | None = "AP", center_volume: bool = True
) -> DiffdrrCamera:
    """Give views to DiffDRR, for a subject that `diffdrr.data.read` has made from the patient's CT.

    Args:
        views: N cone-beam views that share their pixels, their principal point and their distance from the
            source to the panel. A circular field of view is left out.
        patient: The `Patient`. Without `center_volume`, a `Setup` serves too.
        orientation: As it was given to `read`: "AP", "PA" or None.
        center_volume: Likewise: whether DiffDRR has moved the CT's centre to its origin.

    Returns:
        The `pose` of each view, and the `intrinsics` that they share.

    Example:
        >>> patient, views = drrsim.phantoms.thorax(spacing_mm=8), drrsim.Imager.linac().views([0, 90])
        >>> pose, intrinsics = drrsim.geometry.to_diffdrr(views, patient)
        >>> pose.shape, intrinsics["sdd"]
        ((2, 4, 4), 1500.0)
    """
    to_lps, panels_mm = _cameras(views, patient)
    (delx, shear_mm, left_mm), (_, dely, top_mm), (_, _, sdd) = panels_mm[0].tolist()
    if views.parallel or abs(shear_mm) > _TOLERANCE * dely:
        raise InputError("DiffDRR takes only a cone beam and rectangular pixels")
    gaps_mm = (panels_mm - panels_mm[0]) * (*views.shape[::-1], 1)
    if np.abs(gaps_mm).max() > _TOLERANCE_MM or np.ptp(np.linalg.det(to_lps)) > 1:
        raise InputError("DiffDRR takes one panel at one distance for all views; convert these one at a time")
    reorientation = _reorientation(orientation)
    is_reversed = bool(np.linalg.det(to_lps[0] @ reorientation) > 0)
    signs = np.array([-1 if is_reversed else 1, -1, 1, 1])
    rows, columns = views.shape
    center_mm = signs[:2] * (left_mm + delx * (columns - 1) / 2, top_mm + dely * (rows - 1) / 2)
    lengths_mm = {"sdd": sdd, "delx": delx, "dely": dely, "x0": center_mm[0], "y0": center_mm[1]}
    intrinsics = {name: round(float(length_mm), 9) + 0 for name, length_mm in lengths_mm.items()}
    pose = _diffdrr_from_lps(patient, center_volume) @ (to_lps * signs) @ reorientation.T
    sides = {"height": rows, "width": columns, "reverse_x_axis": is_reversed}
    return DiffdrrCamera(_single(pose), intrinsics | sides)


def from_diffdrr(
    pose: Any,
    patient: Placement,
    *,
    sdd: float,
    height: int,
    delx: float,
    width: int | None = None,
    dely: float | None = None,
    x0: float = 0.0,
    y0: float = 0.0,
    reverse_x_axis: bool = True,
    orientation: str | None = "AP",
    center_volume: bool = True,
) -> Views:
    """Make views from DiffDRR's cameras. The keywords and defaults are those of its `DRR` and its `read`.

    Args:
        pose: A `RigidTransform`, or its matrix `[4, 4]` or `[N, 4, 4]` as a tensor or an array.
        patient: The `Patient` whose CT DiffDRR has read. Without `center_volume`, a `Setup` serves too.
        sdd: From the source to the panel, in mm.
        height: The number of rows.
        delx: The pitch between columns, in mm.
        width: The number of columns. By default `height`.
        dely: The pitch between rows. By default `delx`.
        x0: The panel's offset in mm, as it was given to `DRR`. Its `detector.x0` has the opposite sign.
        y0: Likewise.
        reverse_x_axis: Whether the columns run against the camera's x axis.
        orientation: "AP", "PA" or None.
        center_volume: Whether DiffDRR has moved the CT's centre to its origin.

    Returns:
        N views of tube 1 that show this patient as DiffDRR does.

    Example:
        >>> patient, pose = drrsim.phantoms.thorax(spacing_mm=8), np.eye(4)
        >>> pose[1, 3] = 850
        >>> drrsim.geometry.from_diffdrr(pose, patient, sdd=1020, height=200, delx=2)
        Views(1 of 200×200 pixels, cone beam)
    """
    shape = image_shape((height, height if width is None else width))
    lengths_mm = {"delx": delx, "dely": delx if dely is None else dely, "sdd": sdd}
    column_mm, row_mm, depth_mm = (positive(name, length_mm, ()) for name, length_mm in lengths_mm.items())
    panel_mm = np.diag([-column_mm if reverse_x_axis else column_mm, -row_mm, depth_mm])
    panel_mm[:2, 2] = finite("x0", x0, ()), finite("y0", y0, ())
    poses = _matrices("pose", getattr(pose, "matrix", pose), 4) @ _reorientation(orientation)
    to_lps = np.linalg.inv(_diffdrr_from_lps(patient, center_volume)) @ poses
    return _views(to_lps, panel_mm[None], shape, False, patient)


def _cameras(views: Views, patient: Placement) -> tuple[Floats, Floats]:
    """As `Views.cameras`, for libraries whose parallel beam is square to its panel."""
    if not isinstance(views, Views) or not len(views):
        raise InputError(f"views must come from imager.views(...), and be at least one, not {views!r}")
    to_lps, panels_mm = views.cameras(patient)
    if views.parallel and np.abs(panels_mm[:, :2] @ (*views.center_px, 1)).max() > _TOLERANCE_MM:
        raise InputError("a camera's parallel beam must be at right angles to its panel")
    return to_lps, panels_mm


def _views(
    to_lps: Floats, panels_mm: Floats, shape: tuple[int, int], parallel: bool, patient: Placement
) -> Views:
    """The columns of `panels_mm` are the steps to the next column and row, and the panel's centre."""
    to_table = np.linalg.inv(lps_from_table(patient)) @ to_lps
    axes, origins_mm = to_table[:, :3, :3], to_table[:, :3, 3]
    column_steps, row_steps, centers = np.moveaxis(axes @ panels_mm, -1, 0)
    sources_mm = origins_mm + parallel * (centers - axes[..., 2] * panels_mm[:, 2:, 2])
    vectors = sources_mm, origins_mm + centers, column_steps, row_steps
    views = Imager.from_vectors(*vectors, shape, parallel=parallel).views()
    views.poses["tube"] = 1
    return views


def _matrices(name: str, given: ArrayLike, side: int) -> Floats:
    matrices = finite(name, detached(given))
    if matrices.ndim > 3 or matrices.shape[-2:] != (side, side) or not matrices.size:
        raise InputError(
            f"{name} must be [{side}, {side}] or [N, {side}, {side}], not {list(matrices.shape)}"
        )
    if np.abs(matrices[..., -1, :] - np.eye(side)[-1]).max() > _TOLERANCE:
        raise InputError(f"the last row of {name} must be {'0, ' * (side - 1)}1; is it transposed?")
    return matrices.reshape(-1, side, side)


def _reorientation(orientation: str | None) -> Floats:
    return _REORIENTATIONS[one_of("orientation", str(orientation), _REORIENTATIONS)]


def _diffdrr_from_lps(patient: Placement, center_volume: bool) -> Floats:
    centering = np.eye(4)
    if center_volume:
        if not hasattr(patient, "ct"):
            raise InputError("DiffDRR centres the CT, so this needs a `Patient`, or `center_volume=False`")
        centering[:3, 3] = -patient.ct.center_mm
    return _RAS_FROM_LPS @ centering


def _single(array: Floats) -> NDArray[np.float32]:
    return array.astype(np.float32)
