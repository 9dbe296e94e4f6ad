"""Samples as a training loop takes them."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.util import find_spec
from itertools import accumulate, chain, islice
from typing import TypeVar

import numpy as np

from drrsim.data.forks import delaying_forks
from drrsim.data.samples import Samples
from drrsim.engine.backends import Array, Backend, CpuBackend
from drrsim.errors import BackendError

Result = TypeVar("Result")
Batch = dict[str, Array]

_GREY_LAYERS = ("image", "clean")


def require_torch(user: str) -> None:
    if find_spec("torch") is None:
        raise BackendError(f"{user} yields torch tensors, and torch is not installed")


def refuse_forked_gpu(backend: Backend, owner_pid: int) -> None:
    if not isinstance(backend, CpuBackend) and os.getpid() != owner_pid:
        raise BackendError(
            "CUDA does not survive a fork; use backend='cpu', spawned workers, or a Loader in the parent"
        )


def as_batch(backend: Backend, samples: Samples, as_torch: bool = True) -> Batch:
    """All on the device, with images in 0 … 1."""
    wrap = backend.to_torch if as_torch else lambda array: array
    batch = {
        name: wrap(backend.divided(layer, 255 if name in _GREY_LAYERS else 1))
        for name, layer in samples.layers.items()
    }
    # One copy for each type costs a GPU less than one for each fact.
    for dtype in (np.int64, np.float32):
        facts = {name: values for name, values in samples.facts.items() if values.dtype == dtype}
        packed = wrap(backend.upload(np.concatenate(list(facts.values()), axis=None)))
        ends = accumulate(values.size for values in facts.values())
        for (name, values), end in zip(facts.items(), ends, strict=True):
            batch[name] = packed[end - values.size : end].reshape(values.shape)
    return batch


def each_sample(batch: Batch) -> Iterator[Batch]:
    return (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


def ahead(jobs: Iterable[Callable[[], Result]], depth: int, backend: Backend) -> Generator[Result]:
    """The jobs' results. A thread of its own does them in order, up to `depth` before they are asked for."""
    jobs, worker = iter(jobs), ThreadPoolExecutor(1, "drrsim-ahead", backend.claim_thread)
    queue: deque[tuple[Callable[[], Result], Future[Result]]] = deque()
    owner_pid = os.getpid()
    try:
        while os.getpid() == owner_pid:
            wanted = islice(jobs, depth + 1 - len(queue))
            queue.extend([(job, worker.submit(delaying_forks()(job))) for job in wanted])
            if not queue:
                return
            yield queue.popleft()[1].result()
    finally:
        if os.getpid() == owner_pid:
            worker.shutdown(cancel_futures=True)
    # A forked child goes on with the pass, and the thread has stayed in the parent.
    refuse_forked_gpu(backend, owner_pid)
    yield from ahead(chain((job for job, _ in queue), jobs), depth, backend)
