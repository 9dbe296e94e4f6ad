import numpy as np
import pytest

from drrsim.anatomy import Patient, Volume
from drrsim.errors import InputError

CT = Volume(np.zeros((5, 5, 5), np.int16), (1, 2, 3))


def mask(value):
    return Volume(np.full((1, 1, 3), value), (1, 1, 1), origin=(1, 1, 1))


def test_the_isocentre_is_given_else_the_centroid_else_the_centre():
    np.testing.assert_allclose(Patient(CT, mask(True), (7, 8, 9)).isocenter, (7, 8, 9))
    np.testing.assert_allclose(Patient(CT, mask(True)).isocenter, (2, 1, 1))
    np.testing.assert_allclose(Patient(CT).isocenter, (2, 4, 6))


def test_a_plain_ct_is_one_phase():
    patient = Patient(CT, position="ffp")
    assert (patient.phases, patient.position) == ([CT], "FFP")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ct": CT.array}, "must be a drrsim.Volume"),
        ({"ct": Volume(np.zeros((2, 2, 2, 3)), (1, 1, 1))}, "not of shape"),
        ({"target": mask(0)}, "empty"),
        ({"target": mask(255)}, "0 … 1"),
        ({"target": mask(np.nan)}, "NaN"),
        ({"isocenter": (1, 2)}, "3 numbers"),
        ({"position": "HFDL"}, "HFDL"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        Patient(**{"ct": CT, **arguments})
