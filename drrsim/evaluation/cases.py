"""What a run is tested on: whole frames from the test stream, with a table shift that it is not told."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drrsim.arguments import Floats
from drrsim.data.cohort import Cohort
from drrsim.data.draws import Draws, Numbers, Purpose
from drrsim.data.recipes.profile import Profile
from drrsim.data.recipes.variation import Scans
from drrsim.data.samples import Sampler, Samples, Stream
from drrsim.data.scenes import surround_of, whole_panels
from drrsim.data.stored.manifest import describe_patient
from drrsim.engine import Renderer
from drrsim.engine.backends import Backend, CpuBackend
from drrsim.evaluation.template import TemplateMatcher
from drrsim.fluoro import Degradation, FlatPanel
from drrsim.fluoro.retouching import softened
from drrsim.geometry import Setup, Views
from drrsim.geometry.views import ANGLES
from drrsim.phantoms import remove_tumor
from drrsim.recorded.depth import Spread
from drrsim.tracking.run import Run
from drrsim.training.survey import LEAST_SHIFT_MM

Images = NDArray[np.uint8]

VARIANCES = (5, 15, 25)
CONDITIONS = ("clean", *(f"variance {variance}" for variance in VARIANCES), "degraded")
SEQUENCE_RATE_HZ, SEQUENCE_FRAMES = 30, 150
_ASTRAY_MM = 80


@dataclass(frozen=True)
class Case:
    number: int
    place: int
    """The patient's, in the cohort."""
    images: Images
    labels: NDArray[np.bool_]
    views: Views
    """With no shift."""
    offset_mm: Floats
    """The target's true place, from the machine's isocentre along LPS."""
    inhale: float
    integrals: NDArray[np.float32] | None = None
    """What a flat panel makes its images of."""
    surround: NDArray[np.float32] | None = None
    """The same for the whole panel, if the images are a crop of it."""


@dataclass(frozen=True)
class Plan:
    """What is known of a patient in a pose before any frame is taken."""

    setup: Setup
    offset_mm: Floats
    matcher: TemplateMatcher
    spread: Spread


class Cases:
    def __init__(
        self,
        run: Run,
        cohort: Cohort,
        seed: int,
        backend: Backend,
        energy_kev: float | None,
        degrade: str | None,
        noise_scale: float,
    ) -> None:
        assert run.reach is not None
        self._run, self._reach = run, run.reach
        self._cohort, self._seed, self._backend = cohort, seed, backend
        self.recipe = run.recipe.unspoilt().changed(
            pose={"max_shift_mm": max(run.recipe.pose.max_shift_mm, LEAST_SHIFT_MM)},
            render={} if energy_kev is None else {"energy_kev": energy_kev},
            label={"thickness": False},
            # One patient after another, which reads each of them once.
            order={"patients_at_once": 1, "scenes_at_once": 1},
        )
        self._sampler = Sampler(
            Stream.of(self.recipe, cohort, seed, "test"), backend, None, gives_integrals=True
        )
        self.subjects, self._draws, self._host = self._sampler.subjects, Draws(seed, "test"), CpuBackend()
        noise = run.recipe.changed(degradation=degrade).degradation if degrade else run.recipe.degradation
        self.noise = noise or Profile()
        device = self.noise.device(run.imager.views())
        self._device = replace(device, degradation=_louder(device.degradation, noise_scale))
        self.noise_scale = noise_scale
        self.voxels_sha256: dict[int, str] = {}
        self.plan = lru_cache(4)(self._plan)

    def pairs(self, numbers: Numbers) -> Iterator[Case]:
        for place in set(self._places(numbers).tolist()) - self.voxels_sha256.keys():
            with self.subjects.using(place) as subject:
                self.voxels_sha256[place] = describe_patient(place, subject.held)["voxels_sha256"]
        return self._cases(self._sampler.make(numbers))

    def order(self, count: int) -> Numbers:
        """The first pairs' numbers, patient by patient."""
        return np.argsort(self._places(np.arange(count)), kind="stable")

    def sequences(self) -> Iterator[list[Case]]:
        """Of irregular breathing, without end."""
        motion = {"signal": "irregular", "rate_hz": SEQUENCE_RATE_HZ, "frames": SEQUENCE_FRAMES}
        recipe = self.recipe.changed(
            motion={"kind": "breathing", "model": self.recipe.motion.model, **motion}
        )
        subjects = None if isinstance(self.recipe.motion, Scans) else self.subjects
        sampler = Sampler(
            Stream.of(recipe, self._cohort, self._seed, "test"), self._backend, None, 0, subjects, True
        )
        numbers = np.arange(SEQUENCE_FRAMES)
        while True:
            yield list(
                self._cases(sampler.make(numbers[np.argsort(sampler.schedule.origins(numbers).frame)]))
            )
            numbers = numbers + SEQUENCE_FRAMES

    def seen(self, case: Case, number: int, condition: str) -> Images:
        images = case.images
        indices = number * len(images) + np.arange(len(images))
        if condition == "degraded" and (case.integrals is not None or not self._device.reads_integrals):
            surround = None if case.surround is None else surround_of(self.recipe, case.surround)
            seed = self._draws.key(Purpose.DEGRADATION)
            return self._device.images(self._host, images, case.integrals, seed, indices, surround)
        if condition in ("clean", "degraded"):
            return images
        noise_sd = np.full(len(images), float(condition.split()[1]) ** 0.5)
        return softened(
            self._host, images, 0 * noise_sd, noise_sd, self._draws.key(Purpose.ADDED_NOISE), indices
        )

    def traps(self, cases: list[Case]) -> Iterator[tuple[str, Case]]:
        """Versions of one patient's `cases` that hold no position."""
        with self.subjects.using(cases[0].place) as subject:
            whole, render = subject.renderer(0), self.recipe.render
            still, _ = subject.shown(0)
            cleared = Renderer(
                remove_tumor(still),
                backend=self._backend,
                energy_kev=render.energy_kev,
                extend=render.extend,
                allow_blank=True,
            )
        beyond_mm = (
            np.linalg.norm(np.subtract(self._reach.high_mm, self._reach.low_mm)) + self._reach.margin_mm
        )
        for case in cases:
            rng = self._draws.generator(Purpose.STRAYING, case.number)
            direction = rng.normal(size=3)
            direction /= np.linalg.norm(direction)
            near_mm, far_mm = rng.uniform(0, LEAST_SHIFT_MM), beyond_mm + rng.uniform(0, _ASTRAY_MM)
            for name, renderer, shift_mm in (("removed", cleared, near_mm), ("outside", whole, far_mm)):
                views = self._views(case.views.poses[0], shift_mm * direction)
                frames = renderer.render(views)
                images, integrals = map(self._backend.to_numpy, (frames.image, frames.line_integral))
                surround = None
                if case.surround is not None:
                    surround = self._backend.to_numpy(renderer.project(whole_panels(self.recipe, views)))
                yield name, replace(case, images=images, integrals=integrals, surround=surround)
            if len(case.images) > 1 and case.integrals is not None:
                images, integrals = np.roll(case.images, 1, axis=0), np.roll(case.integrals, 1, axis=0)
                surround = None if case.surround is None else np.roll(case.surround, 1, axis=0)
                yield "swapped", replace(case, images=images, integrals=integrals, surround=surround)
            yield "blank", replace(case, images=np.full_like(case.images, rng.integers(256)), integrals=None)

    def _places(self, numbers: Numbers) -> Numbers:
        schedule = self._sampler.schedule
        return schedule.patients(schedule.origins(numbers).scene)

    def _cases(self, samples: Samples) -> Iterator[Case]:
        layers = {name: self._backend.to_numpy(layer) for name, layer in samples.layers.items()}
        for row in range(len(layers["image"])):
            own = {name: layer[row] for name, layer in layers.items()}
            facts = {name: values[row] for name, values in samples.facts.items()}
            yield Case(
                int(facts["index"]),
                self._cohort.numbers.index(facts["patient"]),
                own["image"],
                own["label"],
                self._views(facts),
                facts["position_mm"].astype(float),
                float(facts["inhale"]),
                own["integral"],
                own.get("surround"),
            )

    def _views(self, angles: Any, shift_mm: Any = (0, 0, 0)) -> Views:
        gantry, couch, pitch, roll = (angles[name] for name in ANGLES)
        return self._run.imager.views(gantry, couch, pitch, roll, shift_mm)

    def _plan(self, place: int, *angles_deg: float) -> Plan:
        views, to_numpy = self._run.imager.views(*angles_deg), self._backend.to_numpy
        with self.subjects.using(place) as subject:
            frames, setup = subject.renderer(0).render(views), subject.setup
            spread = Spread.of(subject.breathing) if len(views) == 1 else Spread()
        offset_mm = to_numpy(frames.target_mm)[0] - setup.isocenter
        travel_mm = np.abs(np.subtract([self._reach.low_mm, self._reach.high_mm], offset_mm)).max()
        image, label, target_px = (
            to_numpy(layer) for layer in (frames.image, frames.label, frames.target_px)
        )
        return Plan(
            setup,
            offset_mm,
            TemplateMatcher(image, label, target_px, views, setup, travel_mm + self._reach.margin_mm, spread),
            spread,
        )


def _louder(noise: Degradation | FlatPanel, scale: float) -> Degradation | FlatPanel:
    if isinstance(noise, FlatPanel):
        return noise.with_photons(min(noise.photons / max(scale**2, 1e-9), 1e8))
    low, high = noise.amplitude.base
    amplitude = replace(
        noise.amplitude, base=(scale * low, scale * high), maximum=scale * noise.amplitude.maximum
    )
    return replace(noise, amplitude=amplitude, sharp_sd=scale * noise.sharp_sd)
