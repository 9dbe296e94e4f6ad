"""Whatever numbers reach a kernel, it ends, and stays inside its arrays. AddressSanitizer runs these too."""

from contextlib import suppress
from copy import copy
from unittest.mock import patch

import numpy as np
import pytest

from drrsim import Degradation, Imager, InputError, Renderer
from drrsim.engine.backends import CpuBackend
from drrsim.engine.target import LabelOptions
from drrsim.engine.window import apply_window
from drrsim.fluoro import retouching
from drrsim.motion.sampling import hybrids
from tests.engine.scenes import at_origin, field_of, lumpy, sphere, waves
from tests.motion.test_hybrid_batches import breathing

WILD = np.array([0, 1e-40, 1e-20, 0.3, 7, 1e4, 1e9, 3e38, np.inf, np.nan], np.float32)
CASES = 12

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def spoilt(array, rng, share):
    """Some floats become wild values, and some become any bits, which a struct may read as integers."""
    array = np.array(array, np.float32)
    bits = rng.integers(2**32, size=array.shape, dtype=np.uint32) >> rng.choice(
        [0, 16, 26], array.shape
    ).astype("u4")
    wild = np.where(
        rng.random(array.shape) < 0.7, rng.choice([*WILD, *-WILD], array.shape), bits.view(np.float32)
    )
    return np.where(rng.random(array.shape) < share, wild, array).astype(np.float32)


def spoiling(backend, rng):
    """The same backend, which spoils every float that is sent to it."""
    wild = copy(backend)
    wild.upload = lambda array: backend.upload(
        spoilt(array, rng, rng.choice([0.01, 0.05, 0.5])) if array.dtype == np.float32 else array
    )
    return wild


def scene(rng):
    shape = rng.integers(1, 24, 3)
    hu = lumpy(shape)
    # A marker, so that its kernel runs too.
    hu[tuple(shape // 2)] = 20_000
    patient = at_origin(hu, rng.uniform(0.5, 3, 3), sphere(2))
    imager = Imager.linac(60, 90, rng.integers(1, 22, 2), rng.uniform(0.2, 4, 2), parallel=rng.random() < 0.3)
    return patient, imager.views(*rng.uniform(0, 360, (4, 3)) * (rng.random((4, 1)) < 0.6))


@pytest.mark.parametrize("method", ["trilinear", "siddon"])
def test_wild_poses_and_fields_give_a_refusal_or_finite_images(backend, method):
    rendered = 0
    for seed in range(CASES):
        rng = np.random.default_rng(seed)
        (patient, views), field = scene(rng), field_of(waves, (20, 20, 20), 10)
        views.vectors[1:] = spoilt(views.vectors[1:], rng, 0.1)
        field.array[:] = spoilt(field.array, rng, rng.choice([0, 0, 0.01]))
        with suppress(InputError):
            images = backend.to_numpy(
                Renderer(patient, method, backend, allow_blank=True).project(
                    views, field if seed % 3 else None
                )
            )
            assert np.isfinite(images).all() and (images >= 0).all(), seed
            rendered += 1
    assert rendered > CASES / 2


@pytest.mark.slow
def test_any_bits_in_a_derivative_or_an_adjoint_leave_the_next_right(backend):
    for seed in range(CASES):
        rng = np.random.default_rng(seed)
        (patient, views), field = scene(rng), field_of(waves, (20, 20, 20), 10) if seed % 3 == 0 else None
        volume, images = (
            rng.standard_normal(shape, np.float32) for shape in (patient.ct.shape, (3, *views.shape))
        )
        renderer = Renderer(patient, backend=backend)
        before = backend.to_numpy(renderer.backproject(images, views, field))
        with suppress(ValueError, TypeError):
            wild = Renderer(
                patient, backend=spoiling(backend, rng), allow_blank=True, exact_gradients=seed % 2
            )
            wild.backproject(images, views, field)
            wild.project(views, field, attenuation=volume)
            wild.pose_jacobian(views, field)
        assert np.array_equal(backend.to_numpy(renderer.backproject(images, views, field)), before), seed


@pytest.mark.slow
@pytest.mark.parametrize("method", ["trilinear", "siddon"])
def test_any_bits_in_a_launch_leave_the_next_render_right(backend, method):
    for seed in range(CASES):
        rng = np.random.default_rng(seed)
        (patient, views), field = scene(rng), field_of(waves, (20, 20, 20), 10) if seed % 2 else None
        renderer = Renderer(patient, method, backend, allow_blank=True)
        before = backend.to_numpy(renderer.project(views, field))
        with suppress(ValueError, TypeError):
            wild = Renderer(patient, method, spoiling(backend, rng))
            # The kernels that `render` adds are the same under both methods.
            (wild.render if method == "trilinear" else wild.project)(views, field)
        assert np.array_equal(backend.to_numpy(renderer.project(views, field)), before), seed


@pytest.mark.slow
def test_any_bits_between_the_launches_of_hybrids_leave_the_next_batch_right(backend):
    def drawn(backend):
        return breathing().start_hybrids(0, [1, 2], backend, points=(4, 8))()

    before = drawn(backend)
    for seed in range(CASES // 3):
        rng, wild, arrays = np.random.default_rng(seed), copy(backend), []

        def empty(shape, dtype, arrays=arrays):
            arrays.append(backend.empty(shape, dtype))
            return arrays[-1]

        def run(launch, rng=rng, arrays=arrays):
            # These are the tables and the nodes.
            for array in arrays[-2:]:
                array[...] = backend.upload(spoilt(backend.to_numpy(array), rng, rng.choice([0, 0.02, 0.5])))
            backend.run(launch)

        wild.empty, wild.run = empty, run
        wild.keep = lambda array, rng=rng: backend.keep(
            rng.integers(-(2**31), 2**31, array.shape, np.int32) if array.dtype == np.int32 else array
        )
        with suppress(InputError), patch.object(hybrids, "_MOST_DRAWS", 4):
            drawn(wild)
    assert drawn(backend).blends.tobytes() == before.blends.tobytes()


def with_classes_and_landmarks(patient, count):
    values = np.arange(patient.ct.array.size).reshape(patient.ct.shape) // 3 % count
    structures = {f"class {value}": patient.ct.with_array(values == value) for value in range(count)}
    return patient.replace(structures=structures, landmarks={"near": (1, 2, 3), "far": (900, 0, -50)})


@pytest.mark.slow
def test_any_bits_in_the_launches_of_classes_and_points_leave_the_next_ones_right(backend):
    def results(renderer, views, field):
        calls = [
            lambda: renderer.cast_target(views, field, LabelOptions(thickness=False))["labels"],
            lambda: renderer.project_by_class(views, field),
            lambda: renderer.landmarks_mm(len(views), bent),
            lambda: renderer.flow(views, bent),
        ]
        return [backend.to_numpy(call()) for call in calls]

    bent, options = (
        field_of(waves, (20, 20, 20), 10),
        {"extend": False, "allow_blank": True, "by_class": True, "flow": True},
    )
    for seed in range(CASES // 2):
        rng = np.random.default_rng(seed)
        (patient, views), field = scene(rng), bent if seed % 2 else None
        patient = with_classes_and_landmarks(patient, 9 if seed else 128)
        renderer, wild = Renderer(patient, backend=backend, **options), spoiling(backend, rng)
        before = results(renderer, views, field)
        # The table of the classes' channels is spoilt too.
        wild.keep = lambda array, wild=wild: backend.keep(backend.to_numpy(wild.upload(array)))
        with suppress(ValueError, TypeError):
            results(Renderer(patient, backend=wild, **options), views, field)
        np.testing.assert_equal(results(renderer, views, field), before)


def test_wild_settings_and_images_keep_the_field_black(backend):
    for seed in range(CASES):
        rng = np.random.default_rng(seed)
        views = Imager.linac(shape=rng.integers(6, 30, 2), field_radius_px=2).views([0, 0])
        wild, numbers = spoiling(backend, rng), rng.random((3, 2, 2))
        integral = wild.upload(rng.random((2, *views.shape), np.float32))
        retouching.occlude(wild, integral, numbers[0], numbers[1], numbers[2, 0])
        image, _ = apply_window(wild, retouching.warped(wild, integral, np.eye(3)[None].repeat(2, 0)), views)
        assert not backend.to_numpy(image)[:, ~views.field_mask()].any()
        image = retouching.softened(wild, image, *numbers[0], seed, np.arange(2))
        image = retouching.relit(wild, image, views, *numbers[1])
        assert not backend.to_numpy(image)[:, ~views.field_mask()].any()


@pytest.mark.slow
def test_every_array_of_every_launch_is_checked():
    """Each array in turn has another type, rank, length or stride, or claims to be on a GPU."""

    class Misplaced:
        def __init__(self, array):
            import ctypes

            self.capsule = array.__dlpack__()
            pointer = ctypes.pythonapi.PyCapsule_GetPointer
            pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
            ctypes.c_int32.from_address(pointer(self.capsule, b"dltensor") + 8).value = 2

    faults = [
        lambda array: array.astype(np.float64).__dlpack__(),
        lambda array: array[None].__dlpack__(),
        lambda array: array[:-1].__dlpack__(),
        lambda array: array.repeat(2, -1)[..., ::2].__dlpack__(),
        lambda array: Misplaced(array).capsule,
    ]

    class Faulty(CpuBackend):
        def __init__(self, place=-1, fault=None):
            super().__init__(1)
            self.place, self.fault, self.count = place, fault, 0

        def capsule(self, array):
            self.count += 1
            return self.fault(array) if self.count - 1 == self.place else super().capsule(array)

    def work(backend):
        views = Imager.linac(60, 90, (6, 7), 2).views([0, 30])
        renderer = Renderer(at_origin(lumpy((5, 6, 7)), target=sphere(2)), backend=backend)
        frames = renderer.render(views, field_of(waves, (20, 20, 20), 10), label_opening_px=2)
        image = Degradation.preset("synctrax")(frames.image, backend=backend)
        image = retouching.relit(backend, image, views, np.ones(2), np.ones(2))
        image = retouching.softened(backend, image, np.ones(2), np.ones(2), 0, np.arange(2))
        retouching.warped(backend, image, np.eye(3)[None].repeat(2, 0))
        retouching.occlude(backend, frames.line_integral, np.ones((2, 2)), np.ones((2, 2)), np.ones(2))
        patient = with_classes_and_landmarks(at_origin(lumpy((5, 6, 7))), 9)
        renderer, field = Renderer(patient, backend=backend, flow=True), field_of(waves, (20, 20, 20), 10)
        renderer.render(views, field)
        renderer.flow(views, field)
        return backend.count

    count = work(Faulty())
    assert count > 25
    for place in range(count):
        for fault in faults:
            with pytest.raises(ValueError, match=r"must|device|GPU's memory|too few"):
                work(Faulty(place, fault))
