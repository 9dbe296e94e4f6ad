"""What the engine needs from a device: its arrays, and a way to run a launch."""

import ctypes
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from threading import local
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from drrsim import _native
from drrsim.arguments import is_tensor, one_of
from drrsim.errors import BackendError, InputError

if TYPE_CHECKING:
    import torch

# A NumPy array, a torch tensor or a CuPy array, according to the backend.
Array = Any
# Torch's or CuPy's queue of work, and its mark of a point in one.
Stream = Any
Event = Any

GPU_SAMPLERS = ("texture", "loads")
_MOST_KNOWN_STREAMS = 64


@dataclass(frozen=True, eq=False)
class Resident:
    """An array or a texture on a device, for as long as this object lives."""

    array: Array | None = None
    texture: int = 0


@dataclass(frozen=True, eq=False)
class Retired:
    """What a dropped `Resident` held. Dropping this frees it, and waits only if `is_unused` is false."""

    is_unused: Callable[[], bool]


class PendingRead:
    """A copy of an array to the host, from `Backend.start_read`. Any thread may collect it."""

    def __init__(self, array: NDArray[Any], event: Event | None = None) -> None:
        self._array, self._event = array, event

    def result(self) -> NDArray[Any]:
        """Waits for this copy, and for nothing that was queued after it."""
        if self._event is not None:
            self._event.synchronize()
        return self._array


class Backend(ABC):
    name: str
    memory_bytes: int
    library: Any
    """NumPy, torch or CuPy. Call it, and do arithmetic, inside `on_own_stream`."""

    @abstractmethod
    def describe(self) -> str:
        """The name, with the hardware and settings behind it."""

    @property
    def device_name(self) -> str:
        """As torch spells it."""
        return "cpu"

    def fingerprint(self) -> str:
        """As `describe`, with only what the bytes of a result depend on."""
        return self.describe()

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: str) -> Array: ...

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array:
        with self.on_own_stream():
            array = self.empty(shape, dtype)
            array[...] = 0
        return array

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Array:
        """Queue a copy to the device, without waiting for it."""

    @abstractmethod
    def contiguous(self, array: Array) -> Array:
        """One of this backend's arrays, in a layout that kernels take."""

    @abstractmethod
    def capsule(self, array: Array) -> object:
        """The array as DLPack, for `_native` to check."""

    @abstractmethod
    def run(self, launch: _native.Launch) -> None:
        """Queue a launch on the current stream."""

    def run_beside(self, launch: _native.Launch, work: Callable[[], object]) -> None:
        """Do `work` while the launch runs. It may run launches too, which must not depend on this one."""
        self.run(launch)
        work()

    def keep(self, array: NDArray[Any]) -> Resident:
        """Copy an array to the device. It is ready for any stream on return."""
        return Resident(array)

    def store(self, voxels: NDArray[np.uint16], shape: tuple[int, ...], is_sharp: bool) -> Resident:
        """Keep a flat array that begins with a grid of `shape`.

        A sharp grid needs finer interpolation weights than a texture's 8 bits.
        """
        return self.keep(voxels)

    @abstractmethod
    def to_numpy(self, array: Array) -> NDArray[Any]: ...

    def start_read(self, array: Array) -> PendingRead:
        """Queue a copy to the host on the current stream, without waiting for it.

        On a GPU the result is in pinned memory, so copy what is kept for long. On the CPU it is the array.
        """
        return PendingRead(self.to_numpy(array))

    def joined(self, arrays: Sequence[Array], axis: int = 0) -> Array:
        """A new array. For this and `divided`, CuPy needs a stream's context."""
        return self.library.concatenate(arrays, axis)

    def divided(self, array: Array, divisor: float) -> Array:
        """As float32."""
        result = self.empty(tuple(array.shape), "float32")
        return self.library.divide(array, np.float32(divisor), out=result)

    def to_torch(self, array: Array) -> "torch.Tensor":
        import torch

        return torch.utils.dlpack.from_dlpack(array)

    def floats_of(self, array: Array) -> Array:
        """Any library's array as contiguous float32 of this one. It is copied only where that needs it."""
        example = self.empty((1,), "float32")
        with self.on_own_stream(), np.errstate(over="ignore"):
            if is_tensor(array):
                array = array.detach().float().contiguous()
                if array.__dlpack_device__() != tuple(example.__dlpack_device__()):
                    array = array.to(self.to_torch(example).device)
            elif isinstance(array, np.ndarray):
                return self.upload(np.require(array, np.float32, ("C", "W")))
            else:
                array = array.astype(np.float32, order="C", copy=False)
            return array if isinstance(array, type(example)) else self.library.from_dlpack(array)

    def claim_thread(self) -> None:  # noqa: B027
        """Make this the device of a new thread, which would otherwise open a context on GPU 0 too."""

    def on_own_stream(self) -> AbstractContextManager[object]:
        """In this context, any thread queues work on the stream that is current now, in the calling one."""
        return nullcontext()

    def on_torch_stream(self) -> AbstractContextManager[object]:
        """The same for torch's current stream."""
        return self.on_own_stream()

    def on_side_stream(self) -> AbstractContextManager[object]:
        """In this context, work is queued on a stream that runs beside the caller's own."""
        return nullcontext()

    def mark(self) -> Event:
        """An event that follows what the current stream has queued. Waiting for it takes no core."""
        return None

    def lead_side_stream(self) -> None:  # noqa: B027
        """The side stream's later work follows all that the current stream has queued."""

    def borrowing(self, ready: Event) -> AbstractContextManager[object]:
        """In this context, the current stream may read what the side stream had made by the mark `ready`.

        Those arrays must outlive the context, and must not be read after it. The host waits for nothing.
        """
        return nullcontext()

    def retiring(self, retired: list[Retired]) -> AbstractContextManager[object]:
        """In this context, dropping a `Resident` waits for nothing, and adds to `retired` instead."""
        return nullcontext()

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all queued work. A backend that queues none has nothing to do."""


class GpuBackend(Backend):
    """`sampler` is `texture` or `loads`, and defaults to $DRRSIM_GPU_SAMPLER or else `texture`."""

    _index: int
    # Both libraries keep a pool of memory for each stream, so all backends share these few.
    _own_streams: ClassVar[dict[tuple[type, int, str], Stream]] = {}

    def __init__(self, sampler: str | None) -> None:
        sampler = sampler or os.environ.get("DRRSIM_GPU_SAMPLER", "texture")
        self.sampler = one_of("GPU sampler", sampler, GPU_SAMPLERS)
        self._used_streams: dict[int, Stream] = {}
        self._in_thread = local()

    @property
    def device_name(self) -> str:
        return f"cuda:{self._index}"

    @abstractmethod
    def _create_texture(self, voxels: NDArray[np.uint16]) -> tuple[int, Callable[[], object]]:
        """A texture's handle, and the function that frees it."""

    @abstractmethod
    def _current_stream(self) -> Stream: ...

    @abstractmethod
    def _new_stream(self) -> Stream:
        """One that neither waits for the default stream nor holds it up."""

    @abstractmethod
    def _on_stream(self, stream: Stream) -> AbstractContextManager[object]: ...

    @abstractmethod
    def _mark(self, stream: Stream) -> Event: ...

    @abstractmethod
    def _has_passed(self, event: Event) -> bool: ...

    def _own_stream(self, use: str) -> Stream:
        key = type(self), self._index, use
        if key not in self._own_streams:
            self._own_streams.setdefault(key, self._new_stream())
        return self._own_streams[key]

    def _note_use(self, handle: int, stream: Stream) -> None:
        """After each launch, since that may read any `Resident`."""
        if handle not in self._used_streams:
            if len(self._used_streams) >= _MOST_KNOWN_STREAMS:
                self.synchronize()
                self._used_streams.clear()
            self._used_streams[handle] = stream

    def on_own_stream(self) -> AbstractContextManager[object]:
        return self._on_stream(self._current_stream())

    def on_side_stream(self) -> AbstractContextManager[object]:
        return self._on_stream(self._own_stream("side"))

    def mark(self) -> Event:
        return self._mark(self._current_stream())

    def lead_side_stream(self) -> None:
        self._own_stream("side").wait_event(self.mark())

    @contextmanager
    def borrowing(self, ready: Event) -> Iterator[None]:
        self._current_stream().wait_event(ready)
        try:
            yield
        finally:
            # Freed memory returns to the side stream's pool at once, and CuPy has no `record_stream`.
            self.lead_side_stream()

    @contextmanager
    def retiring(self, retired: list[Retired]) -> Iterator[None]:
        self._in_thread.retired = retired
        try:
            yield
        finally:
            self._in_thread.retired = None

    def _upload_volume(self, array: NDArray[Any]) -> Array:
        return self.upload(array)

    def keep(self, array: NDArray[Any]) -> Resident:
        with self._uploading():
            # The finaliser holds the array, so the allocator cannot reuse it before the release.
            holder = [self._upload_volume(array)]
        return self._freed_with(Resident(array=holder[0]), holder.clear)

    def store(self, voxels: NDArray[np.uint16], shape: tuple[int, ...], is_sharp: bool) -> Resident:
        if self.sampler != "texture" or is_sharp:
            return self.keep(voxels)
        with self._uploading():
            texture, free = self._create_texture(voxels[: np.prod(shape)].reshape(shape))
        return self._freed_with(Resident(texture=texture), free)

    @contextmanager
    def _uploading(self) -> Iterator[None]:
        """Volumes have a stream of their own, so waiting for one is no wait for a training step."""
        with self._on_stream(self._own_stream("volumes")):
            yield
            self.mark().synchronize()

    def _freed_with(self, stored: Resident, free: Callable[[], object]) -> Resident:
        weakref.finalize(stored, self._release, free, os.getpid()).atexit = False
        return stored

    def _release(self, free: Callable[[], object], owner_pid: int, uses: list[Event] | None = None) -> None:
        # A forked child must not touch CUDA.
        if os.getpid() != owner_pid:
            return
        if uses is not None:
            for event in uses:
                event.synchronize()
            free()
        elif (retired := getattr(self._in_thread, "retired", None)) is None:
            self.synchronize()
            free()
        else:
            marks = [self._mark(stream) for stream in [*self._used_streams.values()]]
            retired.append(one := Retired(lambda: all(map(self._has_passed, marks))))
            weakref.finalize(one, self._release, free, owner_pid, marks).atexit = False


def require_driver(backend: str) -> None:
    """Much quicker than importing torch or CuPy to ask, and it does not initialise CUDA."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise BackendError(f"the {backend} backend needs an NVIDIA driver, and none is installed") from None


def gpu_index(device: object) -> int | None:
    """The index in `1`, `"cuda:1"`, a torch device or a CuPy device. None stands for the current GPU."""
    text = str(getattr(device, "id", device))
    if device is None or text == "cuda":
        return None
    if not text.removeprefix("cuda:").isdecimal():
        raise InputError(f"device must name a GPU, such as 0 or 'cuda:0', not {device!r}")
    return int(text.removeprefix("cuda:"))
