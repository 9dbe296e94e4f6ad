"""From a patient and views to radiographs and labels."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from drrsim import _native
from drrsim.anatomy import Patient, Volume
from drrsim.anatomy.patient import AIR_HU, TARGET_NAME, check_patient
from drrsim.anatomy.volume import reduced
from drrsim.arguments import (
    Floats,
    asks_gradient,
    detached,
    finite,
    is_tensor,
    one_of,
    point_text,
    positive,
    whole,
)
from drrsim.engine.attenuation import DEFAULT_ENERGY_KEV, Attenuation
from drrsim.engine.backends import Array, Backend, CpuBackend, select_backend
from drrsim.engine.classes import ClassRenderer, LabelMapRenderer
from drrsim.engine.deformation import (
    Bend,
    Deformation,
    Deformations,
    Displacement,
    FieldEvaluator,
    tensors_of,
)
from drrsim.engine.device_fields import device_deformations, own_array
from drrsim.engine.frames import Frames
from drrsim.engine.gradients import Casting
from drrsim.engine.grid import PreparedGrid, coarse_pixel_mm, levels_of
from drrsim.engine.points import MAX_POINTS, joined_moves_mm, mapped, seen_at
from drrsim.engine.target import LabelOptions, TargetRenderer
from drrsim.engine.truncation import Sheet, Sheets, cut_surfaces, ends_in_matter
from drrsim.engine.values import ValueGrid
from drrsim.engine.window import apply_window, checked_window
from drrsim.errors import InputError
from drrsim.geometry import Setup, Views
from drrsim.geometry.imager import MAX_VIEWS
from drrsim.geometry.transforms import rigid_poses

METHODS = ("trilinear", "siddon")
_FLOAT_BYTES = 4
# Line integral, image, and a label before smoothing; and each mask's thickness and label.
_RENDER_BYTES_PER_PIXEL, _MASK_BYTES_PER_PIXEL = 6, 5
# Up to this many structures each have a grid of their own, which is finer for a small one.
_MOST_SINGLE_MASKS = 8
# The flow of a ray is weighted by the attenuation in blocks of this size.
_FLOW_STEP_MM = 5


class Renderer:
    """Renders radiographs and labels of one patient on one device.

    It prepares the CT and the masks once, so keep it for as long as the patient stays the same. Later
    changes to the patient do not reach it, except through `at_energy`. Results are NumPy arrays, torch
    tensors or CuPy arrays, according to the backend.

    Args:
        patient: The CT, with its target and structures if it has any.
        method: "trilinear" integrates the interpolated CT, and "siddon" holds each voxel constant.
        backend: "cpu" (NumPy), "cuda" (torch), "cupy", or "auto" for the fastest that works here.
        device: The GPU, such as 1 or "cuda:1". By default the current one.
        threads: The most CPU threads to use. By default `DRRSIM_THREADS`, or else every core.
        energy_kev: The photon energy at which HU become attenuation, from 30 to 150.
        min_samples_per_voxel: Makes "trilinear" sample at least this finely, up to 32.
        antialias: Averages over each pixel that is 1.5 voxels wide or more, in place of casting one ray
            through its centre. It needs "trilinear".
        extend: Continues the patient past the scan's first and last slices by repeating them. Masks are not
            extended.
        allow_blank: Renders views of which none sees the patient. Otherwise they are refused.
        by_class: Also prepares the attenuation inside each mask, for `project_by_class`.
        flow: Also prepares a coarse copy of the CT, for `flow`.
        exact_gradients: True gives the derivatives of the exact integral. False gives those of the samples
            that make the image, which is many times quicker, and nearly as good in a loss of many pixels. By
            default they are exact for images of under 128 × 128 pixels. Under a displacement they always are.

    Attributes:
        ct: The patient's CT, which is not copied.
        label_names: The names of the label channels: "target" if there is one, and then the structures.
        landmark_names: The names of the patient's landmarks.
        voxel_mm: The side of a cube with the volume of one of the CT's voxels.

    Example:
        >>> renderer = drrsim.Renderer(drrsim.phantoms.thorax(spacing_mm=4))
        >>> views = drrsim.Imager.linac(shape=(96, 128)).views(gantry=[0, 90])
        >>> frames = renderer.render(views)
        >>> frames.image.shape, frames.label.shape, frames.target_px.shape
        ((2, 96, 128), (2, 96, 128), (2, 2))
        >>> np.array_equal(renderer.project(views), frames.line_integral)
        True
    """

    def __init__(
        self,
        patient: Patient,
        method: str = "trilinear",
        backend: str | Backend = "cpu",
        device: object = None,
        *,
        threads: int | None = None,
        energy_kev: float = DEFAULT_ENERGY_KEV,
        min_samples_per_voxel: int = 1,
        antialias: bool = False,
        extend: bool = True,
        allow_blank: bool = False,
        by_class: bool = False,
        flow: bool = False,
        exact_gradients: bool | None = None,
    ) -> None:
        check_patient("a Renderer", patient)
        self.method = checked_method(method, antialias)
        self._least_taps = whole("min_samples_per_voxel", min_samples_per_voxel, 1, _native.MAX_TAPS)
        attenuation = Attenuation(energy_kev)
        self.backend = select_backend(backend, device, threads)
        self._exact_gradients = None if exact_gradients is None else bool(exact_gradients)
        self.setup = Setup(finite("isocenter", patient.isocenter, (3,)), patient.position)
        self._ct = ct = patient.ct.upright()
        self.ct = patient.ct
        self._matter = matter = ct.cropped(above=AIR_HU)
        self.extend, self._allows_blank = bool(extend), bool(allow_blank)
        self._extended = ends_in_matter(ct) if extend else (False, False)
        self.antialias, self.voxel_mm = bool(antialias), float(np.cbrt(ct.voxel_mm3))
        self._evaluator = FieldEvaluator(self.backend)
        host = self.backend if isinstance(self.backend, CpuBackend) else CpuBackend()
        self._cuts = Sheets(cut_surfaces(ct), ct, self.setup, host)
        self._middles = Sheets(_middle_slices(matter), matter, self.setup, host)
        self._has_target = patient.target is not None
        self.label_names = (*[TARGET_NAME] * self._has_target, *patient.structures)
        masks = dict(enumerate(filter(None, [patient.target, *patient.structures.values()])))
        self._split_masks = dict(masks) if by_class else None
        self._coarse_hu = reduced(matter, _FLOW_STEP_MM) if flow else None
        self._prepare_ct(attenuation)
        self._classes = None
        if len(patient.structures) > _MOST_SINGLE_MASKS:
            structures = {channel: masks.pop(channel) for channel in range(self._has_target, len(masks))}
            self._classes = LabelMapRenderer(
                structures, self.setup, self.backend, self._least_taps, antialias
            )
        self._masks = [
            TargetRenderer(mask, self.setup, self.backend, antialias, self._has_target and not channel)
            if mask.array.any()
            else None
            for channel, mask in masks.items()
        ]
        self.landmark_names = tuple(patient.landmarks)
        self._landmarks_mm = np.reshape([*patient.landmarks.values()], (-1, 3))

    def _prepare_ct(self, attenuation: Attenuation) -> None:
        """All that depends on the energy."""
        self.attenuation, shared = attenuation, (self.setup, self.backend, self._least_taps)
        counts, unit, ends = attenuation.counts, attenuation.per_mm_per_count, self._extended
        self._grid = PreparedGrid(
            self._matter, counts, unit, *shared, self.antialias, ends, finds_specks=True
        )
        self._levels = levels_of(self._grid)
        self._coarsened: dict[int, Renderer] = {}
        vars(self).pop("_values", None)
        self._attenuations: ClassRenderer | None = None
        if self._split_masks:
            self._attenuations = ClassRenderer(self._split_masks, *shared, (self._ct, attenuation))
        self._coarse: PreparedGrid | None = None
        if self._coarse_hu is not None:
            self._coarse = PreparedGrid(
                self._coarse_hu, counts, unit, *shared, extended=ends, is_filtered=False
            )

    def at_energy(self, energy_kev: float) -> "Renderer":
        """Make a renderer of the same patient at another photon energy.

        It shares this one's prepared masks, and reads the patient's CT again.

        Args:
            energy_kev: From 30 to 150.

        Returns:
            A renderer that gives the same bits as a new one with these options and that energy. It takes a
            further `attenuation_bytes` on the device.

        Example:
            >>> renderer = drrsim.Renderer(drrsim.phantoms.thorax(spacing_mm=5))
            >>> views = drrsim.Imager.linac().views()
            >>> bool(renderer.at_energy(80).project(views).max() < renderer.project(views).max())
            True
        """
        other = copy(self)
        other._prepare_ct(Attenuation(energy_kev))
        return other

    def coarsened(self, pixel_mm: float) -> "Renderer":
        """Give a quicker renderer for coarse pixels, as the first steps of a registration need.

        Its CT is halved until the voxels are about as large as the pixels. That reads the patient's CT again,
        the first time. It uses "trilinear" without `antialias`, and allows blank views.

        Args:
            pixel_mm: The pixels' size at the patient.

        Returns:
            A renderer that this one keeps. Its images are blurred, and are not held to the usual accuracy.

        Example:
            >>> coarse = drrsim.Renderer(drrsim.phantoms.thorax(spacing_mm=4)).coarsened(8)
            >>> coarse.project(drrsim.Imager.linac().views()).shape
            (1, 256, 256)
        """
        finest_mm = self._ct.spacing.min()
        halvings = max(math.floor(math.log2(float(positive("pixel_mm", pixel_mm, ())) / finest_mm) + 0.3), 0)
        if halvings not in self._coarsened:
            other = copy(self.coarsened(finest_mm * 2 ** (halvings - 1)) if halvings else self)
            other.method, other.antialias, other._allows_blank, other._coarsened = (
                "trilinear",
                False,
                True,
                {},
            )
            other._exact_gradients = False
            if halvings:
                other._ct = other._matter = matter = reduced(other._matter, finest_mm * 2**halvings)
                other.voxel_mm, units = float(np.cbrt(matter.voxel_mm3)), self.attenuation.per_mm_per_count
                other._grid = PreparedGrid(
                    matter,
                    self.attenuation.counts,
                    units,
                    self.setup,
                    self.backend,
                    extended=self._extended,
                    is_filtered=False,
                )
            self._coarsened[halvings] = other
        return self._coarsened[halvings]

    @property
    def matter_corners_mm(self) -> Floats:
        """`[8, 3]` in LPS: the corners of the box of voxels that holds all that attenuates."""
        return self._matter.corners_mm(0.5)

    @property
    def attenuation_bytes(self) -> int:
        """The part of `volume_bytes` that depends on the energy, and that `at_energy` cannot share."""
        return sum(part.size_bytes for part in (self._grid, self._attenuations, self._coarse) if part)

    @property
    def volume_bytes(self) -> int:
        """The memory that the prepared CT and label map take on the device, in bytes."""
        return self.attenuation_bytes + (self._classes.size_bytes if self._classes else 0)

    def project(
        self,
        views: Views,
        displacement: Displacement | None = None,
        *,
        pose: ArrayLike | None = None,
        attenuation: Array | None = None,
        vectors: ArrayLike | None = None,
    ) -> Array:
        """Integrate the attenuation along each pixel's ray.

        If `pose`, `attenuation`, `vectors` or a field's array is a torch tensor, the result is a tensor on
        the renderer's device, and gradients reach each that asks for them. "siddon" has only that of
        `attenuation`.

        Args:
            views: N views of H × W pixels.
            displacement: One field `[z, y, x, 3]` in mm LPS for all views, or a sequence with one for each.
                A field pulls back: the CT at p + u(p) shows at p. One that folds is refused.
            pose: A rigid `[4, 4]` for all views, or `[N, 4, 4]`. It moves the patient after any displacement:
                the point p appears at pose · p, in LPS.
            attenuation: Values per mm on the CT's grid, `[z, y, x]`, in place of the CT's own. They may be
                negative, and the result is linear in them.
            vectors: `[N, 4, 3]` in place of `views.vectors`, for the gradient of the imager's geometry.

        Returns:
            float32 `[N, H, W]`: −ln of the share of photons that pass. The field of view does not cut it.

        Example:
            >>> import torch
            >>> renderer, pose = drrsim.Renderer(drrsim.phantoms.thorax(spacing_mm=5)), torch.eye(4)
            >>> renderer.project(drrsim.Imager.linac().views(), pose=pose.requires_grad_()).mean().backward()
            >>> pose.grad.shape
            torch.Size([4, 4])
        """
        if any(map(is_tensor, (pose, attenuation, vectors))) or _has_tensor(displacement):
            from drrsim.engine import autograd

            autograd.refuse_tangents(pose, attenuation, vectors, *tensors_of(displacement))
            with self.backend.on_torch_stream():
                displacement = self._on_device(displacement)
                casting = self._casting(views, displacement, *map(detached, (pose, attenuation, vectors)))
                if attenuation is None:
                    with autograd.no_grad():
                        self._refuse_blank(casting.views, displacement)
                return autograd.projected(
                    casting, autograd.cast_vectors(views, self.setup, pose, vectors), attenuation
                )
        casting = self._casting(views, displacement, pose, attenuation, vectors)
        integral = casting.images()
        if attenuation is None:
            self._refuse_blank(casting.views, displacement)
        return integral

    def pose_jacobian(
        self,
        views: Views,
        displacement: Displacement | None = None,
        *,
        pose: ArrayLike | None = None,
        center_mm: ArrayLike | None = None,
    ) -> tuple[Array, Array]:
        """Give the line integrals, and how each changes with the pose, in one pass. It needs "trilinear".

        Args:
            views: N views of H × W pixels.
            displacement: One field for all views, or one for each, as for `project`.
            pose: One rigid move for all views, or one for each, as for `project`.
            center_mm: The point of the CT that it turns about, in LPS. By default the isocentre.

        Returns:
            float32 `[N, H, W]` and `[N, 6, H, W]`. The six are the derivatives by the shift per mm and then
            by the rotation per degree of `pose @ rigid_pose(shift, rotation, center_mm)`, at zero.

        Example:
            >>> renderer = drrsim.Renderer(drrsim.phantoms.thorax(spacing_mm=5))
            >>> images, jacobian = renderer.pose_jacobian(drrsim.Imager.linac().views(gantry=[0, 90]))
            >>> jacobian.shape
            (2, 6, 256, 256)
        """
        self._checked(views, _FLOAT_BYTES * (1 + _native.DERIVATIVES))
        pivot_mm = self.setup.isocenter if center_mm is None else finite("center_mm", center_mm, (3,))
        casting = self._casting(views, displacement, pose)
        images, jacobian = casting.derivatives(pivot_mm)
        self._refuse_blank(casting.views, displacement)
        return casting.images() if casting.is_exact else images, jacobian

    def backproject(
        self,
        images: Array,
        views: Views,
        displacement: Displacement | None = None,
        *,
        pose: ArrayLike | None = None,
    ) -> Array:
        """Spread images back along their rays. It is the exact adjoint of `project(..., attenuation=)`.

        It gives the same bits on every run, with any number of threads.

        Args:
            images: Floats `[N, H, W]`. For a torch tensor the result is a tensor, and passes gradients to it.
            views: N views of H × W pixels.
            displacement: One field for all views, or one for each, as for `project`.
            pose: One rigid move for all views, or one for each, as for `project`.

        Returns:
            float32 `[z, y, x]` on the CT's grid, in the images' unit times mm.

        Example:
            >>> patient, views = drrsim.phantoms.thorax(spacing_mm=5), drrsim.Imager.linac().views([0, 90])
            >>> renderer = drrsim.Renderer(patient)
            >>> renderer.backproject(renderer.project(views), views).shape == patient.ct.shape
            True
        """
        posed = self._checked(views, _FLOAT_BYTES, pose)
        _check_array("`images`", images, (len(views), *views.shape), "one for each view")
        casting = Casting(
            self._values, self.method, posed, displacement, self._runs, None, self._rays_across(views)
        )
        if not is_tensor(images):
            return casting.backprojected(self.backend.floats_of(images))
        from drrsim.engine import autograd

        with self.backend.on_torch_stream():
            return autograd.backprojected(casting, images)

    @cached_property
    def _values(self) -> ValueGrid:
        shared = self.setup, self.backend, self._least_taps
        return ValueGrid(self.ct, *shared, self._extended, self._grid.roughness)

    def _casting(
        self,
        views: Views,
        displacement: Displacement | None,
        pose: ArrayLike | None,
        attenuation: Array | None = None,
        vectors: ArrayLike | None = None,
    ) -> Casting:
        self._checked(views, _FLOAT_BYTES)
        views = self._checked(views if vectors is None else views.with_vectors(vectors), 0, pose)
        if attenuation is None:
            grid, pixel_mm = self._grid_for(views)
            return Casting(
                grid, self.method, views, displacement, self._runs, pixel_mm, 1, self._exact_gradients
            )
        _check_array("`attenuation`", attenuation, self.ct.shape, "as the CT is")
        values = self._values.holding(self.backend.floats_of(attenuation))
        return Casting(
            values,
            self.method,
            views,
            displacement,
            self._runs,
            None,
            self._rays_across(views),
            self._exact_gradients,
        )

    def _rays_across(self, views: Views) -> int:
        """What has no blurred copy is antialiased by casting this many rays across each pixel."""
        pixel_mm = coarse_pixel_mm(views, self.voxel_mm) if self.antialias else None
        return math.ceil((pixel_mm or self.voxel_mm) / self.voxel_mm)

    def _on_device(self, displacement: Displacement | None) -> Displacement | None:
        """With each volume that holds a tensor replaced by a `deformation` of that."""
        if isinstance(displacement, list | tuple):
            placed = {
                key: self._on_device(one) for key, one in {id(one): one for one in displacement}.items()
            }
            return [cast(Volume, placed[id(one)]) for one in displacement]
        if not isinstance(displacement, Volume) or displacement.tensor is None:
            return displacement
        tensor = displacement.tensor.to(self.backend.to_torch(self.backend.empty((1,), "float32")).device)
        return self.deformation(tensor, displacement.spacing, displacement.origin, displacement.direction)

    def project_by_class(
        self, views: Views, displacement: Displacement | None = None, *, pose: ArrayLike | None = None
    ) -> Array:
        """Split the line integrals among the target and the structures. It needs `by_class=True`.

        Args:
            views: N views of H × W pixels.
            displacement: One field for all views, or one for each, as for `project`.
            pose: One rigid move for all views, or one for each, as for `project`.

        Returns:
            float32 `[N, C, H, W]`: the line integrals of the CT inside each of `label_names`. Classes that
            fill the scan without overlap add up to what `project` gives by "trilinear" with `extend=False`.

        Example:
            >>> renderer = drrsim.Renderer(drrsim.phantoms.thorax(spacing_mm=5), by_class=True)
            >>> renderer.project_by_class(drrsim.Imager.linac().views()).shape
            (1, 1, 256, 256)
        """
        if self._attenuations is None:
            raise InputError(
                "`project_by_class` needs `Renderer(..., by_class=True)`, and a patient with a mask"
            )
        channels = len(self.label_names)
        views = self._checked(views, _FLOAT_BYTES * channels, pose)
        integrals = self.backend.zeros((len(views), channels, *views.shape), "float32")
        rays_across = self._rays_across(views)
        for run, bend in self._runs(views, displacement, None):
            if rays_across <= 1:
                self._attenuations.project(views[run], bend, integrals[run])
            else:
                self._attenuations.average(views[run], bend, integrals[run], rays_across)
        return integrals

    def deformation(
        self,
        array: Array,
        spacing: ArrayLike,
        origin: ArrayLike = (0, 0, 0),
        direction: ArrayLike | None = None,
    ) -> Deformation | Deformations:
        """Take displacement fields that are on this renderer's device, with no trip through the host.

        They are copied and checked there, and the target is found in them. Only a few numbers a field come
        back, for which this waits. Rendering them then waits for nothing. `project` and `render` pass
        gradients to a tensor that asks for them.

        Args:
            array: A torch tensor, a CuPy array or a NumPy array of floats in mm LPS: `[z, y, x, 3]`, or
                `[N, z, y, x, 3]` for up to 1,024 fields. One that folds is refused.
            spacing: The distance between nodes along (x, y, z), in mm.
            origin: The first node, in mm LPS.
            direction: The grid's axes, as for a `Volume`.

        Returns:
            A field, or a sequence of N, to pass as a `displacement`.

        Example:
            >>> renderer = drrsim.Renderer(drrsim.phantoms.thorax(spacing_mm=5))
            >>> shifts_mm = np.ones((2, 4, 4, 4, 3), np.float32)
            >>> fields = renderer.deformation(shifts_mm, (200, 200, 200), (-300, -300, -300))
            >>> renderer.project(drrsim.Imager.linac().views(gantry=[0, 90]), fields).shape
            (2, 256, 256)
        """
        own = own_array(array, self.backend)
        target = self._masks[0] if self._has_target else None
        locator = target.device_locator if target else None
        batch = own[None] if own.ndim == 4 else own
        fields = device_deformations(batch, (spacing, origin, direction), self.backend, locator)
        if asks_gradient(array):
            fields.basis.tensor, fields.basis.tensor_version = (
                array.reshape(tuple(batch.shape)),
                array._version,
            )
        return fields[0] if own.ndim == 4 else fields

    def landmarks_mm(self, count: int, displacement: Displacement | None = None) -> Array:
        """Find where the landmarks show, without rendering.

        Args:
            count: The number of views, N.
            displacement: One field for all views, or one for each, as for `project`.

        Returns:
            float64 `[N, L, 3]` in LPS, in the order of `landmark_names`.
        """
        resting_mm = self.backend.upload(
            np.tile(self._landmarks_mm, (whole("count", count, 1, MAX_VIEWS), 1, 1))
        )
        if displacement is None or not self.landmark_names:
            return resting_mm
        bends = self._evaluator.bends(displacement, count, None)
        moves = joined_moves_mm(self.backend, bends, self._landmarks_mm, inverts=True)
        with self.backend.on_own_stream():
            return resting_mm + moves

    def displacement_at(self, points_mm: ArrayLike, displacements: Sequence[Volume]) -> Array:
        """Read fields on the device, as the rays do.

        Args:
            points_mm: `[..., 3]` in LPS, up to a million of them.
            displacements: N fields.

        Returns:
            float32 `[N, ..., 3]` in mm LPS.
        """
        points = finite("points_mm", points_mm)
        if points.shape[-1:] != (3,) or not 0 < points.size <= 3 * MAX_POINTS:
            raise InputError(
                f"points_mm must be [..., 3], with up to {MAX_POINTS:,} points, not {points.shape}"
            )
        if not isinstance(displacements, Sequence) or not displacements:
            raise InputError("displacements must be a list of one or more fields")
        bends = self._evaluator.bends(displacements, len(displacements), None)
        moves = joined_moves_mm(self.backend, bends, points.reshape(-1, 3), inverts=False)
        with self.backend.on_own_stream():
            return moves.reshape(-1, *points.shape)

    def flow(self, views: Views, displacement: Displacement, *, pose: ArrayLike | None = None) -> Array:
        """Find how a displacement moves the image. It needs `flow=True`.

        The tissues on one ray move differently, so this is their mean, weighted by their attenuation.

        Args:
            views: N views of H × W pixels.
            displacement: One field for all views, or one for each, as for `project`.
            pose: One rigid move for all views, or one for each, as for `project`.

        Returns:
            float32 `[N, 2, H, W]`: columns and rows from each pixel to where its tissue lies in the image
            without the displacement. Like a field, it pulls back. It is zero where a ray meets only air.
        """
        if self._coarse is None or displacement is None:
            raise InputError("`flow` needs `Renderer(..., flow=True)`, and a displacement")
        views, backend = self._checked(views, 2 * _FLOAT_BYTES, pose), self.backend
        flow = backend.empty((len(views), 2, *views.shape), "float32")
        for run, bend in self._runs(views, displacement, None):
            rays, output = self._coarse.rays(views[run], bend), flow[run].reshape(-1, *views.shape)
            backend.run(self._coarse.kernels.flow(*rays, backend.capsule(output), views.center_px))
        return flow

    def render(
        self,
        views: Views,
        displacement: Displacement | None = None,
        label_threshold_mm: float | None = None,
        *,
        label_opening_px: int = 0,
        label_closing_px: int = 0,
        window: ArrayLike | None = None,
        pose: ArrayLike | None = None,
        thicknesses: bool = True,
    ) -> Frames:
        """Render radiographs, with the masks' thicknesses and labels, and the target's and landmarks' places.

        If the pose or a field asks for a gradient, `line_integral`, `thickness` and `thicknesses` are tensors
        that pass it. The other arrays have none, and neither have the thicknesses of over 8 structures.

        Args:
            views: N views of H × W pixels.
            displacement: One field for all views, or one for each, as for `project`. It moves the masks too.
            label_threshold_mm: Labels a pixel whose ray crosses at least this thickness of a mask. By default
                a pixel is labelled where the interpolated mask reaches 0.5 on its ray.
            label_opening_px: The width of a disc, up to 25, with which each label is opened.
            label_closing_px: The width of a disc, up to 25, with which it is then closed.
            window: The line integrals (white, black), in rising order. By default each image's own 0.5th and
                99.5th percentiles inside the field of view.
            pose: One rigid move for all views, or one for each, as for `project`. Positions move with it.
            thicknesses: False leaves `Frames.thicknesses` out, which spares a label map most of its memory.

        Returns:
            `Frames`, with uint8 images and bool labels `[N, H, W]` among its arrays.
        """
        if asks_gradient(pose) or _has_tensor(displacement, asks_gradient):
            from drrsim.engine import autograd

            with self.backend.on_torch_stream():
                fields, still = self._on_device(displacement), detached(pose)
                labels = {"label_opening_px": label_opening_px, "label_closing_px": label_closing_px}
                with autograd.no_grad():
                    frames = self.render(
                        views,
                        fields,
                        label_threshold_mm,
                        **labels,
                        window=window,
                        pose=still,
                        thicknesses=thicknesses,
                    )
                casting = self._casting(views, fields, still)
                masks = [mask.thickness_grid(casting.pixel_mm) if mask else None for mask in self._masks]
                return autograd.with_gradients(
                    frames, casting, masks, autograd.cast_vectors(views, self.setup, pose, None)
                )
        limits = None if window is None else checked_window(window)
        options = LabelOptions(label_threshold_mm, label_opening_px, label_closing_px)
        if not self.label_names and options != LabelOptions():
            raise InputError("the label options need a patient with a target")
        posed, backend = self._checked(views, 0, pose), self.backend
        integral, found = self.cast(posed, displacement, replace(options, thickness=thicknesses))
        self._refuse_blank(posed, displacement)
        moves = None if pose is None else rigid_poses(pose, len(views))[:, :3].copy()
        if self._has_target:
            target_mm = found["target_mm"]
            found["target_px"] = backend.upload(posed.project_each(target_mm, self.setup))
            found["target_mm"] = backend.upload(
                target_mm if moves is None else mapped(moves, target_mm[:, None])[:, 0]
            )
        if self.landmark_names:
            points_mm = self.landmarks_mm(len(views), displacement)
            matrices = backend.upload(np.asarray(posed.matrices(self.setup)))
            found["landmarks_px"], found["landmarks_in_view"] = seen_at(backend, matrices, points_mm, views)
            with backend.on_own_stream():
                found["landmarks_mm"] = (
                    points_mm if moves is None else mapped(backend.upload(moves), points_mm)
                )
        windowed = apply_window(backend, integral, views, limits)
        found |= {"label_names": self.label_names, "landmark_names": self.landmark_names}
        return Frames(views, partial(self._cuts.share, posed), integral, *windowed, **found)

    def truncated_share(self, views: Views) -> Floats:
        """Find how many rays leave the scan while they are still inside the patient.

        Nothing is rendered, so it takes microseconds a view. A ray that misses the scan is not counted.

        Args:
            views: N views.

        Returns:
            NumPy `[N]`: the share of the rays in each field of view, from 0 to 1.
        """
        self._checked(views, 0)
        return self._cuts.share(views)

    def sees_patient(self, views: Views, displacement: Displacement | None = None) -> bool:
        """Say whether any ray of any view meets the scanned patient or a mask.

        A crop counts with the rest of its panel, so that an image may be rendered in tiles.

        Args:
            views: N views.
            displacement: One field for all views, or one for each, as for `project`.

        Returns:
            False for views that `project` and `render` would refuse as blank.
        """
        self._checked(views, 0)
        panels = views.uncropped()
        # This nearly always settles it, with nothing read back from a GPU.
        if any(self._middles.share(some).any() for some in (panels[:2], panels)):
            return True
        grid, pixel_mm = self._grid_for(panels)
        scan, integral = grid.within_scan(), self.backend.empty((1, *panels.shape), "float32")
        for place in range(len(views)):
            view = panels[place]
            field = displacement[place] if isinstance(displacement, Sequence) else displacement
            for _, bend in self._runs(view, field, pixel_mm):
                scan.project(self.method, view, bend, integral)
            if integral.any():
                return True
            if self.label_names and self.cast_target(view, field, LabelOptions())["thicknesses"].any():
                return True
        return False

    def _refuse_blank(self, views: Views, displacement: Displacement | None) -> None:
        if not self._allows_blank and not self.sees_patient(views, displacement):
            isocenter = point_text(self.setup.isocenter)
            raise InputError(
                f"no ray meets the patient; check the views' shift_mm and the isocentre, {isocenter}. "
                "Stored matrices in LPS need Imager.from_matrices(..., patient=patient)"
            )

    def cast(
        self,
        views: Views,
        displacement: Displacement | None,
        options: LabelOptions | None,
        field_of_view_only: bool = False,
    ) -> tuple[Array, dict[str, Array]]:
        """Do the ray casting of `render` alone, for callers that make their own images.

        Args:
            views: N views of H × W pixels.
            displacement: One field for all views, one for each, or None.
            options: The label's threshold, opening and closing, or None to cast no mask.
            field_of_view_only: Spares most rays outside the field of view, whose values then mean nothing.

        Returns:
            The line integrals, float32 `[N, H, W]`, and what `cast_target` returns.
        """
        is_light = self._classes and options and not options.needs_thickness
        mask_bytes = 1 if is_light else _MASK_BYTES_PER_PIXEL
        render_bytes = _RENDER_BYTES_PER_PIXEL + mask_bytes * len(self.label_names)
        self._checked(views, _FLOAT_BYTES if options is None else render_bytes)
        integral = self.backend.empty((len(views), *views.shape), "float32")
        if options is not None:
            return integral, self.cast_target(views, displacement, options, integral, field_of_view_only)
        grid, pixel_mm = self._grid_for(views)
        for run, bend in self._runs(views, displacement, pixel_mm):
            grid.project(self.method, views[run], bend, integral[run], field_of_view_only)
        return integral, {}

    def cast_target(
        self,
        views: Views,
        displacement: Displacement | None,
        options: LabelOptions,
        integral: Array | None = None,
        field_of_view_only: bool = False,
    ) -> dict[str, Array]:
        """Cast rays through the masks, and through the CT only if asked.

        Args:
            views: N views of H × W pixels.
            displacement: One field for all views, one for each, or None.
            options: The label's threshold, opening and closing.
            integral: A float32 array `[N, H, W]` on the device, to fill with the CT's line integrals.
            field_of_view_only: As for `cast`.

        Returns:
            `labels` and `thicknesses` as `Frames` has them, and with a target also `label`, `thickness` and
            `target_mm`, of which the last is NumPy. It is empty if the patient has no mask, and lacks
            `thicknesses` if the options do not ask for them.
        """
        grid, pixel_mm = self._grid_for(views)
        # The channel comes first in memory, so that each mask's images are contiguous.
        shape, backend = (len(self._masks), len(views), *views.shape), self.backend
        thicknesses, labels = (backend.empty(shape, dtype) for dtype in ("float32", "bool"))
        centroids_mm = np.empty((*shape[:2], 3))
        all_thicknesses, all_labels = thicknesses.swapaxes(0, 1), labels.swapaxes(0, 1)
        if self._classes:
            every = (len(views), len(self.label_names), *views.shape)
            all_thicknesses = backend.zeros(every, "float32") if options.needs_thickness else None
            all_labels = backend.zeros(every, "bool")

        def cast_masks(run: slice, some: Views, bend: Bend | None) -> None:
            for place, mask in enumerate(self._masks):
                outputs = thicknesses[place, run], labels[place, run]
                if mask is None:
                    with backend.on_own_stream():
                        outputs[0][...] = outputs[1][...] = 0
                else:
                    centroids_mm[place, run] = mask.render(some, bend, pixel_mm, options, *outputs)

        for run, bend in self._runs(views, displacement, pixel_mm):
            some = views[run]
            if integral is None:
                cast_masks(run, some, bend)
            else:
                # Much of the masks' work is for one thread, so the others start on the CT.
                masks = partial(cast_masks, run, some, bend)
                grid.project(self.method, some, bend, integral[run], field_of_view_only, beside=masks)
            if self._classes:
                part = None if all_thicknesses is None else all_thicknesses[run]
                self._classes.render(some, bend, pixel_mm, options, part, all_labels[run])
        arrays = {"labels": all_labels} | ({"thicknesses": all_thicknesses} if options.thickness else {})
        if self._has_target:
            if self._classes:
                with backend.on_own_stream():
                    all_labels[:, 0] = labels[0]
                    if options.thickness:
                        all_thicknesses[:, 0] = thicknesses[0]
            arrays |= {"thickness": thicknesses[0], "label": labels[0], "target_mm": centroids_mm[0]}
        return arrays if self.label_names else {}

    def _grid_for(self, views: Views) -> tuple[PreparedGrid, float | None]:
        """With the size of the pixels that it is blurred for."""
        pixel_mm = coarse_pixel_mm(views, self.voxel_mm) if self.antialias else None
        return self._grid if pixel_mm is None else self._levels(pixel_mm), pixel_mm

    def _runs(
        self, views: Views, displacement: Displacement | None, pixel_mm: float | None
    ) -> Iterable[tuple[slice, Bend | None]]:
        if displacement is None:
            return [(slice(None), None)]
        return ((bend.views, bend) for bend in self._evaluator.bends(displacement, len(views), pixel_mm))

    def _checked(self, views: Views, bytes_per_pixel: int, pose: ArrayLike | None = None) -> Views:
        if not isinstance(views, Views):
            raise InputError(f"views must come from imager.views(...), not be {type(views).__name__}")
        if not len(views):
            raise InputError("there are no views to render")
        size_bytes = len(views) * views.shape[0] * views.shape[1] * bytes_per_pixel
        if size_bytes > self.backend.memory_bytes:
            raise InputError(
                f"{views} would take {size_bytes / 2**30:,.1f} GiB, but the {self.backend.name} backend has "
                f"{self.backend.memory_bytes / 2**30:,.1f} GiB; render slices such as views[:100]"
            )
        return views if pose is None else views.posed(pose, self.setup)


def _has_tensor(displacement: object, counts: Callable[[object], bool] = is_tensor) -> bool:
    return displacement is not None and any(map(counts, tensors_of(displacement)))


def _check_array(name: str, array: Array, shape: tuple[int, ...], remark: str) -> None:
    if not hasattr(array, "__dlpack_device__"):
        raise InputError(f"{name} must be an array of NumPy, torch or CuPy, not {type(array).__name__}")
    if tuple(array.shape) != shape or "float" not in str(array.dtype):
        raise InputError(
            f"{name} must be floats {list(shape)}, {remark}, not {array.dtype} {list(array.shape)}"
        )


def _middle_slices(ct: Volume) -> Iterator[Sheet]:
    for axis, side in enumerate(ct.shape[::-1]):
        # Less than this rounds to no attenuation.
        yield Sheet.across(axis, side // 2, np.moveaxis(ct.array, 2 - axis, 0)[side // 2] >= AIR_HU + 1)


def checked_method(method: str, antialias: bool) -> str:
    if (method := one_of("method", method, METHODS)) != "trilinear" and antialias:
        raise InputError('`antialias` blurs the volume, so it needs `method="trilinear"`')
    return method
