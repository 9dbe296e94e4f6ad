"""A caller's own attenuation, and the adjoint of its projection."""

import numpy as np
import pytest
import torch

from drrsim import Imager, InputError, Patient, Renderer, Volume
from drrsim.engine import reference
from drrsim.engine.attenuation import Attenuation
from drrsim.engine.backends import CpuBackend
from tests.engine.scenes import POSE, at_origin, field_of, lumpy, waves

SMALL = Imager.linac(shape=(19, 22), pixel_mm=4.5)
# Rays along each axis, ties between two, and a panel that cuts the patient.
VIEWS = SMALL.views(gantry=[0, 45, 90, 90, 200], couch=[0, 0, 0, 85, 40]).at_distances(300, [450] * 4 + [305])
PATIENT, FIELD = at_origin(lumpy((36, 13, 37)) // 8, (1.2, 3, 1.5)), field_of(waves, step_mm=20)


def noise(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def check_adjoint(renderer, views, *rest, **options):
    to_numpy, volume, images = (
        renderer.backend.to_numpy,
        noise(renderer.ct.shape),
        noise((len(views), *views.shape), 1),
    )
    forward = to_numpy(renderer.project(views, *rest, attenuation=volume, **options)).astype(float)
    # With these images the products are far from zero, and every voxel's sum counts.
    images = (images * forward.std() + forward).astype(np.float32)
    backward = to_numpy(renderer.backproject(images, views, *rest, **options)).astype(float)
    assert np.vdot(backward, volume) == pytest.approx(np.vdot(forward, images), rel=1e-6)


@pytest.mark.parametrize("method", ["trilinear", "siddon"])
@pytest.mark.parametrize("extend", [False, True])
def test_dot_products_agree(backend, method, extend):
    check_adjoint(Renderer(PATIENT, method, backend, extend=extend), VIEWS)


@pytest.mark.parametrize("method", ["trilinear", "siddon"])
def test_dot_products_agree_along_bent_rays(backend, method):
    check_adjoint(Renderer(PATIENT, method, backend), VIEWS[:2].crop(4, 5, (9, 11)), FIELD, pose=POSE)


def test_dot_products_agree_under_antialiasing_and_in_a_parallel_beam():
    check_adjoint(Renderer(PATIENT, antialias=True), SMALL.views(gantry=[10, 70]))
    check_adjoint(Renderer(PATIENT), Imager.preset("coronal").views().crop(230, 235, (50, 41)), pose=POSE)


@pytest.mark.parametrize("method", ["trilinear", "siddon"])
def test_any_values_give_the_references_integrals(backend, method):
    renderer = Renderer(PATIENT, method, backend, extend=False, min_samples_per_voxel=16)
    volume = PATIENT.ct.with_array(noise(PATIENT.ct.shape) - 0.3)
    found, expected = (
        backend.to_numpy(renderer.project(VIEWS, attenuation=volume.array, pose=POSE)),
        reference.line_integrals(volume, VIEWS.posed(POSE, PATIENT), PATIENT, method),
    )
    assert np.linalg.norm(found - expected) < 2e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("field", [None, FIELD], ids=["straight", "bent"])
@pytest.mark.parametrize("antialias", [False, True])
def test_the_cts_own_attenuation_gives_its_images(field, antialias):
    renderer, views = Renderer(PATIENT, antialias=antialias), SMALL.views(gantry=[10, 90], couch=[0, 60])
    found, expected = (
        renderer.project(views, field, attenuation=Attenuation().per_mm(PATIENT.ct).array),
        renderer.project(views, field),
    )
    assert np.linalg.norm(found - expected) < (
        0.03 if antialias else 2e-3 if field else 1e-6
    ) * np.linalg.norm(expected)


def test_volumes_are_in_the_order_in_which_the_ct_is_stored(backend):
    ct, stored = PATIENT.ct, np.s_[::-1, :, ::-1]
    turned = Volume(
        ct.array[stored].transpose(2, 0, 1),
        ct.spacing[[1, 2, 0]],
        ct.to_lps((36, 0, 35)),
        ct.direction[:, [1, 2, 0]] * (1, -1, -1),
    )
    first, second = (Renderer(Patient(one, isocenter=(0, 0, 0)), backend=backend) for one in (ct, turned))
    volume, images, to_numpy = noise(ct.shape), noise((2, *VIEWS.shape)), backend.to_numpy
    expected = to_numpy(first.project(VIEWS[2:4], attenuation=volume))
    assert to_numpy(
        second.project(VIEWS[2:4], attenuation=volume[stored].transpose(2, 0, 1))
    ) == pytest.approx(expected, abs=1e-3)
    expected = to_numpy(first.backproject(images, VIEWS[2:4]))[stored].transpose(2, 0, 1)
    assert to_numpy(second.backproject(images, VIEWS[2:4])) == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize("field", [None, FIELD], ids=["straight", "bent"])
def test_threads_change_no_bit(field):
    views = Imager.linac(shape=(70, 70), pixel_mm=1.2).views(gantry=[0, 45])
    first, *others = (
        Renderer(PATIENT, backend=CpuBackend(threads)).backproject(noise((2, 70, 70)), views, field)
        for threads in (1, 2, 7)
    )
    assert first.any() and all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize("scale", [0, 1e-30, 1e25])
def test_whole_number_totals_take_any_scale(backend, scale):
    renderer, images = Renderer(PATIENT, backend=backend), noise((1, *VIEWS.shape))
    found, usual = (
        backend.to_numpy(renderer.backproject(images * np.float32(factor), VIEWS[0], FIELD))
        for factor in (scale, 1)
    )
    assert found == pytest.approx(usual * scale, abs=1e-5 * scale)


def test_each_passes_its_gradient_through_the_other(backend):
    renderer, views = Renderer(PATIENT, backend=backend), VIEWS[:2]
    volume, images = (
        torch.tensor(noise(shape), dtype=torch.float64, requires_grad=True)
        for shape in (PATIENT.ct.shape, (2, *views.shape))
    )
    forward, backward = (
        renderer.project(views, attenuation=volume).cpu(),
        renderer.backproject(images, views).cpu(),
    )
    ((forward * images.detach()).sum() + (backward * volume.detach()).sum()).backward()
    assert torch.equal(volume.grad.float(), backward.detach()) and torch.equal(
        images.grad.float(), forward.detach()
    )


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda renderer: renderer.project(VIEWS, attenuation=noise((37, 13, 36))), r"floats \[36, 13, 37\]"),
        (lambda renderer: renderer.project(VIEWS, attenuation=PATIENT.ct.array), "not int16"),
        (lambda renderer: renderer.project(VIEWS, attenuation="ct.nii"), "not str"),
        (lambda renderer: renderer.backproject(noise(VIEWS.shape), VIEWS), "one for each view"),
        (lambda renderer: renderer.project(VIEWS, vectors=np.zeros((5, 4, 3))), "no area"),
    ],
)
def test_bad_arrays_are_refused(call, cause):
    with pytest.raises(InputError, match=cause):
        call(Renderer(PATIENT))
