"""Running a kernel on a user's array, on the device where it already is."""

from collections.abc import Callable

import numpy as np

from drrsim.engine.backends import Array, Backend, CpuBackend, backend_on_gpu
from drrsim.errors import InputError


def apply_where_stored(
    operation: Callable[[Backend, Array], Array], array: Array, backend: Backend | None = None
) -> Array:
    """The result is of the same library and on the same device. A given `backend` must own the array."""
    if backend is not None:
        return operation(backend, backend.contiguous(array))
    if isinstance(array, np.ndarray):
        return apply_where_stored(operation, array, CpuBackend())
    if _is_from("cupy", array):
        return apply_where_stored(operation, array, backend_on_gpu(array.device.id, "cupy"))
    if _is_from("torch", array) and array.is_cuda:
        backend = backend_on_gpu(array.device.index, "torch")
        with backend.on_torch_stream():
            return backend.to_torch(apply_where_stored(operation, array, backend))
    if _is_from("torch", array) and array.is_cpu:
        backend = CpuBackend()
        return backend.to_torch(apply_where_stored(operation, array.numpy(), backend))
    raise InputError(f"expected NumPy, CuPy, or torch on the CPU or CUDA, not {type(array).__name__}")


def dtype_name(array: Array) -> str:
    """As NumPy spells it, for any library. What is no array gives the name of its type."""
    return str(getattr(array, "dtype", type(array).__name__)).removeprefix("torch.")


def _is_from(library: str, array: Array) -> bool:
    # By name, so that neither library has to be imported.
    return any(kind.__module__.partition(".")[0] == library for kind in type(array).__mro__)
