"""Sample i as a pure function of the recipe, the patients, the seed, the split and i."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from threading import Lock
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from drrsim.data import failures
from drrsim.data.augmentation import Augmenter, projected
from drrsim.data.cohort import Cohort, Patients
from drrsim.data.draws import Draws, Numbers, Purpose, image_numbers
from drrsim.data.recipes import Recipe
from drrsim.data.scenes import Scene, Studio, surround_of
from drrsim.data.schedule import Origins, Schedule
from drrsim.data.subjects import Subjects
from drrsim.engine.backends import Array, Backend
from drrsim.errors import InputError
from drrsim.fluoro.imaging import Device
from drrsim.fluoro.retouching import relit
from drrsim.geometry.views import ANGLES
from drrsim.io.paths import PathName

Item = TypeVar("Item")

DEFAULT_SAMPLES = 1024
# Together these keep a sample's number within 55 bits, which leaves room to number its images.
MAX_SAMPLES = 2**34
MAX_EPOCH = 2**20
_TRIAL_POSES = 256
# A call costs the host about a millisecond for each patient, which this much work hides.
_PIXELS_AT_ONCE, _GPU_FACTOR, _MOST_AT_ONCE = 2**21, 8, 256


class Samples(NamedTuple):
    layers: dict[str, Array]
    """`[B, C, H, W]` on the device: uint8 images, bool labels and float32 thickness."""
    facts: dict[str, NDArray[Any]]
    """On the host, as int64 or float32."""


@dataclass(frozen=True)
class Stream:
    """What fixes the endless, numbered samples. It holds no device memory, so it can be pickled."""

    recipe: Recipe
    cohort: Cohort
    draws: Draws

    @classmethod
    def of(cls, recipe: PathName | Recipe, patients: Patients, seed: int, split: str | None) -> "Stream":
        recipe, cohort = Recipe.load(recipe), Cohort(patients)
        if not len(cohort):
            raise InputError("there are no patients to draw samples from")
        draws = Draws(seed, cohort.role if split is None else split)
        if not draws.is_training:
            recipe = recipe.changed(augmentation=None, reuse=1, order={"distinct_scenes": None})
        return cls(recipe, cohort, draws)


class Take(NamedTuple):
    scene: Scene
    image: Array


class Shelf(Generic[Item]):
    """Keeps the items that were asked for last."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._items: OrderedDict[int, Item] = OrderedDict()

    def fetch(self, numbers: Numbers, make: Callable[[Numbers], Iterator[tuple[int, Item]]]) -> list[Item]:
        wanted = numbers.tolist()
        if missing := sorted(set(wanted).difference(self._items)):
            self._items.update(make(np.array(missing)))
        for number in wanted:
            self._items.move_to_end(number)
        found = [self._items[number] for number in wanted]
        while len(self._items) > self._capacity:
            self._items.popitem(last=False)
        return found


class Sampler:
    """Makes a stream's samples on one backend. It keeps `spare_scenes` more than samples in order need.

    `subjects` are those of another sampler, whose recipe prepares the same patients alike. With
    `gives_integrals`, samples have the layer `integral`.
    """

    def __init__(
        self,
        stream: Stream,
        backend: Backend,
        cache_gib: float | None,
        spare_scenes: int = 0,
        subjects: Subjects | None = None,
        gives_integrals: bool = False,
    ) -> None:
        recipe = stream.recipe
        self.backend, self._stream, self._lock = backend, stream, Lock()
        self.schedule = Schedule(recipe, len(stream.cohort), stream.draws)
        noise = recipe.degradation
        self._device = None if noise is None else noise.device(recipe.build_imager().views())
        shown = {
            "clean": recipe.task == "restoration",
            "integral": gives_integrals,
            "surround": gives_integrals,
        }
        self._hidden = {name for name, is_shown in shown.items() if not is_shown}
        keeps_integrals = gives_integrals or bool(self._device and self._device.reads_integrals)
        self._studio = Studio(recipe, stream.draws, backend, keeps_integrals)
        self._views_per_frame = recipe.views_per_frame
        self._panel, _ = self._studio.pose(np.arange(_TRIAL_POSES))
        self.subjects: Subjects = subjects or Subjects(stream.cohort, recipe, backend, self._panel, cache_gib)
        for place in filter(stream.cohort.is_in_memory, range(len(stream.cohort))):
            self.subjects.open(place)
        pixels = _PIXELS_AT_ONCE * (1 if backend.name == "cpu" else _GPU_FACTOR)
        self.efficient_count = min(max(pixels // recipe.pixels_per_sample, 1), _MOST_AT_ONCE)
        """How many samples are best made in one call."""
        # A batch may reach from one block of scenes into the next.
        capacity = 2 * recipe.scenes_at_once + spare_scenes
        self._scenes: Shelf[Scene] = Shelf(capacity * (self.schedule.uses > 1))
        self._takes: Shelf[Take] = Shelf(capacity * (self.schedule.windows > 1))

    def prepare(self) -> None:
        """Makes the first patients ready now: all of them, if they fit in the cache."""
        for place in self.schedule.patients(np.arange(len(self._stream.cohort))).tolist():
            before_bytes = self.subjects.size_bytes
            with self.subjects.using(place) as subject:
                subject.prepare()
            if 2 * self.subjects.size_bytes - before_bytes > self.subjects.most_bytes:
                break

    def make(self, numbers: Numbers) -> Samples:
        recipe, origins = self._stream.recipe, self.schedule.origins(numbers)
        with self._lock:
            takes = self._takes.fetch(origins.take, self._expose)
        augmenter = Augmenter(recipe.augmentation, self._stream.draws, numbers, self._panel)
        facts = self._facts(numbers, origins, [take.scene for take in takes], augmenter)

        channels = recipe.window.past_frames * self._views_per_frame
        runs = [slice(first, first + channels) for first in (origins.frame * self._views_per_frame).tolist()]
        sources = {"image": [take.image for take in takes]}
        for name in takes[0].scene.layers:
            if name not in self._hidden:
                sources[name] = [take.scene.layers[name] for take in takes]
        layers = {
            name: self.backend.joined([images[run] for images, run in zip(arrays, runs, strict=True)])
            for name, arrays in sources.items()
        }
        parts: dict[str, list[Array]] = {}
        for name, layer in augmenter.apply(self.backend, layers).items():
            parts.setdefault(name.split()[0], []).append(
                layer.reshape(len(numbers), channels, *layer.shape[-2:])
            )
        return Samples(
            {name: self.backend.joined(own, axis=1) if own[1:] else own[0] for name, own in parts.items()},
            facts,
        )

    def _shoot(self, scenes: Numbers) -> Iterator[tuple[int, Scene]]:
        places, (views, phase_shares) = self.schedule.patients(scenes), self._studio.pose(scenes)
        # Those at hand go first, before others can push them out of the cache.
        for place in sorted(dict.fromkeys(places.tolist()), key=lambda place: place not in self.subjects):
            is_own, number = places == place, self._stream.cohort.numbers[place]
            own = scenes[is_own], views[is_own.repeat(self._views_per_frame)], phase_shares[is_own]
            with self.subjects.using(place) as subject:
                shot = list(self._studio.shoot(subject, number, *own))
            yield from shot

    def _expose(self, takes: Numbers) -> Iterator[tuple[int, Take]]:
        settings, draws = self._stream.recipe.failures, self._stream.draws
        scenes = self._scenes.fetch(self.schedule.scenes(takes), self._shoot)
        images = self.backend.joined([scene.layers["clean"] for scene in scenes])
        count, backend, device = len(images) // len(takes), self.backend, self._device

        def lit(images: Array) -> Array:
            if not settings.scatter.probability and not settings.inhale.probability:
                return images
            lights = failures.lights(settings, draws, takes, np.array([scene.inhale for scene in scenes]))
            return relit(
                backend, images, self._panel, *(part.repeat(self._views_per_frame) for part in lights)
            )

        degraded = images = lit(images)
        if device is not None:
            degraded = self._degraded(device, scenes, images, image_numbers(takes, count))
            degraded = lit(degraded) if device.reads_integrals else degraded
        share = self._stream.recipe.degraded_share
        chances = draws.uniform(Purpose.SPARING, takes, 1)[0] if share < 1 else np.zeros(len(takes))
        for place, (number, scene) in enumerate(zip(takes.tolist(), scenes, strict=True)):
            shown = degraded if chances[place] < share else images
            yield number, Take(scene, shown[place * count : (place + 1) * count])

    def _degraded(self, device: Device, scenes: list[Scene], images: Array, numbers: Numbers) -> Array:
        recipe, backend, seed = self._stream.recipe, self.backend, self._stream.draws.key(Purpose.DEGRADATION)
        count, parts = len(images) // len(scenes), []
        # Each sequence keeps the window of its own first frame.
        is_sequence = recipe.frames_per_scene > 1
        for first in range(0, len(scenes), step := 1 if is_sequence else len(scenes)):
            own, run = scenes[first : first + step], slice(first * count, (first + step) * count)
            integrals = surround = None
            if device.reads_integrals:
                integrals = backend.joined([scene.layers["integral"] for scene in own])
                if recipe.crop_px is not None:
                    surround = surround_of(
                        recipe, backend.joined([scene.layers["surround"] for scene in own])
                    )
            leading = self._views_per_frame if is_sequence else None
            parts.append(
                device.images(
                    backend, images[run], integrals, seed, numbers[run], surround, leading_images=leading
                )
            )
        return backend.joined(parts) if parts[1:] else parts[0]

    def _facts(
        self, numbers: Numbers, origins: Origins, scenes: list[Scene], augmenter: Augmenter
    ) -> dict[str, NDArray[Any]]:
        task, window = self._stream.recipe.task, self._stream.recipe.window
        records = np.array([scene.facts for scene in scenes], self._studio.facts_dtype)
        span = window.past_frames + window.future_frames
        runs = [
            (scene, slice(first, first + span))
            for scene, first in zip(scenes, origins.frame.tolist(), strict=True)
        ]
        target_mm = None if task == "restoration" else np.array([scene.target_mm[run] for scene, run in runs])
        matrices, seen_mm = augmenter.move(records["matrix"], target_mm)

        # Only a task with several frames or views has an axis for them.
        frames = slice(window.past_frames) if task == "forecasting" else 0
        views = slice(None) if task == "regression" else 0
        facts: dict[str, NDArray[Any]] = {"index": numbers, "scene": origins.scene, "frame": origins.frame}
        facts |= {name: records[name] for name in ("patient", "phase", *ANGLES, "shift_mm", "isocenter_mm")}
        facts |= {name: records[name][:, views] for name in ("tube", "truncated_share")}
        facts["matrix"] = matrices[:, views]
        facts["inhale"] = np.array([scene.inhale[run] for scene, run in runs])[:, frames]
        if target_mm is not None and seen_mm is not None:
            position_mm = seen_mm - records["isocenter_mm"][:, None]
            facts |= {"target_mm": target_mm[:, frames], "position_mm": position_mm[:, frames]}
            facts["target_px"] = projected(matrices, target_mm)[:, frames, views]
            if task == "forecasting":
                facts["future_mm"] = position_mm[:, window.past_frames :]
        return {
            name: values.astype(np.float32 if values.dtype == float else np.int64)
            for name, values in facts.items()
        }
