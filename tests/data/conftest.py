import pytest

from drrsim import phantoms
from drrsim.motion import build


@pytest.fixture(scope="session")
def cohort():
    return [build(phantoms.thorax(seed, spacing_mm=8)) for seed in range(3)]
