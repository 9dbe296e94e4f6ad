"""From views to batches for the writers: the part that `render` and `simulate` share."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import drrsim
from drrsim.anatomy import Patient, Volume
from drrsim.arguments import one_of, whole
from drrsim.cli.aiming import Aim
from drrsim.cli.display import with_progress
from drrsim.engine import Renderer
from drrsim.engine.attenuation import DEFAULT_ENERGY_KEV, Attenuation
from drrsim.engine.backends import Backend
from drrsim.engine.renderer import METHODS
from drrsim.engine.target import LabelOptions
from drrsim.errors import InputError
from drrsim.fluoro import Degradation
from drrsim.fluoro.batches import MAX_SEED
from drrsim.fluoro.colour import colourise
from drrsim.geometry import Views
from drrsim.io.output import Batch

# Views are rendered and written this many pixels at a time.
_BATCH_PIXELS = 1 << 21


@dataclass(frozen=True)
class Technique:
    """How images are made. It refuses on construction, so that a caller finds out before the slow work."""

    imager: str
    method: str = "trilinear"
    antialias: bool | None = False
    """None asks for it where the method allows."""
    energy_kev: float = DEFAULT_ENERGY_KEV
    label_threshold_mm: float | None = None
    label_opening_px: int = 0
    label_closing_px: int = 0
    window: list[float] | None = None
    degrade: str | None = None
    seed: int = 0
    colour: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "method", one_of("method", self.method, METHODS))
        if self.antialias and self.method != "trilinear":
            raise InputError("--antialias blurs the volume, so it needs --method trilinear")
        Attenuation(self.energy_kev)
        LabelOptions(self.label_threshold_mm, self.label_opening_px, self.label_closing_px)
        if self.degrade is not None:
            Degradation.preset(self.degrade)
            whole("seed", self.seed, 0, MAX_SEED)


class Exposure:
    def __init__(self, technique: Technique, patient: Patient, aim: Aim, backend: Backend) -> None:
        self.technique, self.patient, self.aim, self._backend = technique, patient, aim, backend
        self.views = views = aim.views
        antialias = technique.method == "trilinear" if technique.antialias is None else technique.antialias
        self._renderer = Renderer(
            patient, technique.method, backend, energy_kev=technique.energy_kev, antialias=antialias
        )
        self._degradation = None
        if technique.degrade is not None:
            self._degradation = Degradation.preset(technique.degrade).with_field_of(views)
        self.settings: dict[str, Any] = {
            "version": drrsim.__version__,
            "backend": backend.describe(),
            "views": len(views),
            "shape": views.shape,
            "parallel": views.parallel,
            "field_radius_px": views.field_radius_px,
            "isocenter_mm": patient.isocenter.tolist(),
            "position": patient.position,
            "structures": list(patient.structures),
            **aim.settings,
            **asdict(technique),
            "antialias": antialias,
        }

    def runs(self, count: int, tubes: int = 1, description: str = "Rendering") -> Iterator[slice]:
        """Divides `count` items of `tubes` views each into batches."""
        step = max(1, _BATCH_PIXELS // (tubes * self.views.shape[0] * self.views.shape[1]))
        for first in with_progress(range(0, count, step), description):
            yield slice(first, min(first + step, count))

    def batch(
        self,
        views: Views,
        noise_index: int,
        fields: Sequence[Volume] | None = None,
        window: list[float] | None = None,
        truncated_share: float | None = None,
    ) -> Batch:
        """`noise_index` is that of the first view. `window` serves unless the technique has one."""
        technique, backend = self.technique, self._backend
        frames = self._renderer.render(
            views,
            fields,
            technique.label_threshold_mm,
            label_opening_px=technique.label_opening_px,
            label_closing_px=technique.label_closing_px,
            window=technique.window or window,
        )
        degrade = self._degradation
        degraded = degrade and degrade(frames.image, technique.seed, noise_index, backend=backend)
        batch = Batch.from_frames(frames, degraded, self.patient, backend, truncated_share)
        if technique.colour:
            batch.layers["colour"] = colourise(batch.layers[batch.picture_layer])
        return batch
