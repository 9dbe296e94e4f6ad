"""Yan et al.'s model of fluoroscopic noise and blur."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from drrsim import _native
from drrsim.arguments import MAX_SEED, Floats, finite, one_of, positive, whole
from drrsim.engine.backends import Array, Backend
from drrsim.engine.backends.arrays import apply_where_stored
from drrsim.errors import InputError
from drrsim.fluoro import synctrax
from drrsim.fluoro.batches import batch_shape, noise_indices
from drrsim.fluoro.flat_panel import FlatPanel
from drrsim.fluoro.gaussian import checked_weights
from drrsim.geometry import Imager, Views

# The beam's offset, the flat radius and the field are in pixels of an image with this shorter side.
REFERENCE_PX = 256
FLAT_PANEL = "flat-panel"


@dataclass(frozen=True, eq=False)
class NoiseMap:
    """A noise level for each pixel. It rises from a base, drawn for each image from the range `base`, to
    `maximum` at the peak of `by_grey` (256 values) in the corner farthest from the beam.

    At the beam it rises only by `center_share` of that. By default this is Yan et al.'s, which the base sets.
    """

    base: tuple[float, float]
    maximum: float
    by_grey: Floats = field(default_factory=lambda: np.ones(256), repr=False)
    center_share: float | None = None

    def __post_init__(self) -> None:
        curve = finite("by_grey", self.by_grey, (256,))
        if curve.min() < 0 or curve.max() == 0:
            raise InputError("by_grey must not be negative, or zero throughout")
        low, high = finite("base", self.base, (2,))
        if not 0 <= low <= high <= finite("maximum", self.maximum, ()):
            raise InputError(f"a noise map needs 0 ≤ base ≤ maximum, not {self.base} and {self.maximum}")

        if self.center_share is not None and finite("center_share", self.center_share, ()) < 0:
            raise InputError(f"center_share must not be negative, but is {self.center_share}")

    def to_native(self) -> _native.NoiseMap:
        return _native.NoiseMap(
            self.by_grey / np.max(self.by_grey), self.base, self.maximum, self.center_share
        )


@dataclass(frozen=True, eq=False)
class Degradation:
    """Two layers of noise on one random mask, as in Yan et al.'s Algorithm 1. Levels are greys of 0 … 255.

    Start from `preset`, and change fields with `dataclasses.replace`.
    """

    probability: NoiseMap
    """That a pixel is in the mask."""
    amplitude: NoiseMap
    """The standard deviation of the diffuse layer, before its blur."""
    diffuse_mean: float
    sharp_mean: float
    sharp_sd: float
    diffusion_sigma_px: float = 2.0
    mist_sigma_px: float = 1.47
    mist_share: float = 0.0
    """How much of the noisy image is replaced by its blur. Algorithm 1 has no such step."""
    beam_offset_sd_px: float = math.sqrt(30)
    flat_radius_px: tuple[float, float] = (103.0, 113.0)
    field_radius_px: float | None = 124.0
    sharp_per_amplitude: float = 0.0
    """The sharp layer's deviation is `sharp_sd` and this much of the amplitude."""
    beam_center_px: tuple[float, float] = (0.0, 0.0)
    """Right and down from the image's centre."""

    def __post_init__(self) -> None:
        for name in (
            "diffuse_mean",
            "sharp_mean",
            "sharp_sd",
            "sharp_per_amplitude",
            "beam_offset_sd_px",
            "mist_share",
        ):
            finite(name, getattr(self, name), ())
        finite("beam_center_px", self.beam_center_px, (2,))
        positive("flat_radius_px", self.flat_radius_px, (2,))
        if self.field_radius_px is not None:
            positive("field_radius_px", self.field_radius_px, ())
        if self.probability.maximum > 1 or not 0 <= self.mist_share <= 1:
            raise InputError("the noise's probability and mist_share must lie in 0 … 1")
        _ = self._model  # Checks the blurs now, not at the first image.

    @classmethod
    def preset(cls, name: str) -> Any:
        """`synctrax` is Yan et al.'s model, and `gaussian` the uniform noise that they compare it with.

        `flat-panel` is a `FlatPanel`, which takes line integrals.
        """
        name = one_of("degradation", name, PRESETS)
        return FlatPanel() if name == FLAT_PANEL else cls(**_PRESETS[name])

    @classmethod
    def calibrate(cls, frames: "Sequence[ArrayLike] | ArrayLike") -> "Degradation":
        """The noise of a device, from its frames of a still phantom: uint8 or uint16, or floats in 0 … 1."""
        from drrsim.fluoro.calibration import calibrate_intensifier, taken_as_they_are

        with taken_as_they_are():
            return calibrate_intensifier(frames).degradation

    def with_field_of(self, imager: Imager | Views) -> "Degradation":
        """The same noise inside this imager's field, so that it blacks out nothing that has a label."""
        radius_px = imager.field_radius_px
        return replace(self, field_radius_px=radius_px and radius_px * REFERENCE_PX / min(imager.shape))

    def __call__(
        self, images: Array, seed: int = 0, first_index: ArrayLike = 0, *, backend: Backend | None = None
    ) -> Array:
        """Degrade uint8 `[N, H, W]`, on the device that holds it, into an array of the same kind.

        The noise of image i depends only on `seed` and `first_index + i`, or `first_index[i]` of an array.
        """
        return self._apply(self._model.degrade, "uint8", (), images, seed, first_index, backend)

    def noise_maps(
        self, images: Array, seed: int = 0, first_index: ArrayLike = 0, *, backend: Backend | None = None
    ) -> Array:
        """The probability and amplitude that the same call would use, float32 `[N, 2, H, W]`."""
        return self._apply(self._model.noise_maps, "float32", (2,), images, seed, first_index, backend)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_model"}

    @cached_property
    def _model(self) -> _native.NoiseModel:
        return _native.NoiseModel(
            probability=self.probability.to_native(),
            amplitude=self.amplitude.to_native(),
            beam_center_px=self.beam_center_px,
            sharp_per_amplitude=self.sharp_per_amplitude,
            beam_offset_sd_px=self.beam_offset_sd_px,
            flat_radius_px=self.flat_radius_px,
            diffuse_mean=self.diffuse_mean,
            sharp_mean=self.sharp_mean,
            sharp_sd=self.sharp_sd,
            mist_share=self.mist_share,
            diffusion_weights=checked_weights(
                "diffusion_sigma_px", self.diffusion_sigma_px, _native.DIFFUSION_RADIUS
            ),
            mist_weights=checked_weights("mist_sigma_px", self.mist_sigma_px, _native.MIST_RADIUS),
        )

    def _apply(
        self,
        kernel: Callable[..., _native.Launch],
        dtype: str,
        channels: tuple[int, ...],
        images: Array,
        seed: int,
        first_index: ArrayLike,
        backend: Backend | None,
    ) -> Array:
        count, rows, columns = batch_shape(images, "images", "uint8")
        seed = whole("seed", seed, 0, MAX_SEED)
        indices = noise_indices(first_index, count)
        scale = min(rows, columns) / REFERENCE_PX
        radius_px = None if self.field_radius_px is None else self.field_radius_px * scale
        circle = _native.Field(((columns - 1) / 2, (rows - 1) / 2), radius_px)

        def run(backend: Backend, clean: Array) -> Array:
            result = backend.empty((count, *channels, rows, columns), dtype)
            keys = seed, backend.capsule(backend.upload(indices))
            backend.run(kernel(backend.capsule(clean), circle, backend.capsule(result), scale, *keys))
            return result

        return apply_where_stored(run, images, backend)


# The paper's Table 2 gives the bases. The other values are from the authors' program.
_PRESETS: dict[str, dict[str, Any]] = {
    "synctrax": {
        "probability": NoiseMap((0.35, 0.37), 0.92, synctrax.PROBABILITY_BY_GREY),
        "amplitude": NoiseMap((1.8, 2.0), 16.0, synctrax.AMPLITUDE_BY_GREY),
        "diffuse_mean": 7.0,
        "sharp_mean": 6.0,
        "sharp_sd": 8.0,
    },
    "gaussian": {
        "probability": NoiseMap((1.0, 1.0), 1.0),
        "amplitude": NoiseMap((0.0, 0.0), 0.0),
        "diffuse_mean": 0.0,
        "sharp_mean": 8.9,
        "sharp_sd": 2.98,
        "mist_share": 0.5,
    },
}
PRESETS = (*_PRESETS, FLAT_PANEL)
