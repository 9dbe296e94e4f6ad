import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from drrsim import BackendError, Degradation, Imager, InputError, Patient, Renderer, phantoms
from drrsim.data import Dataset, Loader, Recipe
from tests.emulation.backends import EmulatedCuda

IMAGER = Imager.preset("synctrax").resized((32, 32))
SMALL = Recipe(IMAGER)


@pytest.fixture(scope="module")
def cohort():
    return [phantoms.thorax(seed, spacing_mm=8) for seed in range(2)]


def joined(batches):
    batches = list(batches)
    return {name: torch.cat([batch[name] for batch in batches]).cpu() for name in batches[0]}


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_segmentation_batches(small_thorax):
    loader = Loader("segmentation", [small_thorax], batch_size=4, seed=0, samples=6)
    batches = list(loader)
    assert len(loader) == 2 and [len(batch["image"]) for batch in batches] == [4, 2]
    image, label = batches[0]["image"], batches[0]["label"]
    assert image.shape == label.shape == (4, 1, 256, 256) and image.dtype == label.dtype == torch.float32
    assert image.min() == 0 and image.max() == 1 and label.unique().tolist() == [0, 1]


def test_a_sample_is_the_render_of_its_stated_pose(backend, cohort):
    batch = joined(Loader(SMALL, cohort, batch_size=5, seed=3, samples=5, backend=backend))
    assert set(batch["patient"].tolist()) == {0, 1}
    for index in range(5):
        imager = Imager.preset("synctrax", int(batch["tube"][index])).resized((32, 32))
        views = imager.views(couch=batch["couch_deg"][index], shift_mm=batch["shift_mm"][index])
        frames = Renderer(cohort[batch["patient"][index]], backend=backend).render(views)
        noisy = backend.to_numpy(Degradation.preset("synctrax")(frames.image, 3, index, backend=backend))
        # The stated pose is rounded to float32, which can tip a pixel.
        assert np.abs(batch["image"][index].numpy() * 255 - noisy).mean() < 0.1
        assert_array_equal(batch["label"][index], backend.to_numpy(frames.label))
        assert_allclose(batch["target_px"][index], backend.to_numpy(frames.target_px)[0], atol=1e-3)


def test_poses_fill_their_ranges(cohort):
    recipe = Recipe(IMAGER.resized((2, 2)), degradation=None)
    drawn = joined(Loader(recipe, cohort[0], batch_size=500, samples=2000))
    assert_allclose(np.histogram(drawn["couch_deg"], 4, (0, 360))[0], 500, rtol=0.15)
    assert_allclose(np.bincount(drawn["tube"])[[1, 3]], 1000, rtol=0.1)
    lengths_mm = drawn["shift_mm"].norm(dim=1)
    assert 19.9 < lengths_mm.max() <= 20.001
    assert_allclose(drawn["shift_mm"].std(dim=0), 20 / np.sqrt(5), rtol=0.06)


def test_samples_depend_on_seed_and_epoch_but_not_batch_size(cohort):
    def two_epochs(seed, batch_size):
        loader = Loader(SMALL, cohort, batch_size, seed, samples=7)
        return joined([*loader, *loader])

    samples = two_epochs(0, 3)
    assert_same(samples, two_epochs(0, 7))
    assert len(samples["couch_deg"].unique()) == 14
    assert not torch.isin(samples["couch_deg"], two_epochs(1, 3)["couch_deg"]).any()
    resumed = Loader(SMALL, cohort, 2, samples=7)
    resumed.set_epoch(1)
    assert_same(joined(resumed)["image"], samples["image"][7:])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(("context", "persistent"), [("fork", False), ("fork", True), ("spawn", True)])
def test_workers_give_the_same_samples_as_none(cohort, context, persistent):
    loader = Loader(SMALL, cohort, 4, samples=8, backend="cpu")
    expected = joined([*loader, *loader])
    dataset = Dataset(SMALL, cohort, samples=8)
    workers = torch.utils.data.DataLoader(
        dataset, 2, num_workers=2, multiprocessing_context=context, persistent_workers=persistent, timeout=120
    )
    batches = []
    for epoch in range(2):
        dataset.set_epoch(epoch)
        batches += workers
    assert_same(joined(batches), expected)


def test_dataset_indexes_and_pickles_as_a_sequence(cohort):
    dataset = Dataset(SMALL, cohort, samples=3)
    assert len(list(dataset)) == 3
    assert_same(pickle.loads(pickle.dumps(dataset))[-1], dataset[2])


@pytest.mark.emulated
def test_dataset_refuses_a_gpu_in_a_forked_worker(cohort):
    dataset = Dataset(SMALL, cohort[0], backend=EmulatedCuda())
    with pytest.raises(BackendError, match="does not survive a fork"):
        next(iter(torch.utils.data.DataLoader(dataset, num_workers=1, multiprocessing_context="fork")))


def test_a_network_learns_from_the_loader(cohort):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Conv2d(1, 4, 5, padding=2), torch.nn.ReLU(), torch.nn.Conv2d(4, 1, 1)
    )
    optimiser, losses = torch.optim.Adam(model.parameters(), 0.03), []
    for batch in Loader(SMALL, cohort, batch_size=8, samples=160, backend="cpu"):
        loss = torch.nn.functional.binary_cross_entropy_with_logits(model(batch["image"]), batch["label"])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda patient: Loader("segmentaton", [patient]), "choose from segmentation"),
        (lambda patient: Loader("segmentation", []), "no patients"),
        (lambda patient: Loader("segmentation", "ct-folder"), "must be a drrsim.Patient"),
        (lambda patient: Dataset("segmentation", [patient, Patient(patient.ct)]), "patient 1 has no target"),
        (lambda patient: Loader("segmentation", [patient], batch_size=0), "batch_size"),
        (lambda patient: Recipe(gantry_deg=(0, 90)), "fixed in the room"),
        (lambda patient: Recipe(couch_deg=(90, 0)), "must rise"),
        (lambda patient: Recipe(label_opening_px=99), "label_opening_px"),
        (
            lambda patient: Loader(SMALL, Patient(patient.ct, patient.target, patient.isocenter + 90)),
            "out of view",
        ),
        (lambda patient: Recipe(imager="xvi"), "takes an Imager"),
    ],
)
def test_bad_arguments_are_named(cohort, call, cause):
    with pytest.raises(InputError, match=cause):
        call(cohort[0])
