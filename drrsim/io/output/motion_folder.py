"""A breathing patient's folder: the saved patient and its report, both or neither."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryFile

from drrsim.anatomy import Patient
from drrsim.errors import InputError
from drrsim.io import save
from drrsim.io.output.staging import nearest_folder, staged_folder
from drrsim.io.paths import refuse_inputs
from drrsim.io.saved import NAME_IN_FOLDER, SUFFIX

REPORT_NAME = "report.html"


class MotionFolder:
    """It refuses on construction, so that a caller finds out before the slow work."""

    def __init__(self, path: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
        if path.suffix.lower() in (SUFFIX, ".html") and not path.is_dir():
            raise InputError(f"the output is a folder for {NAME_IN_FOLDER} and {REPORT_NAME}, unlike {path}")
        with TemporaryFile(dir=nearest_folder(path)):
            pass
        self.path, self._overwrite, self._inputs = path, overwrite, list(inputs)
        self._find_earlier()

    def save(self, patient: Patient, page: str) -> None:
        with staged_folder(self.path, self._find_earlier) as draft:
            save(patient, draft / NAME_IN_FOLDER)
            (draft / REPORT_NAME).write_text(page, encoding="utf-8", errors="replace")

    def _find_earlier(self) -> list[Path]:
        earlier = [file for file in (self.path / NAME_IN_FOLDER, self.path / REPORT_NAME) if file.exists()]
        # A folder that holds a saved patient loads as that patient, which would hide the scans in it.
        refuse_inputs([self.path, *earlier], self._inputs)
        for file in earlier:
            if file.is_dir():
                raise InputError(f"{file} is a folder, and is in the way")
            if not self._overwrite:
                raise InputError(f"{file} exists; pass --overwrite to replace the earlier output")
        return earlier
