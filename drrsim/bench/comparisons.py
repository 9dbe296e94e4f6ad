"""drrsim and a peer on the same work, timed in turns so that both meet the same machine."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drrsim.anatomy import Patient
from drrsim.bench.accuracy import ERROR_BOUNDS, relative_rms
from drrsim.bench.peers import Nanodrr, Peer, Plastimatch, Rtk, numpy_degradation
from drrsim.engine import Renderer, reference
from drrsim.engine.backends import Backend, CpuBackend
from drrsim.fluoro import Degradation
from drrsim.geometry import Imager, Views

# Runs some work, and returns the seconds that one image took.
Timer = Callable[[], float]

_ERROR_VIEWS = 2
_NANODRR_SAMPLES = (96, 128, 192, 256, 384, 500, 768)


@dataclass(frozen=True)
class Contest:
    ours: Timer
    error: float | None = None
    peer: str | None = None
    theirs: Timer | None = None
    peer_error: float | None = None
    rounds_factor: int = 1


@dataclass(frozen=True)
class Result:
    """Times are medians of the rounds. `ratio` is the median of the peer's time over ours in each round."""

    work: str
    ms_per_image: float
    error: float | None = None
    peer: str | None = None
    peer_ms_per_image: float | None = None
    peer_error: float | None = None
    ratio: float | None = None

    HEADINGS = ("Work", "ms/image", "Error", "Beside", "ms/image", "Error", "Ratio")

    def cells(self) -> list[str]:
        forms = ("", ".3g", ".1e", "", ".3g", ".1e", ".3g")
        return [
            "" if value is None else format(value, form)
            for value, form in zip(astuple(self), forms, strict=True)
        ]


def decide(work: str, contest: Contest, rounds: int) -> Result:
    timers = [timer for timer in (contest.ours, contest.theirs) if timer is not None]
    contest.ours()
    seconds = [[timer() for timer in timers] for _ in range(rounds * contest.rounds_factor)]
    ours_ms, *peer_ms = (1e3 * statistics.median(times) for times in zip(*seconds, strict=True))
    ratio = statistics.median(theirs / ours for ours, theirs in seconds) if peer_ms else None
    return Result(
        work, ours_ms, contest.error, contest.peer, next(iter(peer_ms), None), contest.peer_error, ratio
    )


def standard_views(side_px: int) -> dict[str, Views]:
    """Angles avoid the voxel grid's axes and diagonals, and go all the way round."""
    linac = Imager.linac(shape=(side_px, side_px), pixel_mm=409.6 / side_px)
    angles = np.arange(7, 360, 30)
    return {
        "gantry": linac.views(gantry=angles),
        "couch": linac.views(gantry=(5 * angles + 20) % 360, couch=angles),
        "synctrax": Imager.preset("synctrax").resized((side_px, side_px)).views(couch=angles[::2]),
        "1 view": linac.views(gantry=37),
        "72 views": linac.views(gantry=np.arange(2, 360, 5)),
    }


class Arena:
    """The contests for one patient and backend. A peer that is not installed is left out of its contest."""

    def __init__(self, patient: Patient, backend: Backend, side_px: int = 256) -> None:
        self._patient, self._backend = patient, backend
        self._views = standard_views(side_px)
        self._renderers = {method: Renderer(patient, method, backend) for method in ERROR_BOUNDS}
        self._attenuation = self._renderers["trilinear"].attenuation.per_mm(patient.ct)
        self._threads = (backend if isinstance(backend, CpuBackend) else CpuBackend()).threads

    def contests(self) -> Iterator[tuple[str, Callable[[], Contest]]]:
        """Each by name, set up only when called."""
        if isinstance(self._backend, CpuBackend):
            for name in ("gantry", "couch", "synctrax"):
                yield f"trilinear, {name}", partial(self._projection, "trilinear", name, Rtk)
            for name in ("gantry", "synctrax"):
                yield f"siddon, {name}", partial(self._projection, "siddon", name, Plastimatch)
        else:
            for name in ("1 view", "72 views"):
                yield f"trilinear, {name}", partial(self._projection, "trilinear", name, Nanodrr)
            yield "siddon, 72 views", partial(self._projection, "siddon", "72 views", None)
        if self._patient.target is not None:
            for name in ("gantry", "synctrax"):
                yield f"label and image, {name}", partial(self._labelling, self._views[name])
        yield "degradation", self._degradation

    def _timer(self, work: Callable[[], object], images: int) -> Timer:
        def wall_seconds() -> float:
            self._backend.synchronize()
            started = time.perf_counter()
            work()
            self._backend.synchronize()
            return (time.perf_counter() - started) / images

        return wall_seconds

    def _projection(self, method: str, views_name: str, kind: type[Peer] | None) -> Contest:
        views, renderer = self._views[views_name], self._renderers[method]
        if kind is Plastimatch:
            # It starts a process and reads the CT again for every view.
            views = views[::3]
        truth = reference.line_integrals(self._attenuation, views[:_ERROR_VIEWS], self._patient, method)

        def error_of(images: NDArray[Any]) -> float:
            return relative_rms(images[:_ERROR_VIEWS], truth)

        ours = self._timer(partial(renderer.project, views), len(views))
        error = error_of(self._backend.to_numpy(renderer.project(views)))
        if kind is None or not kind.available() or not _is_orthogonal(self._attenuation.direction):
            return Contest(ours, error)
        if kind is Nanodrr:
            peer: Peer = self._quickest_nanodrr(views, error_of)
        else:
            peer = kind(self._attenuation, self._patient, views, self._threads)
        return Contest(ours, error, kind.name, lambda: peer.run()[1] / len(views), error_of(peer.run()[0]))

    def _quickest_nanodrr(self, views: Views, error_of: Callable[[NDArray[Any]], float]) -> Nanodrr:
        """With the fewest samples that meet our error bound, and compiled if that is faster."""
        device = str(self._backend.to_torch(self._backend.empty((1,), "float32")).device)
        build = partial(Nanodrr, self._attenuation, self._patient, threads=self._threads, device=device)
        for samples in _NANODRR_SAMPLES:
            if error_of(build(views[:_ERROR_VIEWS], samples=samples).run()[0]) <= ERROR_BOUNDS["trilinear"]:
                break
        modes = (False,) if device == "cpu" else (False, True)
        candidates = [build(views, samples=samples, compiled=compiled) for compiled in modes]
        return min(candidates, key=lambda peer: min(peer.run()[1] for _ in range(3)))

    def _labelling(self, views: Views) -> Contest:
        renderer = self._renderers["trilinear"]
        render, project = (
            self._timer(partial(work, views), len(views)) for work in (renderer.render, renderer.project)
        )
        # The difference is small beside a busy machine's noise, so it takes more rounds to see.
        return Contest(render, peer="project alone", theirs=project, rounds_factor=8)

    def _degradation(self) -> Contest:
        images = self._renderers["trilinear"].render(self._views["synctrax"]).image
        on_host, rng = self._backend.to_numpy(images), np.random.default_rng(0)
        # NumPy and SciPy use one thread here, so the CPU kernel gets one too.
        backend = self._backend
        if isinstance(backend, CpuBackend):
            backend = CpuBackend(1, backend.instruction_set)
        ours = self._timer(partial(Degradation.preset("synctrax"), images, backend=backend), len(images))
        theirs = self._timer(
            lambda: [numpy_degradation.degrade(image, rng) for image in on_host], len(images)
        )
        return Contest(ours, peer="NumPy and SciPy", theirs=theirs)


def _is_orthogonal(direction: NDArray[np.float64]) -> bool:
    """No peer takes the skewed grid of a tilted scan."""
    return np.allclose(direction.T @ direction, np.eye(3), atol=1e-5)
