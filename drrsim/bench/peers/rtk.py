"""The Reconstruction Toolkit's Joseph projector, on the CPU."""

import time
from importlib.metadata import distributions
from typing import ClassVar

import numpy as np

from drrsim.anatomy import Volume
from drrsim.bench.peers.cameras import cameras
from drrsim.bench.peers.peer import Images, with_zero_border
from drrsim.errors import InputError
from drrsim.geometry import Placement, Views


class Rtk:
    """Projects all views in one update of the filter, which is what is timed."""

    name: ClassVar[str] = "RTK"

    def __init__(self, attenuation: Volume, patient: Placement, views: Views, threads: int) -> None:
        # RTK stops at the outermost voxel centres, where our volumes fade out over one more voxel.
        volume = with_zero_border(attenuation)
        posed = cameras(volume, patient, views)
        pixel_mm = posed[0].pixel_mm
        if not np.allclose([camera.pixel_mm for camera in posed], pixel_mm):
            raise InputError("RTK takes one pixel size for all views")

        import itk

        geometry = itk.ThreeDCircularProjectionGeometry.New()
        for camera in posed:
            column_mm, row_mm = camera.principal_px * pixel_mm
            principal_mm = camera.source_mm + camera.distance_mm * camera.forward
            first_pixel_mm = principal_mm - column_mm * camera.right - row_mm * camera.down
            points = (itk.Point[itk.D, 3](point.tolist()) for point in (camera.source_mm, first_pixel_mm))
            axes = (itk.Vector[itk.D, 3](axis.tolist()) for axis in (camera.right, camera.down))
            if not geometry.AddProjection(*points, *axes):
                raise InputError("RTK cannot express one of these views")

        self._volume = itk.image_from_array(volume.array)
        self._volume.SetSpacing(volume.spacing.tolist())
        self._blank = itk.image_from_array(np.zeros((len(views), *views.shape), np.float32))
        self._blank.SetSpacing([*pixel_mm.tolist(), 1.0])

        image_type = itk.Image[itk.F, 3]
        self._projector = itk.JosephForwardProjectionImageFilter[image_type, image_type].New()
        self._projector.SetInput(0, self._blank)
        self._projector.SetInput(1, self._volume)
        self._projector.SetGeometry(geometry)
        # It adds to its input, which must stay blank for the next run.
        self._projector.InPlaceOff()
        self._projector.GetMultiThreader().SetMaximumNumberOfThreads(threads)

    @staticmethod
    def available() -> bool:
        return any(True for _ in distributions(name="itk-rtk"))

    def run(self) -> tuple[Images, float]:
        import itk

        self._projector.Modified()
        started = time.perf_counter()
        self._projector.Update()
        seconds = time.perf_counter() - started
        return itk.array_from_image(self._projector.GetOutput()), seconds
