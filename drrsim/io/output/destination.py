"""Where a command's views go, and what they may replace there."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from drrsim.arguments import Floats, one_of
from drrsim.errors import InputError
from drrsim.geometry import Setup, Views
from drrsim.io.output.batch import Batch
from drrsim.io.output.folder import earlier_files, write_folder
from drrsim.io.output.formats import FORMATS, Job
from drrsim.io.output.stack import check_stack, stack_suffix, write_stack
from drrsim.io.output.staging import (
    is_foreign_dicom,
    nearest_folder,
    refuse_foreign_dicom,
    staged_file,
    staged_folder,
)
from drrsim.io.paths import refuse_inputs


class Destination:
    """Where views will go. The suffix picks the format; without one it is a folder, which others may share.

    It refuses on construction, so that a caller finds out before the slow work. With `fps`, the views are a
    sequence, and the batches have the facts `frame`, `time_s` and `signal_mm`. `files` is a folder's format.
    `identity` is the CT whose patient DICOM output is to name.
    """

    def __init__(
        self,
        path: Path,
        views: Views,
        layer: str | None,
        overwrite: bool,
        inputs: Iterable[Path] = (),
        fps: float | None = None,
        files: str | None = None,
        identity: Path | None = None,
    ) -> None:
        check_stack(path, views, layer)
        self.path, self.views, self._layer, self._fps = path, views, layer, fps
        suffix = stack_suffix(path)
        self.is_folder = suffix is None
        own = {None: "png", ".dcm": "dicom"}.get(suffix)
        self.files = own if files is None else one_of("format", files, FORMATS)
        if not self.is_folder and self.files != own:
            raise InputError(f"--format {self.files} fills a folder, but {path.name} names one file")
        if self.files is not None:
            FORMATS[self.files].check(views, layer)
        self._identity = None
        if identity is not None:
            if self.files != "dicom":
                raise InputError("--with-identity is for DICOM output")
            from drrsim.io.output.rt_images import identity_in

            self._identity = identity_in(identity)
        nearest_folder(path if self.is_folder else path.parent)
        if not self.is_folder and path.is_dir():
            raise InputError(f"{path} is a folder, but its name asks for one file")
        self._overwrite, self._inputs = overwrite, list(inputs)
        self._find_earlier()

    def save(
        self, batches: Iterable[Batch], settings: Mapping[str, Any], signal_mm: Floats | None = None
    ) -> None:
        """Write `batches`, which together cover the views. Nothing appears until all is written.

        A sequence needs `signal_mm`, all its frames' at once, to choose those of its contact sheet.
        """
        settings_json = json.dumps({**settings, "files": self.files}, indent=2)
        patient = Setup(np.array(settings["isocenter_mm"]), settings["position"])
        if self.is_folder:
            with staged_folder(self.path, self._find_earlier) as draft:
                files = FORMATS[str(self.files)](Job(self.views, draft, self._layer, patient, self._identity))
                write_folder(batches, files, self.views, draft, settings_json, self._fps, signal_mm)
            return
        with staged_file(self.path) as draft:
            self._find_earlier()
            if self.files is None:
                write_stack(batches, self.views, draft, self._layer, settings_json)
            else:
                from drrsim.io.output.rt_images import RtImageWriter

                [batch] = batches
                image, layer = batch.layer(self._layer)[0], self._layer or batch.picture_layer
                RtImageWriter(patient, self._identity).write(draft, image, self.views, layer)

    def _find_earlier(self) -> list[Path]:
        """The files that the output will replace. It refuses if they must stay."""
        if self.is_folder:
            earlier = earlier_files(self.path, self.views, self._fps, self.files == "rtk")
        else:
            earlier = [self.path] * self.path.exists()
        if self.files == "dicom":
            refuse_foreign_dicom(earlier)
        earlier = [file for file in earlier if not is_foreign_dicom(file)]
        refuse_inputs(earlier, self._inputs)
        if earlier and not self._overwrite:
            raise InputError(f"{earlier[0]} exists; pass --overwrite to replace the earlier output")
        return earlier
