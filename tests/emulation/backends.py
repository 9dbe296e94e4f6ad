"""The real GPU backends over stand-ins for torch.cuda and CuPy, which keep their arrays on the host."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np

from drrsim.engine.backends import CudaBackend, CupyBackend
from tests.emulation.build import emulated_extension
from tests.emulation.streams import Event, Stream, current_stream, synchronize

MEMORY_BYTES = 8 << 30
# New arrays are filled with this, so that a pixel that no thread writes shows.
RUBBISH = 77
_RAY_CASTERS = [f"{shape}{rule}" for shape in ("", "bent_") for rule in ("trilinear", "siddon", "target")]
_AUGMENTERS = ("occlude", "retarget", "relight", "warp", "soften")
ENTRY_POINTS = (
    *_RAY_CASTERS,
    "classes",
    "bent_classes",
    "specks",
    "derivatives",
    "speck_derivatives",
    "values",
    "backproject",
    "trace",
    "carry",
    "flow",
    "compose",
    "survey",
    "locate",
    "hybrid",
    "morphology",
    "tone",
    "degrade",
    "noise_maps",
    *_AUGMENTERS,
    "scatter",
    "flat_panel",
)


class EmulatedCuda(CudaBackend):
    def _import_modules(self):
        import torch

        cuda = SimpleNamespace(
            is_available=lambda: True,
            device=nullcontext,
            Event=Event,
            current_device=lambda: 0,
            current_stream=current_stream,
            set_device=lambda index: None,
            Stream=Stream,
            stream=lambda stream: stream,
            get_device_name=lambda index: "emulated",
            get_device_properties=lambda index: SimpleNamespace(total_memory=MEMORY_BYTES),
            synchronize=synchronize,
        )

        def empty(shape, dtype, device, pin_memory=False):
            return torch.full(shape, RUBBISH, dtype=dtype)

        overrides = {"cuda": cuda, "empty": empty, "device": lambda kind, index: torch.device("cpu")}
        return SimpleNamespace(**vars(torch) | overrides), emulated_extension()


class HostArray(np.ndarray):
    def __dlpack__(self, *, stream=None, **options):
        return super().__dlpack__(**options)

    def set(self, array):
        assert (array.shape, array.dtype) == (self.shape, self.dtype)
        self[...] = array

    def get(self, out=None, blocking=True):
        if out is None:
            return np.array(self)
        out[...] = self
        return out


class Device(nullcontext):
    def __init__(self, index=None):
        super().__init__()
        self.id = index or 0

    def synchronize(self):
        synchronize()

    def use(self):
        pass


class RawModule:
    def __init__(self, code, options):
        pass

    def get_function(self, name):
        kernel = ENTRY_POINTS.index(name.removeprefix("drrsim_"))

        def launch(grid, block, arguments):
            (packed,) = arguments
            assert isinstance(packed, np.ndarray) and packed.size == 1, "CuPy passes only this by value"
            emulated_extension().launch(kernel, packed.tobytes(), *grid, *block, 0, 0)

        return launch


class CudaArray:
    def __init__(self, channel, width, height, depth):
        assert channel == (16, 0, 0, 0, "unsigned")
        self.shape = (depth, height, width)

    def copy_from(self, voxels):
        assert voxels.shape == self.shape and voxels.dtype == np.uint16 and voxels.flags.c_contiguous
        self.voxels = voxels


class TextureObject:
    def __init__(self, array, sampling):
        assert sampling == (("clamp",) * 3, "linear", "normalized")
        self._extension = emulated_extension()
        self.ptr, self._array = self._extension.create_texture(array.voxels, 0, 0)

    def __del__(self):
        self._extension.destroy_texture(self.ptr, self._array, 0)


class EmulatedCupy(CupyBackend):
    def _import_cupy(self):
        runtime = SimpleNamespace(
            CUDARuntimeError=RuntimeError,
            getDeviceProperties=lambda index: {"name": b"emulated", "totalGlobalMem": MEMORY_BYTES},
            cudaChannelFormatKindUnsigned="unsigned",
            cudaResourceTypeArray="array",
            cudaAddressModeClamp="clamp",
            cudaFilterModeLinear="linear",
            cudaReadModeNormalizedFloat="normalized",
        )
        texture = SimpleNamespace(
            ChannelFormatDescriptor=lambda *fields: fields,
            CUDAarray=CudaArray,
            ResourceDescriptor=lambda kind, cuArr: cuArr,
            TextureDescriptor=lambda *fields: fields,
            TextureObject=TextureObject,
        )
        return SimpleNamespace(
            cuda=SimpleNamespace(
                Device=Device,
                Event=Event,
                alloc_pinned_memory=bytearray,
                runtime=runtime,
                texture=texture,
                Stream=Stream,
                get_current_stream=current_stream,
            ),
            concatenate=lambda arrays, axis: np.concatenate(arrays, axis).view(HostArray),
            divide=np.divide,
            where=lambda *arguments: np.where(*arguments).view(HostArray),
            exp=np.exp,
            from_dlpack=lambda array: np.from_dlpack(array).view(HostArray),
            RawModule=RawModule,
            empty=lambda shape, dtype: np.full(shape, RUBBISH, dtype).view(HostArray),
            array=lambda array, order: np.array(array, order=order).view(HostArray),
            asarray=lambda array: np.asarray(array).view(HostArray),
            ascontiguousarray=lambda array: np.ascontiguousarray(array).view(HostArray),
        )

    def on_torch_stream(self):
        return nullcontext()
