"""Building the deformed CT, as a projector of straight rays needs for every sample."""

import time
from importlib.util import find_spec
from typing import ClassVar

import numpy as np

from drrsim.anatomy import Volume
from drrsim.anatomy.itk import to_image
from drrsim.anatomy.resampling import resampled
from drrsim.bench.peers.peer import Images
from drrsim.motion.warping import nodes_mm


class SimpleItkWarp:
    name: ClassVar[str] = "SimpleITK"

    def __init__(self, attenuation: Volume, field: Volume, threads: int, device: str) -> None:
        import SimpleITK as sitk

        self._image = to_image(attenuation)
        # ITK does not displace beyond a field's grid, so it gets one that covers the CT.
        vectors = to_image(_spanning(attenuation, field))
        self._filter = sitk.ResampleImageFilter()
        self._filter.SetReferenceImage(self._image)
        self._filter.SetTransform(sitk.DisplacementFieldTransform(sitk.Cast(vectors, sitk.sitkVectorFloat64)))
        self._filter.SetNumberOfThreads(threads)

    @staticmethod
    def available(device: str) -> bool:
        return device == "cpu" and find_spec("SimpleITK") is not None

    def run(self) -> tuple[Images, float]:
        """The warped volume, and the seconds that it took."""
        import SimpleITK as sitk

        started = time.perf_counter()
        warped = self._filter.Execute(self._image)
        seconds = time.perf_counter() - started
        return sitk.GetArrayFromImage(warped), seconds


class TorchWarp:
    """Upsamples the coarse field and calls `grid_sample`, with both inputs already on the device."""

    name: ClassVar[str] = "torch"

    def __init__(self, attenuation: Volume, field: Volume, threads: int, device: str) -> None:
        import torch

        coarse = _spanning(attenuation, field)
        sources_mm = nodes_mm(coarse) + coarse.array
        places = attenuation.to_index(sources_mm) * 2 / np.subtract(attenuation.shape[::-1], 1) - 1
        self._places = torch.tensor(places, dtype=torch.float32, device=device).permute(3, 0, 1, 2)[None]
        self._voxels = torch.tensor(np.ascontiguousarray(attenuation.array), device=device)[None, None]
        self._threads = threads

    @staticmethod
    def available(device: str) -> bool:
        return find_spec("torch") is not None

    def run(self) -> tuple[Images, float]:
        import torch
        from torch.nn import functional

        torch.set_num_threads(self._threads)
        shape, is_gpu = self._voxels.shape[2:], self._voxels.is_cuda
        # On a CPU, grid_sample spreads only the items of a batch over its threads.
        parts = 1 if is_gpu else int(np.gcd(self._voxels.numel(), self._threads))
        started = time.perf_counter()
        places = functional.interpolate(self._places, shape, mode="trilinear", align_corners=True)
        places = places.permute(0, 2, 3, 4, 1).reshape(parts, 1, 1, -1, 3)
        warped = functional.grid_sample(
            self._voxels.expand(parts, -1, -1, -1, -1), places, align_corners=True
        )
        if is_gpu:
            torch.cuda.synchronize(warped.device)
        seconds = time.perf_counter() - started
        return warped.reshape(shape).cpu().numpy(), seconds


def _spanning(ct: Volume, field: Volume) -> Volume:
    """The field at about its own spacing, on a grid with the CT's corners."""
    lengths_mm = np.subtract(ct.shape[::-1], 1) * ct.spacing
    cells = np.ceil(lengths_mm / field.spacing.min()).astype(int)
    return resampled(field, Volume(np.zeros(cells[::-1] + 1), lengths_mm / cells, ct.origin, ct.direction))
