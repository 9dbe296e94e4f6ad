"""The renderer's passes as torch operations. Only this module of the engine needs torch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, no_grad
from torch.autograd import Function
from torch.autograd.forward_ad import unpack_dual

from drrsim.arguments import asks_gradient, finite, refuse_gradient
from drrsim.engine.backends import Array
from drrsim.engine.deformation import Bend, tensors_of
from drrsim.engine.device_fields import field_rows
from drrsim.engine.frames import Frames
from drrsim.engine.gradients import Casting
from drrsim.engine.grid import PreparedGrid
from drrsim.engine.values import ValueGrid
from drrsim.errors import InputError
from drrsim.geometry import Placement, Views
from drrsim.geometry.transforms import lps_from_table
from drrsim.geometry.views import lengthened

__all__ = ["backprojected", "cast_vectors", "no_grad", "projected", "refuse_tangents", "with_gradients"]


def cast_vectors(views: Views, patient: Placement, pose: Any, vectors: Any) -> Tensor | None:
    """The vectors that are cast, in the CT's LPS, if a gradient has to pass through them."""
    if not asks_gradient(pose) and not asks_gradient(vectors):
        return None
    to_lps, placed = (
        _on_host(lps_from_table(views.setup(patient))),
        _on_host(views.vectors if vectors is None else vectors),
    )
    is_point = placed.new_tensor([[1], [1], [0], [0]])
    placed = placed @ to_lps[:3, :3].T + is_point * to_lps[:3, 3]
    if pose is not None:
        poses = _on_host(pose).reshape(-1, 4, 4)
        placed = (placed - is_point * poses[:, None, :3, 3]) @ poses[:, :3, :3]
    return lengthened(placed, views)


def refuse_tangents(*given: object) -> None:
    tangents = [unpack_dual(one).tangent for one in given if isinstance(one, Tensor)]  # type: ignore[no-untyped-call]
    if any(tangent is not None for tangent in tangents):
        raise InputError("the renderer has no forward-mode derivatives; see `Renderer.pose_jacobian`")


def _refuse_second_order() -> None:
    """Torch keeps its graph on in a backward pass only if that is to be differentiated too."""
    if torch.is_grad_enabled():
        raise InputError("the renderer has no second derivatives, so it takes no create_graph=True")


def _on_host(value: Any) -> Tensor:
    return (value if isinstance(value, Tensor) else torch.from_numpy(finite("the array", value))).to(
        "cpu", torch.float64
    )


def projected(
    casting: Casting, vectors: Tensor | None, attenuation: Any, images: Array | None = None
) -> Tensor:
    """`images` are those of `casting`, if they have been made already."""
    fields = [*filter(asks_gradient, tensors_of(casting.displacement))]
    if vectors is not None or fields:
        casting.check_derivable()
    values = attenuation if isinstance(attenuation, Tensor) else None
    if (
        values is None
        and isinstance(casting.grid, ValueGrid)
        and (fields or (vectors is not None and casting.is_exact))
    ):
        # The backward pass reads them again, and torch notices changes only to its own tensors.
        casting = replace(casting, grid=casting.grid.copied())
    return _Projection.apply(casting, images, vectors, values, *fields)  # type: ignore[no-untyped-call]


def backprojected(casting: Casting, images: Tensor) -> Tensor:
    for field in tensors_of(casting.displacement):
        refuse_gradient("the displacement", field)
    return _Backprojection.apply(casting, images)  # type: ignore[no-untyped-call]


def with_gradients(
    frames: Frames, casting: Casting, masks: Sequence[PreparedGrid | None], vectors: Tensor | None
) -> Frames:
    """`masks` are the grids of the first channels. An empty mask has none."""
    backend, found = (
        casting.backend,
        {"line_integral": projected(casting, vectors, None, frames.line_integral)},
    )

    def thickness(channel: int, images: Array) -> Tensor:
        if channel >= len(masks):
            return _Underivable.apply(backend.to_torch(images), found["line_integral"])  # type: ignore[no-untyped-call]
        if (grid := masks[channel]) is None:
            return backend.to_torch(images)
        return projected(replace(casting, grid=grid), vectors, None, images)

    if frames.thickness is not None:
        found["thickness"] = thickness(0, frames.thickness)
    if frames.thicknesses is not None:
        channels = enumerate(frames.thicknesses.swapaxes(0, 1))
        found["thicknesses"] = torch.stack([thickness(channel, images) for channel, images in channels], 1)
    return replace(frames, **found)  # type: ignore[arg-type]


class _Projection(Function):
    @staticmethod
    def forward(
        ctx: Any,
        casting: Casting,
        images: Array | None,
        vectors: Tensor | None,
        values: Tensor | None,
        *fields: Tensor,
    ) -> Tensor:
        derivatives = None
        if images is None and vectors is not None and not casting.is_exact:
            integrals, of_rays = casting.derivatives()
            images, derivatives = casting.averaged(integrals), casting.backend.to_torch(of_rays)
        # The values are read again only if the derivatives are yet to be found. Torch then checks them.
        reads_again = fields or (vectors is not None and derivatives is None)
        ctx.save_for_backward(derivatives, values if reads_again else None)
        ctx.casting, ctx.fields, ctx.values_device = casting, fields, getattr(values, "device", None)
        return casting.backend.to_torch(casting.images() if images is None else images).detach()

    @staticmethod
    def backward(ctx: Any, of_images: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_order()
        casting: Casting = ctx.casting
        backend, (saved, _) = casting.backend, ctx.saved_tensors
        of_vectors = of_values = None
        of_fields = {id(field): torch.zeros_like(field, dtype=torch.float32) for field in ctx.fields}

        def add_to_field(bend: Bend, of_nodes: Array) -> None:
            if (total := of_fields.get(id(bend.basis.tensor))) is not None:
                # The kernels repeat a lone node.
                own = backend.to_torch(of_nodes).sum_to_size(len(of_nodes), *total.shape[1:])
                for row, part in zip(field_rows(bend.deformations).tolist(), own, strict=True):
                    total[row] += part

        with backend.on_torch_stream():
            of_pixels = backend.floats_of(of_images)
            weights, derivatives = (
                casting.shared_out(of_pixels),
                None if saved is None else backend.floats_of(saved),
            )
            if of_fields:
                derivatives = casting.field_gradients(weights, add_to_field)
            if ctx.needs_input_grad[2]:
                derivatives = casting.derivatives()[1] if derivatives is None else derivatives
                of_vectors = torch.from_numpy(casting.vector_gradients(derivatives, weights))
            if ctx.needs_input_grad[3]:
                of_values = backend.to_torch(casting.backprojected(of_pixels)).to(ctx.values_device)
        return None, None, of_vectors, of_values, *of_fields.values()


class _Backprojection(Function):
    @staticmethod
    def forward(ctx: Any, casting: Casting, images: Tensor) -> Tensor:
        ctx.casting, ctx.images_device = casting, images.device
        return casting.backend.to_torch(casting.backprojected(casting.backend.floats_of(images)))

    @staticmethod
    def backward(ctx: Any, of_volume: Tensor) -> tuple[None, Tensor]:
        _refuse_second_order()
        casting: Casting = ctx.casting
        assert isinstance(casting.grid, ValueGrid)
        with casting.backend.on_torch_stream():
            grid = casting.grid.holding(casting.backend.floats_of(of_volume))
            return None, casting.backend.to_torch(replace(casting, grid=grid).images()).to(ctx.images_device)


class _Underivable(Function):
    """It joins the graph of `joined`, so that a loss which uses it fails, and is not silently wrong."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, joined: Tensor) -> Tensor:
        return images.detach()

    @staticmethod
    def backward(ctx: Any, of_images: Tensor) -> tuple[None, None]:
        if of_images.any():
            raise InputError(
                "above 8 structures their thicknesses have no gradient; make a renderer of a patient with "
                "only those that need one"
            )
        return None, None
