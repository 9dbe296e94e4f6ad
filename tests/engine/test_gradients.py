"""Derivatives by the pose, the geometry and a field, against central differences of the float64 reference."""

import numpy as np
import pytest
import torch

from drrsim import Imager, InputError, Patient, Renderer, Volume
from drrsim.engine import reference
from drrsim.engine.attenuation import Attenuation
from drrsim.geometry import rigid_pose
from tests.engine.scenes import AIR, POSE, at_origin, centred, field_of, sphere, waves


def blobs(shape=(22, 30, 26), spacing=(2.0, 1.7, 2.5)):
    """Smooth and lopsided. It fills its grid, so it has edges too."""
    z, y, x = np.indices(shape) / np.reshape(shape, (3, 1, 1, 1))
    hu = 500 * np.sin(7 * x + 3 * z) * np.cos(6 * y - 2 * x) + 600 * z * y - 300
    return at_origin(hu.astype(np.int16), spacing, sphere(9, (4, -3, 5), 1.5))


def smooth_weights(views, seed=0):
    rows, columns = np.indices(views.shape) / np.reshape(views.shape, (2, 1, 1))
    a, b, c = np.random.default_rng(seed).uniform(3, 9, (3, len(views), 1, 1))
    return np.sin(a * rows + c) * np.cos(b * columns + c) * np.sin(np.pi * rows) * np.sin(np.pi * columns)


def differences(function, at, step):
    units = np.eye(np.size(at)).reshape(-1, *np.shape(at))
    found = [(function(at + step * unit) - function(at - step * unit)) / (2 * step) for unit in units]
    return np.reshape(found, (*np.shape(at), *np.shape(found[0])))


def gap(found, expected):
    return np.linalg.norm(np.asarray(found) - expected) / np.linalg.norm(expected)


def gradient(function, at):
    tensor = torch.tensor(at, requires_grad=True)
    function(tensor).backward()
    return tensor.grad.numpy()


def moved(six):
    return rigid_pose(six[:3], six[3:])


PATIENT, START = blobs(), np.array([2.0, -1, 3, 8, -5, 12])
MU = Attenuation().per_mm(PATIENT.ct)
SMALL = Imager.linac(shape=(44, 52), pixel_mm=2.3)
# Rays along each axis of the grid, and a tie between two.
VIEWS = SMALL.views(gantry=[0, 50, 90], couch=[0, 0, 80])


def truth(views, volume=MU):
    return reference.line_integrals(volume, views, PATIENT, "trilinear")


@pytest.fixture(scope="module")
def true_jacobian():
    found = differences(lambda six: truth(VIEWS.posed(POSE @ moved(six), PATIENT)), np.zeros(6), 1e-3)
    return found.swapaxes(0, 1)


def test_the_jacobian_is_that_of_the_reference(backend, true_jacobian):
    renderer = Renderer(PATIENT, backend=backend, extend=False)
    images, jacobian = map(backend.to_numpy, renderer.pose_jacobian(VIEWS, pose=POSE))
    assert gap(images, backend.to_numpy(renderer.project(VIEWS, pose=POSE))) < 1e-6
    assert gap(jacobian, true_jacobian) < 1e-3


def test_sampled_derivatives_approach_the_reference(backend, true_jacobian):
    for samples, bound in ((1, 0.08), (32, 0.01)):
        options = {"extend": False, "min_samples_per_voxel": samples, "exact_gradients": False}
        jacobian = Renderer(PATIENT, backend=backend, **options).pose_jacobian(VIEWS, pose=POSE)[1]
        assert gap(backend.to_numpy(jacobian), true_jacobian) < bound


@pytest.mark.parametrize("own", [False, True], ids=["ct", "attenuation"])
def test_sampled_derivatives_allow_for_a_panel_in_the_patient(backend, own):
    views = Imager.linac(shape=(20, 24), pixel_mm=1.5).views(gantry=20).at_distances(300, 308)

    def of(is_exact):
        renderer = Renderer(PATIENT, backend=backend, min_samples_per_voxel=32, exact_gradients=is_exact)
        return gradient(
            lambda vectors: (
                renderer.project(views, vectors=vectors, attenuation=MU.array if own else None).square().sum()
            ),
            views.vectors,
        )

    assert gap(of(False), of(True)) < 3e-3


@pytest.mark.parametrize("is_exact", [False, True])
def test_a_tensor_changes_no_bit_of_the_image(is_exact):
    renderer, pose = Renderer(PATIENT, exact_gradients=is_exact), torch.tensor(POSE, requires_grad=True)
    assert np.array_equal(renderer.project(VIEWS, pose=pose).detach(), renderer.project(VIEWS, pose=POSE))
    plain = renderer.project(VIEWS, pose=pose.detach())
    assert isinstance(plain, torch.Tensor) and not plain.requires_grad


@pytest.mark.parametrize("own", [False, True], ids=["ct", "attenuation"])
def test_the_pose_gradient_is_that_of_the_reference(backend, own):
    renderer, weights = (
        Renderer(PATIENT, backend=backend, extend=False),
        smooth_weights(VIEWS),
    )
    attenuation = MU.array if own else None

    def loss(six):
        return (
            renderer.project(VIEWS, pose=moved(six), attenuation=attenuation).cpu() * torch.tensor(weights)
        ).sum()

    expected = differences(lambda six: (truth(VIEWS.posed(moved(six), PATIENT)) * weights).sum(), START, 1e-3)
    assert gap(gradient(loss, START), expected) < 1e-3


@pytest.mark.parametrize(
    "views",
    [
        VIEWS[1],
        VIEWS[1].crop(6, 3, (30, 40)),
        Imager.from_vectors(
            (5, 9, 300), (0, 0, -300), (1.5, 0.1, 0), (0, -1.4, 0.2), (44, 52), parallel=True
        ).views(),
        Imager.linac(shape=(44, 52), pixel_mm=1.5).views(gantry=20).at_distances(300, 308),
    ],
    ids=["cone", "cropped", "parallel", "panel-in-the-patient"],
)
def test_the_gradient_of_the_geometry_is_that_of_the_reference(views):
    renderer, weights = Renderer(PATIENT, extend=False), smooth_weights(views)
    found = gradient(
        lambda vectors: (renderer.project(views, vectors=vectors) * torch.tensor(weights)).sum(),
        views.vectors,
    )
    expected = differences(
        lambda vectors: (truth(views.with_vectors(vectors)) * weights).sum(), views.vectors, 1e-4
    )
    for part in range(4):
        assert gap(found[:, part], expected[:, part]) < 1e-3


@pytest.mark.parametrize("kind", ["c-arm", "along-the-extension", "antialiased", "a-pose-for-each"])
@pytest.mark.parametrize("own", [False, True], ids=["ct", "attenuation"])
def test_the_sampled_gradient_is_that_of_the_images(kind, own):
    views = {
        "c-arm": Imager.preset("c-arm").resized((160, 160)).views(lao=[30, 100]),
        "along-the-extension": VIEWS[2],
        "antialiased": Imager.linac(shape=(16, 20), pixel_mm=7).views(gantry=[10, 100]),
    }.get(kind, VIEWS)
    renderer, weights = (
        Renderer(PATIENT, antialias=kind == "antialiased", exact_gradients=False),
        torch.tensor(smooth_weights(views)),
    )
    offsets = torch.tensor(rigid_pose(np.eye(3), 4 * np.eye(3)) if kind == "a-pose-for-each" else np.eye(4))

    def loss(six):
        pose = moved(torch.as_tensor(six)) @ offsets
        return (renderer.project(views, pose=pose, attenuation=MU.array if own else None) * weights).sum()

    assert gap(gradient(loss, START), differences(lambda six: loss(six).item(), START, 5e-3)) < 5e-3


def test_beads_have_exact_derivatives(backend):
    hu = np.full((20, 20, 20), AIR + 60, np.int16)
    hu[6, 7, 12] = hu[13, 11, 5:7] = 9000
    patient = at_origin(hu, (2, 2, 2))
    renderer = Renderer(patient, backend=backend, extend=False)
    views, volume = (
        Imager.linac(shape=(40, 40), pixel_mm=1).views(gantry=35),
        Attenuation().per_mm(patient.ct),
    )
    expected = differences(
        lambda six: truth(views.posed(POSE @ moved(six), patient), volume), np.zeros(6), 1e-4
    )
    assert gap(backend.to_numpy(renderer.pose_jacobian(views, pose=POSE)[1]), expected.swapaxes(0, 1)) < 2e-3


FIELD, FEW = (
    field_of(waves, (42, 42, 42), 14),
    Imager.linac(shape=(28, 30), pixel_mm=3.6).views(gantry=[20, 100]),
)
CHANGES = [
    field_of(one, (42, 42, 42), 14).array
    for one in (lambda x, y, z: (1, y / 30, -x / 40), lambda x, y, z: (z / 30, np.cos(x / 20), 1))
]


def bent_loss(volume, weights):
    """By two changes of the field, a shift and a turn."""

    def loss(four):
        field, views = (
            FIELD.with_array(FIELD.array + np.tensordot(four[:2], CHANGES, 1)),
            FEW.posed(rigid_pose((0, 0, four[2]), (four[3], 0, 0)), PATIENT),
        )
        return (reference.trace(volume, views, PATIENT, "trilinear", field, refinement=4)[0] * weights).sum()

    return differences(loss, np.zeros(4), 0.06)


def bent_gradient(render, weights):
    def loss(four):
        array = torch.tensor(FIELD.array) + torch.tensordot(four[:2], torch.tensor(np.array(CHANGES)), 1)
        pose = rigid_pose(four[2] * torch.eye(3)[2], four[3] * torch.eye(3)[0])
        return (render(FIELD.with_array(array), pose).cpu() * torch.tensor(weights)).sum()

    return gradient(loss, np.zeros(4))


@pytest.fixture(scope="module")
def true_bent():
    return bent_loss(MU, smooth_weights(FEW))


@pytest.mark.parametrize("own", [False, True], ids=["ct", "attenuation"])
def test_the_gradient_of_a_field_is_that_of_the_reference(backend, true_bent, own):
    renderer, attenuation = (
        Renderer(PATIENT, backend=backend, extend=False),
        MU.array if own else None,
    )
    found = bent_gradient(
        lambda field, pose: renderer.project(FEW, field, pose=pose, attenuation=attenuation),
        smooth_weights(FEW),
    )
    assert gap(found, true_bent) < 1e-3


def test_beads_pull_on_a_field(backend):
    hu = np.full((20, 20, 20), AIR + 60, np.int16)
    hu[6, 7, 12] = hu[13, 11, 5:7] = 20000
    patient, weights = at_origin(hu, (3, 3, 3)), smooth_weights(FEW)
    renderer = Renderer(patient, backend=backend, extend=False)
    found = bent_gradient(lambda field, pose: renderer.project(FEW, field, pose=pose), weights)
    # The reference's samples are too coarse for beads. As a caller's values they are ordinary voxels.
    own = Attenuation().per_mm(patient.ct).array
    expected = bent_gradient(
        lambda field, pose: renderer.project(FEW, field, pose=pose, attenuation=own), weights
    )
    assert gap(found, expected) < 5e-3


def test_each_field_of_a_batch_gets_its_own_gradient():
    renderer, weights = Renderer(PATIENT), torch.tensor(smooth_weights(FEW))
    arrays, place = np.stack([FIELD.array, 0.5 * FIELD.array, -FIELD.array]), (FIELD.spacing, FIELD.origin)
    found = gradient(
        lambda all_: (
            renderer.project(FEW, renderer.deformation(all_, *place)[np.array([2, 0])]) * weights
        ).sum(),
        arrays,
    )
    listed = gradient(
        lambda all_: (
            renderer.project(FEW, [Volume(all_[2], *place), Volume(all_[0], *place)]) * weights
        ).sum(),
        arrays,
    )
    alone = gradient(
        lambda one: (renderer.project(FEW[0], Volume(one, *place)) * weights[:1]).sum(), arrays[2]
    )
    assert not found[1].any() and gap(found[2], alone) < 1e-5 and gap(listed, found) < 1e-5


def test_a_field_is_read_anew_after_an_optimisers_step():
    renderer, shift_mm = Renderer(PATIENT), torch.zeros(1, 1, 1, 3, requires_grad=True)
    field, goal = (
        Volume(shift_mm, (1, 1, 1)),
        torch.tensor(renderer.project(FEW, pose=rigid_pose((2, -1, 1.5)))),
    )
    optimiser = torch.optim.Rprop([shift_mm], 0.3)
    for _ in range(25):
        optimiser.zero_grad()
        (renderer.project(FEW, field) - goal).square().sum().backward()
        optimiser.step()
    assert shift_mm.ravel().tolist() == pytest.approx([-2, 1, -1.5], abs=0.05)


def test_thickness_has_the_gradient_of_the_reference(backend):
    renderer, views = (
        Renderer(PATIENT, backend=backend),
        Imager.linac(shape=(64, 64), pixel_mm=0.8).views([20, 110]),
    )
    weights = smooth_weights(views)
    expected = differences(
        lambda six: (truth(views.posed(moved(six), PATIENT), PATIENT.target) * weights).sum(), START, 1e-3
    )
    for name, channel in (("thickness", ()), ("thicknesses", np.s_[:, 0])):
        found = gradient(
            lambda six, name=name, channel=channel: (
                getattr(renderer.render(views, pose=moved(six)), name)[channel].cpu() * torch.tensor(weights)
            ).sum(),
            START,
        )
        assert gap(found, expected) < 1e-3


@pytest.mark.slow
def test_the_pose_gradient_is_nanodrrs():
    from drrsim.bench.peers import Nanodrr

    patient = Patient(
        centred(np.pad(PATIENT.ct.array, 2, constant_values=AIR), PATIENT.ct.spacing), isocenter=(0, 0, 0)
    )
    views, weights = VIEWS[1], torch.tensor(smooth_weights(VIEWS[1]))
    renderer, peer = (
        Renderer(patient),
        Nanodrr(Attenuation().per_mm(patient.ct), patient, views, 1, samples=600),
    )
    ours, theirs = (
        gradient(lambda six, render=render: (render(moved(six)) * weights).sum(), START)
        for render in (lambda pose: renderer.project(views, pose=pose), peer.posed)
    )
    assert gap(ours, theirs) < 1e-2


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda pose: Renderer(PATIENT, "siddon").project(VIEWS, pose=pose), "siddon"),
        (
            lambda pose: Renderer(PATIENT, by_class=True).project_by_class(VIEWS, pose=pose),
            "`pose=` asks for a gradient",
        ),
        (lambda pose: Renderer(PATIENT).pose_jacobian(VIEWS, pose=pose), "`pose=` asks for a gradient"),
        (lambda pose: Renderer(PATIENT).project(VIEWS, pose=[pose] * 3), "torch.stack"),
        (lambda pose: Volume(pose[None, None, :, :3], (9, 9, 9)).upright(), "field asks for a gradient"),
        (
            lambda pose: torch.autograd.grad(
                Renderer(PATIENT).project(VIEWS, pose=pose).sum(), pose, create_graph=True
            ),
            "no second derivatives",
        ),
        (lambda pose: SMALL.views(gantry=pose[0, :2]), "asks for a gradient"),
        (lambda pose: Volume(pose[None], (1, 1, 1)), "`attenuation=`"),
        (
            lambda pose: Renderer(PATIENT, flow=True).flow(VIEWS, Volume(pose[None, None, :, :3], (9, 9, 9))),
            "displacement asks",
        ),
        (lambda pose: Renderer(PATIENT).backproject(np.zeros((3, 44, 52)), VIEWS, pose=pose), "`pose=` asks"),
    ],
)
def test_a_gradient_that_does_not_exist_is_refused(call, cause):
    with pytest.raises(InputError, match=cause):
        call(torch.eye(4, requires_grad=True))


def test_forward_mode_is_refused():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(InputError, match="forward-mode"):
        Renderer(PATIENT).project(VIEWS, pose=torch.autograd.forward_ad.make_dual(torch.eye(4), torch.eye(4)))


def test_later_changes_spoil_no_gradient():
    renderer, values, pose = Renderer(PATIENT), MU.array.copy(), torch.eye(4, requires_grad=True)
    losses = [renderer.project(FEW, pose=pose, attenuation=one).square().sum() for one in (values, MU.array)]
    values *= 2
    assert torch.equal(*(torch.autograd.grad(loss, pose)[0] for loss in losses))
    nodes = torch.zeros(2, 2, 2, 3, requires_grad=True)
    copied, volume = renderer.deformation(nodes, (9, 9, 9)), Volume(nodes, (9, 9, 9))
    with torch.no_grad():
        nodes += 1
    with pytest.raises(InputError, match="has changed since"):
        renderer.project(FEW, copied)
    volume.array = np.zeros((2, 2, 2, 3))
    assert gap(renderer.project(FEW, volume), renderer.project(FEW)) < 2e-3


def test_a_label_maps_thicknesses_refuse_a_gradient_and_its_target_has_one():
    patient = PATIENT.replace(
        structures={f"s{place}": sphere(3, (4 * place - 16, 0, -12)) for place in range(9)}
    )
    renderer, pose = Renderer(patient), torch.eye(4, requires_grad=True)
    renderer.render(VIEWS, pose=pose).thicknesses[:, 0, :20].sum().backward()
    assert pose.grad.any()
    with pytest.raises(InputError, match="above 8 structures"):
        renderer.render(VIEWS, pose=pose).thicknesses.sum().backward()
