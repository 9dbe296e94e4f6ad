"""Saving rendered views, as a folder of PNG files or as one file."""

from collections.abc import Iterable
from pathlib import Path

from drrsim.geometry import Views
from drrsim.io.output.batch import LAYERS, Batch
from drrsim.io.output.folder import OWN_FILES, write_folder
from drrsim.io.output.stack import check_stack, stack_suffix, write_stack
from drrsim.io.output.staging import check_file_is_free, check_folder_is_free, staged_file, staged_folder

__all__ = ["LAYERS", "Batch", "check_destination", "save"]


def check_destination(path: Path, views: Views, layer: str | None, overwrite: bool) -> None:
    """Refuse what `save` would refuse, so that a caller can ask before the slow work."""
    check_stack(path, views, layer)
    if stack_suffix(path):
        check_file_is_free(path, overwrite)
    else:
        check_folder_is_free(path, OWN_FILES, overwrite)


def save(
    batches: Iterable[Batch], views: Views, path: Path, layer: str | None = None, overwrite: bool = False
) -> None:
    """Write `batches`, which together cover `views`. The suffix picks the format; without one it is a folder.

    Nothing appears at `path` until all is written.
    """
    check_destination(path, views, layer, overwrite)
    if stack_suffix(path):
        with staged_file(path) as draft:
            write_stack(batches, views, draft, layer)
    else:
        with staged_folder(path, OWN_FILES) as draft:
            write_folder(batches, views, draft)
