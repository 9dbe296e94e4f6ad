import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from drrsim import Imager, InputError, Renderer
from tests.engine.scenes import AIR, at_origin, lumpy


def render(hu, views, backend, **options):
    frames = Renderer(at_origin(hu), backend=backend, extend=False, allow_blank=True).render(views, **options)
    return [backend.to_numpy(array) for array in (frames.line_integral, frames.image, frames.window)]


def greys(integrals, white, black):
    return 255 * ((black - integrals) / (black - white)).clip(0, 1)


@pytest.mark.parametrize(("shape", "radius_px"), [((45, 51), 20), ((45, 51), None), ((3, 2), None)])
def test_image_is_linear_between_the_percentiles_in_the_field(backend, shape, radius_px):
    views = Imager.linac(shape=shape, pixel_mm=1.2, field_radius_px=radius_px).views(gantry=(0, 40), couch=15)
    inside = views.field_mask()
    for integrals, image, window in zip(*render(lumpy(), views, backend), strict=True):
        assert image.dtype == np.uint8
        assert_allclose(window, np.percentile(integrals[inside], (0.5, 99.5)), rtol=1e-5, atol=1e-7)
        assert_allclose(image, greys(integrals, *window) * inside, atol=0.501)


def test_given_window(backend):
    views = Imager.linac(shape=(20, 20), pixel_mm=3).views(gantry=(0, 40))
    integrals, image, window = render(lumpy(), views, backend, window=(0.25, 1))
    assert_array_equal(window, [(0.25, 1)] * 2)
    assert_allclose(image, greys(integrals, 0.25, 1), atol=0.501)


def test_no_frame_depends_on_its_neighbours(backend):
    views = Imager.linac(shape=(20, 20), pixel_mm=2).views(gantry=(0, 40, 90))
    assert_array_equal(render(lumpy(), views[1], backend)[1][0], render(lumpy(), views, backend)[1][1])


@pytest.mark.parametrize("hu", [AIR, 0])
def test_flat_image_stays_flat(backend, hu):
    views = Imager.linac(shape=(8, 8), pixel_mm=0.7, parallel=True).views(gantry=10)
    assert (render(np.full((30, 30, 30), hu), views, backend)[1] >= 254).all()


def test_speck_smaller_than_the_percentile_is_still_dark(backend):
    views = Imager.linac(shape=(41, 41), pixel_mm=1, parallel=True).views()
    image = render(np.zeros((1, 1, 1)), views, backend)[1][0]
    assert image[20, 20] == 0 and (image == 255).sum() == 41 * 41 - 1


def test_field_without_pixels_is_black(backend):
    views = Imager.linac(shape=(20, 20), field_radius_px=3).views().crop(0, 0, (4, 4))
    _, image, window = render(lumpy(), views, backend)
    assert not image.any() and np.isfinite(window).all()


@pytest.mark.parametrize("window", [(2, 1), (1, 1), (0, np.inf), 3])
def test_bad_window(window):
    with pytest.raises(InputError, match="window"):
        Renderer(at_origin(lumpy())).render(Imager.linac().views(), window=window)
