"""Other ways to cast rays on a GPU, for hardware to choose among. Each is an edited copy of the headers."""

import ctypes
import re
import shutil
import subprocess
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

from drrsim.engine.backends import CupyBackend
from drrsim.engine.backends.cupy import HEADERS, NVRTC_OPTIONS
from tests.emulation.backends import EmulatedCupy

HERE = Path(__file__).parent
KERNELS = ("drrsim_trilinear", "drrsim_siddon", "drrsim_bent_trilinear")
# cudaArrayLayered and cudaArrayTextureGather.
_LAYERED, _GATHER = 1, 8


@dataclass(frozen=True)
class Variant:
    """`constants` gives new values to the headers' own. With `planes`, planes.cuh is the sampler."""

    constants: dict = field(default_factory=dict)
    planes: bool = False
    sampler: str = "texture"
    is_fused: bool = False

    def write(self, folder):
        """Returns the source to compile."""
        shutil.copytree(HEADERS, folder)
        shutil.copy(HERE / "entry_points.cuh", folder / "cuda")
        if self.planes:
            shutil.copy(HERE / "planes.cuh", folder / "cuda" / "texture_sampler.cuh")
        for name, value in self.constants.items():
            path, text, found = _definition(folder, name)
            path.write_text(f"{text[: found.start(1)]}{value}{text[found.end(1) :]}")
        return f'#include "{folder}/cuda/entry_points.cuh"\n'


VARIANTS = {
    "as shipped": Variant(),
    "layered": Variant(planes=True),
    "gather": Variant({"kPlanesAcross": 32}, planes=True),
    "loads": Variant(sampler="loads"),
    "whole rays": Variant({"kRayParts": 1}),
    "layered, whole rays": Variant({"kRayParts": 1}, planes=True),
    "whole rays, 16×16": Variant({"kRayParts": 1, "kProjectTilePx": 16}),
    "2 parts": Variant({"kRayParts": 2}),
    "8 parts": Variant({"kRayParts": 8}),
    "2 parts, 16×16": Variant({"kRayParts": 2, "kProjectTilePx": 16}),
    "8 fetches in flight": Variant({"kUnroll": "trimmed ? 1 : rule == Rule::siddon ? 2 : 8"}),
    "64 registers": Variant({"kResidentBlocks": 4}),
    "80 registers": Variant({"kResidentBlocks": 3}),
    "fused": Variant(is_fused=True),
}


def _definition(folder, name):
    texts = {path: path.read_text() for path in folder.rglob("*.*h")}
    pattern = re.compile(rf"constexpr int {name} =\s+([^;]+);")
    [only] = [(path, text, found) for path, text in texts.items() for found in pattern.finditer(text)]
    return only


def _constant(folder, name):
    return int(_definition(folder, name)[2][1])


def stacked_planes(voxels, across):
    """The texture of planes.cuh, from a grid `[y, x, z]`."""
    ny, nx, nz = voxels.shape
    height, width, count = max(nx, ny), max(ny, nz), nx + ny + nz
    stacks = (voxels.transpose(order) for order in ((1, 0, 2), (0, 1, 2), (2, 1, 0)))
    planes = [
        np.pad(one, ((0, 0), (0, height - one.shape[1]), (0, width - one.shape[2])), "edge") for one in stacks
    ]
    if not across:
        return np.ascontiguousarray(np.concatenate(planes))
    tiles = np.concatenate([*planes, np.zeros((-count % across, height, width), voxels.dtype)])
    return np.ascontiguousarray(
        tiles.reshape(-1, across, height, width).swapaxes(1, 2).reshape(-1, across * width)
    )


class VariantBackend(CupyBackend):
    """It casts only the rays of `Renderer.project`, into images whose sides are whole numbers of tiles."""

    def __init__(self, variant, folder):
        super().__init__(sampler=variant.sampler)
        self.source = variant.write(folder)
        self._across = _constant(folder, "kPlanesAcross") if variant.planes else None
        tile_px = _constant(folder, "kProjectTilePx")
        self._rays, self._usual_rays = tile_px**2, _constant(HEADERS, "kProjectTilePx") ** 2
        self._threads = self._rays * _constant(folder, "kRayParts")
        self._variants = self._compile(folder, variant.is_fused)
        self.last_cast = None

    def _compile(self, folder, is_fused):
        options = tuple(option for option in NVRTC_OPTIONS if not (is_fused and "fmad" in option))
        module = self._cupy.RawModule(code=self.source, options=options)
        return {name: module.get_function(name) for name in KERNELS}

    def run(self, launch):
        if launch.entry_point not in KERNELS:
            return super().run(launch)
        packed = np.frombuffer(launch.arguments, [("bytes", np.uint8, len(launch.arguments))])
        shape = (launch.blocks * self._usual_rays // self._rays,), (self._threads,)
        # The launch keeps its arrays alive, so that it can be run again.
        self.last_cast = partial(self._variants[launch.entry_point], *shape, (packed,)), launch
        return self.last_cast[0]()

    def _create_texture(self, voxels):
        if self._across is None:
            return super()._create_texture(voxels)
        return self._create_planes(stacked_planes(voxels, self._across))

    def _create_planes(self, planes):
        textures = self._cupy.cuda.texture
        flagged = partial(textures.CUDAarray, flags=_GATHER if self._across else _LAYERED)
        with mock.patch.object(textures, "CUDAarray", flagged):
            return super()._create_texture(planes)


class EmulatedVariant(VariantBackend, EmulatedCupy):
    def _compile(self, folder, is_fused):
        options = ["-std=c++17", "-O2", "-march=native", f"-ffp-contract={'fast' if is_fused else 'off'}"]
        options += [f"-I{folder}", f"-I{HERE.parents[1]}/tests/emulation", "-U_FORTIFY_SOURCE"]
        # Each library needs its own emulator, and its own shared memory.
        options += ["-shared", "-fPIC", "-fno-gnu-unique", "-Wl,-Bsymbolic"]
        subprocess.run(["c++", *options, HERE / "emulated.cpp", "-o", folder / "variant.so"], check=True)
        library = ctypes.CDLL(folder / "variant.so")

        def launch(name, grid, block, arguments):
            assert library.launch(library[name], *grid, *block, arguments[0].tobytes()) == 0

        return {name: partial(launch, name) for name in KERNELS}

    def _create_planes(self, planes):
        return CupyBackend._create_texture(self, planes.reshape(-1, *planes.shape[-2:]))
