"""What only real hardware can show."""

import pytest
from numpy.testing import assert_array_equal

from drrsim import BackendError, Degradation, Imager, Renderer
from drrsim.engine.backends import select_backend
from drrsim.motion import Breathing

pytestmark = pytest.mark.gpu
VIEWS = Imager.preset("synctrax").views(couch=range(0, 360, 45))


@pytest.fixture(params=["cuda", "cupy"])
def gpu(request):
    try:
        return select_backend(request.param)
    except BackendError as error:
        pytest.skip(str(error))


def test_rendering_between_training_steps_on_a_side_stream(gpu, small_thorax):
    import torch

    renderer, degrade = Renderer(small_thorax, backend=gpu), Degradation.preset("synctrax")
    breathing = Breathing(small_thorax)
    fields = [*(breathing.hybrid(0, index) for index in range(len(VIEWS) - 1)), breathing.model.fields[0]]
    expected = gpu.to_numpy(degrade(renderer.render(VIEWS, fields).image))
    weights, seen = torch.randn(4096, 4096, device="cuda"), []
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), gpu.on_torch_stream():
        for _ in range(5):
            weights = (weights @ weights).tanh()
            seen.append(degrade(gpu.to_torch(renderer.render(VIEWS, fields).image)).clone())
        del renderer
    torch.cuda.synchronize()
    for images in seen:
        assert_array_equal(images.cpu().numpy(), expected)


def test_degradation_returns_the_same_kind_of_array(gpu, small_thorax):
    clean = Renderer(small_thorax, backend=gpu).render(VIEWS).image
    degraded = Degradation.preset("synctrax")(clean[:, ::2])
    assert type(degraded) is type(clean) and degraded.device == clean.device
