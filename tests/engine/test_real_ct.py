"""The accuracy bounds on a full-size planning CT."""

import numpy as np
import pytest

from drrsim import Imager, Renderer
from drrsim.bench.accuracy import ERROR_BOUNDS, relative_rms
from drrsim.bench.peers import Rtk
from drrsim.engine.attenuation import Attenuation
from tests.engine.scenes import project, truth

LINAC = Imager.linac(shape=(256, 256), pixel_mm=1.6)
VIEWS = {
    "linac": LINAC.views(gantry=(0, 45, 30, 90, 60), couch=(0, 0, 50, 80, 65)),
    "synctrax": Imager.preset("synctrax").views(couch=(0, 57)),
}


@pytest.fixture(
    scope="module", params=[(name, method) for name in VIEWS for method in ERROR_BOUNDS], ids="-".join
)
def case(request, lung_patient):
    name, method = request.param
    strip = VIEWS[name].crop(112, 0, (24, 256))
    return strip, method, truth(lung_patient, strip, method)


def test_within_the_bounds_of_the_reference(backend, lung_patient, case):
    views, method, expected = case
    assert relative_rms(project(lung_patient, views, backend, method), expected) < ERROR_BOUNDS[method]


@pytest.mark.skipif(not Rtk.available(), reason="RTK is not installed")
@pytest.mark.parametrize("name", VIEWS)
def test_agrees_with_rtk(lung_patient, name):
    theirs, _ = Rtk(Attenuation().per_mm(lung_patient.ct), lung_patient, VIEWS[name], threads=2).run()
    assert relative_rms(Renderer(lung_patient, extend=False).project(VIEWS[name]), theirs) < 1e-3


def test_thickness_adds_up_to_the_tumour(lung_patient):
    views = Imager.preset("coronal").views(gantry=(0, 70), couch=(0, 40))
    thickness = Renderer(lung_patient).render(views).thickness
    np.testing.assert_allclose(thickness.sum((1, 2)) / 1000, 67.6, rtol=0.005)
