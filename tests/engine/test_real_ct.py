"""The accuracy bounds on a full-size planning CT."""

from functools import cache

import numpy as np
import pytest

from drrsim import Imager, Renderer
from drrsim.bench.accuracy import ERROR_BOUNDS, relative_rms
from tests.engine.scenes import project, truth

LINAC = Imager.linac(shape=(256, 256), pixel_mm=1.6)
VIEWS = {
    "linac": LINAC.views(gantry=(0, 45, 30, 90, 60), couch=(0, 0, 50, 80, 65)),
    "synctrax": Imager.preset("synctrax").views(couch=(0, 57)),
}


@pytest.fixture(scope="session")
def case(lung_patient):
    """A cache, since pytest would find each truth again for each backend."""

    @cache
    def find(name, method):
        strip = VIEWS[name].crop(112, 0, (24, 256))
        return strip, truth(lung_patient, strip, method)

    return find


@pytest.mark.parametrize("method", ERROR_BOUNDS)
@pytest.mark.parametrize("name", VIEWS)
def test_within_the_bounds_of_the_reference(backend, lung_patient, case, name, method):
    views, expected = case(name, method)
    assert relative_rms(project(lung_patient, views, backend, method), expected) < ERROR_BOUNDS[method]


def test_thickness_adds_up_to_the_tumour(lung_patient):
    views = Imager.preset("coronal").views(gantry=(0, 70), couch=(0, 40))
    thickness = Renderer(lung_patient).render(views).thickness
    np.testing.assert_allclose(thickness.sum((1, 2)) / 1000, 67.6, rtol=0.005)
