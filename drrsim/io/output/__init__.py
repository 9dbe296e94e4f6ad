"""Saving rendered views, as a folder of PNG files or as one file."""

from collections.abc import Iterable
from itertools import product
from pathlib import Path

from drrsim.errors import InputError
from drrsim.geometry import Views
from drrsim.io.output.batch import Batch
from drrsim.io.output.folder import earlier_files, write_folder
from drrsim.io.output.stack import check_stack, stack_suffix, write_stack
from drrsim.io.output.staging import nearest_folder, staged_file, staged_folder

__all__ = ["Batch", "Destination"]


class Destination:
    """Where views will go. The suffix picks the format; without one it is a folder, which others may share.

    It refuses on construction, so that a caller finds out before the slow work. With `fps`, the views are a
    sequence, and the batches have the facts `frame`, `time_s` and `signal_mm`.
    """

    def __init__(
        self,
        path: Path,
        views: Views,
        layer: str | None,
        overwrite: bool,
        inputs: Iterable[Path] = (),
        fps: float | None = None,
    ) -> None:
        check_stack(path, views, layer)
        self.path, self._views, self._layer, self._fps = path, views, layer, fps
        self.is_folder = stack_suffix(path) is None
        nearest_folder(path if self.is_folder else path.parent)
        if not self.is_folder and path.is_dir():
            raise InputError(f"{path} is a folder, but its name asks for one file")
        self._stale = earlier_files(path, views, fps) if self.is_folder else [path] * path.exists()
        for source, file in product(filter(Path.is_file, inputs), self._stale):
            if source.samefile(file):
                raise InputError(f"{file} is an input, so it cannot be the output too")
        if self._stale and not overwrite:
            raise InputError(f"{self._stale[0]} exists; pass --overwrite to replace the earlier output")

    def save(self, batches: Iterable[Batch], settings_json: str) -> None:
        """Write `batches`, which together cover the views. Nothing appears until all is written."""
        try:
            if self.is_folder:
                with staged_folder(self.path, self._stale) as draft:
                    write_folder(batches, self._views, draft, settings_json, self._fps)
            else:
                with staged_file(self.path) as draft:
                    write_stack(batches, self._views, draft, self._layer, settings_json)
        except OSError as error:
            raise OSError(f"cannot write {self.path}: {error.strerror or error}") from error
