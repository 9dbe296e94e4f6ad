"""From Hounsfield units to attenuation, stored in 16 bits with water at 1000."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from drrsim.anatomy import Volume
from drrsim.anatomy.patient import AIR_HU
from drrsim.arguments import within

# About the mean energy of a 100 kVp imaging beam.
DEFAULT_ENERGY_KEV = 50.0
WATER_COUNTS = 1000

# The mean energy of a 120 kVp scan, at which the CT's numbers are taken to hold.
_SCAN_ENERGY_KEV = 70.0
# NIST's mass attenuation coefficients in cm²/g, times density: water, and ICRU 44 cortical bone.
_ENERGIES_KEV = np.array([30.0, 40, 50, 60, 80, 100, 150])
_WATER_PER_MM = np.array([0.3756, 0.2683, 0.2269, 0.2059, 0.1837, 0.1707, 0.1505]) / 10
_BONE_PER_MM = np.array([1.331, 0.6655, 0.4242, 0.3148, 0.2229, 0.1855, 0.1480]) * 1.92 / 10


class Attenuation:
    """Linear in HU from air to water. Above that, a voxel is a mixture of water and cortical bone."""

    def __init__(self, energy_kev: float = DEFAULT_ENERGY_KEV) -> None:
        energy = within("energy_kev", energy_kev, _ENERGIES_KEV[0], _ENERGIES_KEV[-1])
        self.water_per_mm = _at_energy(_WATER_PER_MM, energy)
        self.per_mm_per_count = self.water_per_mm / WATER_COUNTS
        self.bone_slope = _bone_excess(energy) / _bone_excess(_SCAN_ENERGY_KEV)

    def counts(self, hu: NDArray[Any]) -> NDArray[np.uint16]:
        values = hu.astype(np.float32)
        values += np.maximum(values, 0) * np.float32(self.bone_slope - 1)
        values += np.float32(0.5 - AIR_HU)
        return values.clip(0, np.iinfo(np.uint16).max, out=values).astype(np.uint16)

    def per_mm(self, ct: Volume) -> Volume:
        """The float32 attenuation that the kernels integrate, for references and other projectors."""
        values = self.counts(ct.array) * np.float32(self.per_mm_per_count)
        return ct.with_array(values)


def _at_energy(table: NDArray[np.float64], energy_kev: float) -> float:
    return float(np.exp(np.interp(np.log(energy_kev), np.log(_ENERGIES_KEV), np.log(table))))


def _bone_excess(energy_kev: float) -> float:
    return _at_energy(_BONE_PER_MM, energy_kev) / _at_energy(_WATER_PER_MM, energy_kev) - 1
