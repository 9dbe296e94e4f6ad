"""Gradients and the adjoint beside nanodrr and RTK. Run with -s. Only a missed error bound fails."""

from functools import partial

import numpy as np
import pytest
import torch

from benchmarks.conftest import announce
from drrsim import Imager, Renderer
from drrsim.bench.peers import Nanodrr, Rtk, timed
from drrsim.engine import reference
from drrsim.geometry import rigid_pose
from drrsim.motion import Breathing

START, GOAL = np.array([2.0, -1, 3, 3, -2, 4]), np.array([5.0, 1, 1, 4, 0, 3])


@pytest.fixture(scope="module")
def imager(pytestconfig):
    return Imager.linac().resized((pytestconfig.getoption("side_px"),) * 2)


@pytest.fixture
def median_ms(backend, pytestconfig):
    def measure(work, rounds=None):
        work()
        return 1000 * np.median(
            [timed(work, backend.synchronize)[1] for _ in range(rounds or pytestconfig.getoption("rounds"))]
        )

    return measure


def relative_gap(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def posed(six, patient):
    return rigid_pose(six[:3], six[3:], patient.isocenter)


def pose_gradient(render, goal, patient):
    six = torch.tensor(START, requires_grad=True)
    (render(posed(six, patient)) - goal).square().sum().backward()
    return six.grad.numpy()


@pytest.mark.parametrize("name", ["gantry", "synctrax"])
def test_image_and_pose_gradient(patient, backend, imager, median_ms, name):
    views = (
        imager.views(gantry=30) if name == "gantry" else Imager.preset(name).resized(imager.shape).views()[0]
    )
    renderer, pose = Renderer(patient, backend=backend, extend=False), posed(START, patient)
    goal = backend.to_torch(renderer.project(views, pose=posed(GOAL, patient)))
    ours = partial(pose_gradient, lambda pose: renderer.project(views, pose=pose), goal, patient)
    image_ms, jacobian_ms = (
        median_ms(partial(call, views, pose=pose)) for call in (renderer.project, renderer.pose_jacobian)
    )
    torch_ms = median_ms(ours)
    cells = [
        f"image {image_ms:.2f} ms",
        f"Jacobian {jacobian_ms:.2f} ms",
        f"through torch {torch_ms:.2f} ms, {torch_ms / image_ms:.1f}× the image (target 3)",
    ]
    if Nanodrr.available():
        peer = Nanodrr(
            renderer.attenuation.per_mm(patient.ct),
            patient,
            views,
            torch.get_num_threads(),
            device=str(goal.device),
        )
        theirs = partial(pose_gradient, peer.posed, goal, patient)
        peer_ms, gap = median_ms(theirs, None if goal.is_cuda else 1), relative_gap(ours(), theirs())
        cells += [
            f"nanodrr {peer_ms:.1f} ms",
            f"lead {peer_ms / torch_ms:.0f} (target {4 if goal.is_cuda else 200})",
            f"gap {gap:.1e}",
        ]
    announce(patient.ct, backend.describe(), name, *cells)


def test_the_pose_gradient_against_the_reference(patient, backend, imager):
    views, renderers = (
        imager.views(gantry=30),
        [Renderer(patient, backend=backend, extend=False, exact_gradients=one) for one in (None, True)],
    )
    volume = renderers[0].attenuation.per_mm(patient.ct)

    def truth(six):
        return reference.line_integrals(
            volume, views.posed(posed(six, patient), patient), patient, "trilinear"
        )

    goal = truth(GOAL)
    losses = [
        [np.square(truth(START + sign * step) - goal).sum() for sign in (1, -1)] for step in 1e-3 * np.eye(6)
    ]
    expected, gaps = np.subtract(*np.transpose(losses)) / 2e-3, []
    for renderer in renderers:
        found = pose_gradient(
            lambda pose, own=renderer: own.project(views, pose=pose).cpu(), torch.tensor(goal), patient
        )
        gaps.append(relative_gap(found, expected))
    announce(
        patient.ct, f"by default {gaps[0]:.1e} from the reference", f"exact {gaps[1]:.1e}", "target 1e-3"
    )
    assert gaps[1] < 1e-3


@pytest.mark.parametrize("count", [1, 36])
def test_adjoint(patient, backend, imager, median_ms, count):
    renderer, views = (
        Renderer(patient, backend=backend, extend=False),
        imager.views(gantry=np.arange(count) * 10 + 5),
    )
    volume, images = renderer.attenuation.per_mm(patient.ct), renderer.project(views)
    values = backend.upload(volume.array)
    back_ms = median_ms(partial(renderer.backproject, images, views), 3) / count
    forward_ms = median_ms(partial(renderer.project, views, attenuation=values), 1) / count
    cells = [f"adjoint {back_ms:.2f} ms a view", f"a caller's attenuation {forward_ms:.2f} ms"]
    if backend.name == "cpu" and Rtk.available():
        peer = Rtk(volume, patient, views, backend.threads)
        theirs, seconds = peer.backproject(images)
        gap = relative_gap(renderer.backproject(images, views), theirs)
        cells += [
            f"RTK {1000 * seconds / count:.0f} ms",
            f"lead {1000 * seconds / count / back_ms:.1f} (target 10)",
            f"gap {gap:.1e}",
        ]
        cells += [f"its forward projector {1000 * peer.run()[1] / count:.0f} ms"]
    announce(patient.ct, backend.describe(), f"{count} views", *cells)


def test_exact_and_field_gradients(patient, backend, imager, median_ms):
    renderer, views = Renderer(patient, backend=backend, exact_gradients=True), imager.views(gantry=30)
    field = Breathing(patient).model.fields[0]
    nodes = backend.to_torch(backend.upload(field.array)).clone().requires_grad_()

    def of_field():
        renderer.project(
            views, renderer.deformation(nodes, field.spacing, field.origin)
        ).square().sum().backward()

    exact_ms, field_ms = median_ms(partial(renderer.pose_jacobian, views), 2), median_ms(of_field, 2)
    announce(
        patient.ct,
        backend.describe(),
        f"exact Jacobian {exact_ms:.1f} ms",
        f"image and field gradient {field_ms:.1f} ms",
    )
    assert nodes.grad.any()
