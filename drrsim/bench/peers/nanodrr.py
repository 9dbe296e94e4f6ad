"""nanodrr's ray marcher: its Triton kernel on a GPU, its PyTorch path on the CPU."""

import sys
import time
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from drrsim.anatomy import Volume
from drrsim.arguments import Floats
from drrsim.bench.peers.cameras import Camera, cameras
from drrsim.bench.peers.peer import Images
from drrsim.geometry import Placement, Views

# All that nanodrr's renderer imports, apart from TorchIO.
_REQUIRED_MODULES = ("nanodrr", "torch", "jaxtyping", "roma", "platformdirs")
# Triton compiles on the first call, and a CUDA graph is recorded over the next two.
_WARM_UP_CALLS = 3


class Nanodrr:
    """Times the call of its `DRR` module by the wall clock, with all its inputs already on the device.

    `samples` is the number of samples on the part of each ray inside the volume. `compiled` wraps the call in
    `torch.compile`, as nanodrr's own benchmark can, which spares small batches most of their launch overhead.
    """

    name: ClassVar[str] = "nanodrr"

    def __init__(
        self,
        attenuation: Volume,
        patient: Placement,
        views: Views,
        threads: int,
        *,
        device: str = "cpu",
        samples: int = 500,
        compiled: bool = False,
    ) -> None:
        posed = cameras(attenuation, patient, views)
        import torch

        _import_without_needing_torchio()
        from nanodrr.data import Subject
        from nanodrr.drr import DRR

        def tensor(values: ArrayLike) -> torch.Tensor:
            return torch.from_numpy(np.array(values, np.float32, order="C")).to(device)

        voxels = tensor(attenuation.array)[None, None]
        self._subject = Subject(
            imagedata=voxels,
            # With one class the labels are never read.
            labeldata=tensor(np.zeros((1, 1, 1, 1, 1))),
            voxel_to_world=tensor(np.diag([*attenuation.spacing, 1])),
            world_to_voxel=tensor(np.diag([*1 / attenuation.spacing, 1])),
            voxel_to_grid=Subject._make_voxel_to_grid(voxels.shape).to(device),
            isocenter=tensor(np.zeros(3)),
            max_label=0,
            convert_to_mu=False,
        )
        self._threads, self._samples, self._device = threads, samples, voxels.device
        # Naming the backend makes a missing Triton an error, where "auto" would quietly take the slow path.
        self._backend = "triton" if voxels.is_cuda else "torch"
        # The PyTorch path holds every sample of a batch in memory, so it gets one view at a time.
        batches = [posed] if voxels.is_cuda else [[camera] for camera in posed]
        self._calls = []
        for batch in batches:
            panels = batch[:1] if _share_a_panel(batch) else batch
            intrinsics = tensor([_inverse_intrinsics(camera) for camera in panels])
            drr = DRR(intrinsics, tensor([camera.distance_mm for camera in panels]), *views.shape)
            if compiled:
                drr = torch.compile(drr, mode="reduce-overhead", fullgraph=True)
            self._calls.append((drr, tensor([_pose(camera) for camera in batch])))
        for _ in range(_WARM_UP_CALLS if voxels.is_cuda or compiled else 0):
            self.run()

    @staticmethod
    def available() -> bool:
        return all(find_spec(module) for module in _REQUIRED_MODULES)

    def run(self) -> tuple[Images, float]:
        import torch

        usual_threads = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            with torch.no_grad():
                started = self._synchronized_clock_s()
                images = [
                    drr(self._subject, poses, n_samples=self._samples, backend=self._backend)
                    for drr, poses in self._calls
                ]
                seconds = self._synchronized_clock_s() - started
        finally:
            torch.set_num_threads(usual_threads)
        return torch.cat(images)[:, 0].cpu().numpy(), seconds

    def _synchronized_clock_s(self) -> float:
        import torch

        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()


def _import_without_needing_torchio() -> None:
    """nanodrr imports TorchIO, and with it SimpleITK, but uses it only to read files."""
    try:
        import_module("torchio")
    except ImportError:
        stand_in = ModuleType("torchio")
        vars(stand_in).update(LabelMap=object, ScalarImage=object)
        sys.modules["torchio"] = stand_in
        try:
            import_module("nanodrr.data")
        finally:
            del sys.modules["torchio"]


def _inverse_intrinsics(camera: Camera) -> Floats:
    """From (column, row, 1), with nanodrr's pixel centres at halves, to a ray of unit depth."""
    slopes = camera.pixel_mm / camera.distance_mm
    matrix = np.diag([*slopes, 1.0])
    matrix[:2, 2] = -(camera.principal_px + 0.5) * slopes
    return matrix


def _share_a_panel(batch: list[Camera]) -> bool:
    panels = np.array([(camera.distance_mm, *camera.pixel_mm, *camera.principal_px) for camera in batch])
    return np.allclose(panels, panels[0], rtol=1e-7)


def _pose(camera: Camera) -> Floats:
    matrix = np.eye(4)
    matrix[:3] = np.column_stack([camera.right, camera.down, camera.forward, camera.source_mm])
    return matrix
