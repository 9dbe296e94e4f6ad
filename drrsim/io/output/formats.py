"""The files that a folder of output holds for its views: PNG, RT Images, or a stack for RTK."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from drrsim.errors import InputError
from drrsim.geometry import Placement, Views
from drrsim.io.output import rtk
from drrsim.io.output.batch import Batch
from drrsim.io.output.encoding import write_png
from drrsim.io.output.stack import check_memory
from drrsim.io.output.tiles import tube_numbers

PICTURE_LAYERS = ("image", "degraded", "colour", "label")


class Picture(NamedTuple):
    stem: Path
    image: NDArray[Any]
    layer: str
    view: int
    time_s: float


class Job(NamedTuple):
    """What a format needs beside the batches."""

    views: Views
    folder: Path
    layer: str | None
    patient: Placement
    identity: Mapping[str, str] | None


def tube_folder(layer: str, tube: int) -> str:
    return f"{layer}_tube{tube}"


class Png:
    def __init__(self, job: Job) -> None:
        self._job = job

    @staticmethod
    def check(views: Views, layer: str | None) -> None:
        if layer is not None:
            raise InputError(
                "--layer picks what goes into one file or into DICOM, and the output is PNG files"
            )

    def add(self, batch: Batch, first: int) -> None:
        pictures = list(self._pictures(batch, first))
        with ThreadPoolExecutor() as encoders:
            list(encoders.map(lambda one: write_png(one.image, one.stem.with_suffix(".png")), pictures))

    def finish(self) -> None:
        """For a format that holds its views back."""

    def _layers(self, batch: Batch) -> dict[str, NDArray[Any]]:
        layers = {name: batch.layers[name] for name in PICTURE_LAYERS if name in batch.layers}
        return layers | {f"structure{number}": one for number, one in enumerate(batch.structure_labels, 1)}

    def _pictures(self, batch: Batch, first: int) -> Iterator[Picture]:
        """A sequence has a folder for each layer and tube."""
        views, folder, facts = self._job.views, self._job.folder, batch.facts
        is_sequence = "frame" in facts
        digits = max(4, len(str(len(views) // (len(tube_numbers(views[:16])) if is_sequence else 1) - 1)))
        for layer, images in self._layers(batch).items():
            for index, image in enumerate(images):
                stem, time_s = folder / f"{layer}_{first + index:0{digits}}", 0.0
                if is_sequence:
                    (subfolder := folder / tube_folder(layer, facts["tube"][index])).mkdir(exist_ok=True)
                    stem, time_s = (
                        subfolder / f"{facts['frame'][index]:0{digits}}",
                        float(facts["time_s"][index]),
                    )
                yield Picture(stem, image, layer, first + index, time_s)


class Dicom(Png):
    def __init__(self, job: Job) -> None:
        from drrsim.io.output.rt_images import RtImageWriter

        super().__init__(job)
        self._writer = RtImageWriter(job.patient, job.identity)

    @staticmethod
    def check(views: Views, layer: str | None) -> None:
        from drrsim.io.dicom.rt_geometry import check_views

        check_views(views)
        if str(layer).casefold() in ("labels", "thicknesses"):
            raise InputError(f"an RT Image has one channel, so it cannot hold {layer}")

    def add(self, batch: Batch, first: int) -> None:
        for one in self._pictures(batch, first):
            view = self._job.views[one.view : one.view + 1]
            self._writer.write(one.stem.with_suffix(".dcm"), one.image, view, one.layer, one.time_s)

    def _layers(self, batch: Batch) -> dict[str, NDArray[Any]]:
        layer = self._job.layer
        return super()._layers(batch) if layer is None else {layer.casefold(): batch.layer(layer)}


class Rtk(Png):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._stack = np.empty((len(job.views), *job.views.shape), np.float32)

    @staticmethod
    def check(views: Views, layer: str | None) -> None:
        rtk.check_views(views)
        check_memory(views)
        if str(layer).casefold() not in ("none", "line_integral", "thickness"):
            raise InputError(f"RTK reconstructs from line_integral or thickness, not {layer}")

    def add(self, batch: Batch, first: int) -> None:
        self._stack[first : first + len(batch)] = batch.layer(self._job.layer or "line_integral")

    def finish(self) -> None:
        rtk.save(self._stack, self._job.views, self._job.folder)


FORMATS: dict[str, type[Png]] = {"png": Png, "dicom": Dicom, "rtk": Rtk}
