"""Samples as a training loop takes them."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.util import find_spec
from itertools import accumulate, islice
from typing import TypeVar

import numpy as np

from drrsim.data.samples import Samples
from drrsim.engine.backends import Array, Backend
from drrsim.errors import BackendError

Result = TypeVar("Result")
Batch = dict[str, Array]

_GREY_LAYERS = ("image", "clean")


def require_torch(user: str) -> None:
    if find_spec("torch") is None:
        raise BackendError(f"{user} yields torch tensors, and torch is not installed")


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
    queue: deque[Future[Result]] = deque()
    try:
        while True:
            queue.extend(map(worker.submit, islice(jobs, depth + 1 - len(queue))))
            if not queue:
                return
            yield queue.popleft().result()
    finally:
        worker.shutdown(cancel_futures=True)
