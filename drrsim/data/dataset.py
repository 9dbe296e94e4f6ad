"""The loader's samples by index, for `torch.utils.data.DataLoader`."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from drrsim.anatomy import Patient
from drrsim.arguments import whole
from drrsim.data.recipe import Recipe
from drrsim.data.samples import DEFAULT_SAMPLES, MAX_EPOCH, MAX_SAMPLES, Batch, SampleStream
from drrsim.engine import Renderer
from drrsim.engine.backends import Backend, CpuBackend, select_backend
from drrsim.errors import BackendError


class Dataset(torch.utils.data.Dataset[Batch]):
    """Call `set_epoch` before each pass for new samples. It reaches persistent workers too."""

    def __init__(
        self,
        recipe: str | Recipe,
        patients: Patient | Sequence[Patient],
        seed: int = 0,
        *,
        samples: int = DEFAULT_SAMPLES,
        backend: str | Backend = "cpu",
        device: object = None,
    ) -> None:
        self.samples = whole("samples", samples, 1, MAX_SAMPLES)
        self._stream = SampleStream(recipe, patients, seed)
        self._backend_choice = (backend, device)
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]
        # Prepared now, so that forked workers share the volumes.
        self._renderers: list[Renderer] = []
        self._prepare()

    def __len__(self) -> int:
        return self.samples

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(whole("epoch", epoch, 0, MAX_EPOCH))

    def __getitem__(self, index: int) -> Batch:
        number = int(self._epoch) * self.samples + range(self.samples)[index]
        if not self._renderers:
            self._prepare()
        backend = self._renderers[0].backend
        if not isinstance(backend, CpuBackend):
            if os.getpid() != self._owner_pid:
                raise BackendError(
                    "CUDA does not survive a fork; use Loader, backend='cpu' or spawned workers"
                )
        elif torch.utils.data.get_worker_info() is not None:
            # The workers already fill the cores. This changes only the worker's copy.
            backend.threads = 1
        return {name: values[0] for name, values in self._stream.make(self._renderers, number, 1).items()}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_renderers": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._epoch.share_memory_()

    def _prepare(self) -> None:
        self._renderers = self._stream.prepare(select_backend(*self._backend_choice))
        self._owner_pid = os.getpid()
