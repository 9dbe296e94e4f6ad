"""Holds a backend against the float64 reference and independent models of the noise."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drrsim import phantoms
from drrsim.anatomy import Patient, Volume
from drrsim.bench.peers import numpy_degradation
from drrsim.engine import METHODS, Renderer, bent_reference, reference
from drrsim.engine.attenuation import Attenuation
from drrsim.engine.backends import Backend
from drrsim.engine.bending import Displacement
from drrsim.fluoro import Degradation, FlatPanel
from drrsim.geometry import Imager, Views
from drrsim.motion import Breathing

ERROR_BOUNDS = {"trilinear": 1e-3, "siddon": 1e-4}
BENT_ERROR_BOUND = 2e-3
ANTIALIAS_ERROR_BOUND = 1e-2
_NOISE_FRAMES = 16
# These reach past the head-on view's source.
_REPEATED_SLICES = 250


def relative_rms(images: NDArray[Any], truth: NDArray[Any]) -> float:
    """That of the worst image in `[N, H, W]`."""
    return float((np.linalg.norm(images - truth, axis=(1, 2)) / np.linalg.norm(truth, axis=(1, 2))).max())


def supersampled(
    renderer: Renderer, views: Views, displacement: Displacement | None, rays: int
) -> NDArray[Any]:
    """Line integrals averaged over `rays` × `rays` points of each pixel."""
    rows, columns = views.shape
    fine = views.resized((rows * rays, columns * rays))
    integrals = renderer.backend.to_numpy(renderer.project(fine, displacement))
    return integrals.reshape(-1, rows, rays, columns, rays).mean(axis=(2, 4))


def lengthened(patient: Patient, slices: int) -> Patient:
    """With so many copies of each end slice, since the references read air beyond the array."""
    ct = patient.ct.upright()
    hu = np.pad(ct.array, ((slices, slices), (0, 0), (0, 0)), mode="edge")
    longer = Volume(hu, ct.spacing, ct.to_lps((0, 0, -slices)), ct.direction)
    return Patient(longer, None, patient.isocenter, patient.position)


@dataclass(frozen=True)
class Finding:
    backend: str
    quantity: str
    error: float
    bound: float

    @property
    def passed(self) -> bool:
        return self.error <= self.bound


class Examination:
    """The thorax phantom, with markers, from a gantry, an oblique and a head-on direction.

    The truth is found once.
    """

    def __init__(self) -> None:
        thorax = phantoms.thorax(0, spacing_mm=(3, 3, 4), tumor_diameter_mm=50)
        self._patient = patient = phantoms.insert_markers(thorax, diameter_mm=2)
        imager = Imager.linac(shape=(64, 72), pixel_mm=3, field_radius_px=35)
        self._views = views = imager.views(gantry=(20, 50, 90), couch=(0, 35, 80))
        attenuation = Attenuation().per_mm(lengthened(patient, _REPEATED_SLICES).ct)
        self._integrals = {
            name: reference.line_integrals(attenuation, views, patient, name) for name in METHODS
        }
        assert isinstance(patient.target, Volume)
        self._thickness = reference.line_integrals(patient.target.cropped(), views, patient, "trilinear")
        self._label = reference.peaks(patient.target.cropped(), views, patient) >= 0.5

        self._field = Breathing(patient).hybrid(0, weights=(1, 1))
        self._few_views = views.crop(24, 28, (16, 16))
        self._bent, _ = bent_reference.trace(attenuation, self._few_views, patient, "trilinear", self._field)

        inside, integrals = views.field_mask(), self._integrals["trilinear"]
        white, black = np.percentile(integrals[:, inside], (0.5, 99.5), axis=1)[..., None, None]
        self._image = 255 * ((black - integrals) / (black - white)).clip(0, 1) * inside
        self._clean = np.tile(np.arange(128, dtype=np.uint8) * 2, (_NOISE_FRAMES, 128, 1))
        rng = np.random.default_rng(0)
        self._noise = self._noise_moments(
            np.stack([numpy_degradation.degrade(one, rng) for one in self._clean])
        )

    def run(self, backend: Backend) -> Iterator[Finding]:
        for quantity, error, bound in self._errors(backend):
            yield Finding(backend.describe(), quantity, float(error), bound)

    def _errors(self, backend: Backend) -> Iterator[tuple[str, float, float]]:
        renderers = {method: Renderer(self._patient, method, backend) for method in METHODS}
        for method, renderer in renderers.items():
            integrals = backend.to_numpy(renderer.project(self._views))
            yield method, relative_rms(integrals, self._integrals[method]), ERROR_BOUNDS[method]
        bent = renderers["trilinear"].project(self._few_views, self._field)
        yield "bent", relative_rms(backend.to_numpy(bent), self._bent), BENT_ERROR_BOUND
        frames = renderers["trilinear"].render(self._views)
        yield "thickness", relative_rms(backend.to_numpy(frames.thickness), self._thickness), 5e-3
        yield "label", (backend.to_numpy(frames.label) != self._label).sum() / self._label.sum(), 1e-2
        yield "image", relative_rms(backend.to_numpy(frames.image), self._image), 5e-3
        degraded = Degradation.preset("synctrax")(backend.upload(self._clean), backend=backend)
        yield "noise", np.abs(self._noise_moments(backend.to_numpy(degraded)) / self._noise - 1).max(), 2e-2
        yield "panel", _flat_panel_error(backend), 2e-2

    def _noise_moments(self, degraded: NDArray[np.uint8]) -> NDArray[np.float64]:
        """Mean and spread of the added noise, well inside the field."""
        noise = (degraded.astype(np.float64) - self._clean)[:, 24:-24, 24:-24]
        return np.array([noise.mean(), noise.std()])


def _flat_panel_error(backend: Backend) -> float:
    """Behind an even slab, the photons' mean has a closed form, and their variance equals it."""
    panel, integral = FlatPanel(blur_mm=0, electronic_sd=0), 3.0
    hardened = np.log1p(panel.hardening * integral) / panel.hardening
    expected = panel.photons * np.exp(-hardened) * (1 + panel.scatter * hardened)
    slab = backend.upload(np.full((_NOISE_FRAMES, 128, 128), integral, np.float32))
    counts = backend.to_numpy(panel.counts(slab, backend=backend)).astype(np.float64)
    return np.abs(np.divide([counts.mean(), counts.var()], expected) - 1).max()
