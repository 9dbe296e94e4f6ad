"""Batches made on the training device."""

from collections.abc import Iterator, Sequence

from drrsim.anatomy import Patient
from drrsim.arguments import whole
from drrsim.data.recipe import Recipe
from drrsim.data.samples import DEFAULT_SAMPLES, MAX_EPOCH, MAX_SAMPLES, Batch, SampleStream
from drrsim.engine.backends import Backend, select_backend


class Loader:
    """Yields dicts of torch tensors. An epoch is `samples` long, and each pass draws new ones.

    `image` and `label` are float32 `[B, 1, H, W]` in 0 … 1. The last batch of an epoch may be short.
    """

    def __init__(
        self,
        recipe: str | Recipe,
        patients: Patient | Sequence[Patient],
        batch_size: int = 16,
        seed: int = 0,
        *,
        samples: int = DEFAULT_SAMPLES,
        backend: str | Backend = "auto",
        device: object = None,
        threads: int | None = None,
    ) -> None:
        self.batch_size = whole("batch_size", batch_size, 1, MAX_SAMPLES)
        self.samples = whole("samples", samples, 1, MAX_SAMPLES)
        self._stream = SampleStream(recipe, patients, seed)
        self._renderers = self._stream.prepare(select_backend(backend, device, threads))
        self._epoch = 0

    def __len__(self) -> int:
        return -(-self.samples // self.batch_size)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch."""
        self._epoch = whole("epoch", epoch, 0, MAX_EPOCH)

    def __iter__(self) -> Iterator[Batch]:
        # Counted at the start, so that a pass left early is not repeated.
        first = self._epoch * self.samples
        self._epoch += 1
        return (
            self._stream.make(self._renderers, first + start, min(self.batch_size, self.samples - start))
            for start in range(0, self.samples, self.batch_size)
        )
