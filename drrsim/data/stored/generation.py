"""Writing a recipe's samples to disk."""

import hashlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np

from drrsim.anatomy.structure_names import NameFromFile
from drrsim.arguments import one_of, whole
from drrsim.data.batches import ahead, each_sample
from drrsim.data.cohort import Patients
from drrsim.data.ranks import find_rank, own_backend, own_threads
from drrsim.data.recipes import Recipe
from drrsim.data.samples import DEFAULT_SAMPLES, MAX_SAMPLES, Sampler, Stream
from drrsim.data.stored import manifest
from drrsim.data.stored.layouts import LAYOUTS, Encoded, Layout, sha256_of
from drrsim.data.stored.members import Arrays
from drrsim.data.stored.preview import PREVIEW, preview, samples_shown
from drrsim.data.stored.site import Site
from drrsim.engine.backends import Backend
from drrsim.errors import InputError
from drrsim.io.output.encoding import png_bytes
from drrsim.io.paths import IMAGE_SUFFIXES, PathName, writing
from drrsim.progress import Progress, unreported
from drrsim.stops import resumable

MAX_SHARDS = 1_000_000
MAX_SAMPLES_PER_SHARD = 100_000
_MASK_SUFFIXES = (*IMAGE_SUFFIXES, ".dcm")


@dataclass(frozen=True)
class Outcome:
    """What one process did. The dataset is complete once the last rank has finished."""

    written_samples: int
    kept_samples: int
    is_complete: bool
    backend: str


def generate(
    recipe: PathName | Recipe,
    patients: Patients,
    output: PathName,
    *,
    samples: int = DEFAULT_SAMPLES,
    seed: int = 0,
    split: str | None = None,
    layout: str = "webdataset",
    samples_per_shard: int = 1000,
    backend: str | Backend = "auto",
    device: object = None,
    threads: int | None = None,
    cache_gib: float | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    progress: Progress | None = None,
) -> Outcome:
    """Writes samples 0 … `samples` − 1 into the folder `output`, as `webdataset` shards or for `nnunet`.

    Called again, it writes only the shards that are missing or damaged. The other arguments are those of
    `Loader`, and `progress(items, description)`, such as `tqdm`, wraps each slow loop.
    """
    samples, progress = whole("samples", samples, 1, MAX_SAMPLES), progress or unreported
    size = whole("samples_per_shard", samples_per_shard, 1, MAX_SAMPLES_PER_SHARD)
    part_count = whole("the number of shards", -(-samples // size), 1, MAX_SHARDS)
    stream, layout = Stream.of(recipe, patients, seed, split), one_of("layout", layout, LAYOUTS)
    channels = stream.recipe.label.structures
    _refuse_file_names(name for name in channels if any(one in name.lower() for one in _MASK_SUFFIXES))
    own_rank = find_rank(rank, world_size)
    files, own_parts = LAYOUTS[layout](stream, samples), own_rank.share(part_count)
    site, device_backend = Site(Path(output).expanduser()), own_backend(backend, device, threads)
    plan = manifest.plan_of(stream, device_backend, layout, samples, size)
    site.check(plan)

    def numbers_of(part: int) -> range:
        return range(part * size, min((part + 1) * size, samples))

    with (
        resumable(lambda: f"Every finished shard is kept in {site.folder}."),
        site.locked_for(own_rank.number),
    ):
        sampler, plan["patients"] = Sampler(stream, device_backend, cache_gib), []
        for place in progress(range(len(stream.cohort)), "Reading patients"):
            patient = sampler.subjects.open(place)
            own_names = (one_of("structure", name, patient.structures) for name in channels)
            _refuse_file_names(name for name in own_names if isinstance(name, NameFromFile))
            plan["patients"].append(manifest.describe_patient(stream.cohort.numbers[place], patient))
            sampler.subjects.offer(place, patient)

        writer = _Writer(sampler, stream.recipe, files, site, own_threads(threads))
        # Made before the folder is claimed, so that a recipe that cannot be rendered leaves it free.
        sheet = png_bytes(np.asarray(preview(*writer.first_samples(samples)))) if 0 in own_parts else None
        with writing(site.folder):
            found = site.claim(plan)
            known = found.get("sha256", {})
            site.sweep({*map(str, own_parts), *[PREVIEW] * (sheet is not None)})
            missing = [
                part
                for part in progress(own_parts, "Checking shards")
                if not (sha256 := known.get(files.part_name(part)) or site.receipt(str(part)))
                or not files.is_whole(site.folder, files.part_name(part), sha256)
            ]
            if sheet is not None:
                site.add(PREVIEW, site.differing({PREVIEW: sheet}))
                if not known:
                    site.sign(PREVIEW, hashlib.sha256(sheet).hexdigest())
            writer.write({part: numbers_of(part) for part in missing}, known, progress)
            _finish(site, found, files, part_count)
    written = sum(len(numbers_of(part)) for part in missing)
    kept = sum(len(numbers_of(part)) for part in own_parts) - written
    return Outcome(written, kept, site.is_complete, device_backend.describe())


def _refuse_file_names(channels: Iterable[str]) -> None:
    for name in channels:
        raise InputError(
            f"the manifest would store {name!r} of label.structures, and a file's name may be a patient's. "
            "Give the mask a name for the recipe to use: load it with structures={'heart': path}, or save "
            "the patient with drrsim motion --structure heart=a.nii.gz"
        )


class _Writer:
    """One thread renders, a pool encodes, and the caller's thread writes."""

    def __init__(self, sampler: Sampler, recipe: Recipe, layout: Layout, site: Site, threads: int) -> None:
        self._sampler, self._layout, self._site, self._threads = sampler, layout, site, threads
        self._batch_size = sampler.efficient_count
        self._shown = samples_shown(recipe)

    def first_samples(self, samples: int) -> tuple[Arrays, Arrays]:
        return self._on_host(range(min(samples, self._shown, 4 * self._batch_size)))

    def write(self, parts: dict[int, range], known: dict[str, str], progress: Progress) -> None:
        """`known` has the checksums of a finished dataset, which a mended part must meet."""
        step = self._batch_size
        runs = (numbers[at : at + step] for numbers in parts.values() for at in range(0, len(numbers), step))
        with (
            ThreadPoolExecutor(self._threads) as pool,
            closing(
                ahead((partial(self._encoded, pool, run) for run in runs), 2, self._sampler.backend)
            ) as batches,
        ):
            steps = range(sum(-(-len(numbers) // step) for numbers in parts.values()))
            shown = (batch for _, batch in zip(progress(steps, "Generating"), batches, strict=True))
            for part, numbers in parts.items():
                self._write_part(part, islice(chain.from_iterable(shown), len(numbers)), known)
            # Ends the bar.
            next(shown, None)

    def _write_part(self, part: int, samples: Iterator[Encoded], known: dict[str, str]) -> None:
        name = self._layout.part_name(part)
        with self._site.drafting(str(part)) as draft:
            names = self._layout.write(samples, draft, name)
            sha256 = str(sha256_of(draft / name))
            if known and known.get(name) != sha256:
                raise InputError(
                    f"{self._site.folder / name} is missing or damaged, and comes out here with another "
                    "checksum than the manifest's; mend it with the libraries that wrote it"
                )
            self._site.publish(draft, names)
        if not known:
            self._site.sign(str(part), sha256)

    def _encoded(self, pool: ThreadPoolExecutor, numbers: range) -> Iterator[Encoded]:
        return pool.map(self._layout.encode, *map(each_sample, self._on_host(numbers)))

    def _on_host(self, numbers: range) -> tuple[Arrays, Arrays]:
        backend = self._sampler.backend
        with backend.on_own_stream():
            layers, facts = self._sampler.make(np.array(numbers))
            return {name: backend.to_numpy(layer) for name, layer in layers.items()}, facts


def _finish(site: Site, plan: manifest.Manifest, layout: Layout, part_count: int) -> None:
    """Whichever rank finds every receipt writes the manifest."""
    files = layout.closing_files()
    if not site.is_complete:
        labels = {layout.part_name(part): str(part) for part in range(part_count)} | {PREVIEW: PREVIEW}
        checksums = {
            name: site.receipt(label) for name, label in labels.items() if (site.folder / name).exists()
        }
        if all(map(checksums.get, labels)):
            checksums |= {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
            site.close({**files, manifest.MANIFEST: manifest.encoded({**plan, "sha256": checksums})})
    else:
        site.close(site.differing(files))
    if site.is_complete:
        site.tidy()
