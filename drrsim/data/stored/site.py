"""A dataset's folder while it is written, by processes that share nothing else and may die at any moment.

Every file is drafted out of sight and then renamed. The plan and a receipt for each finished part lie in
`unfinished` until the manifest takes their place.
"""

import errno
import os
import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from drrsim.data.stored import manifest
from drrsim.data.stored.manifest import MANIFEST, Manifest
from drrsim.data.stored.members import Files
from drrsim.errors import InputError
from drrsim.io.output.staging import SCRATCH_PREFIX, locked, nearest_folder, remove_litter

UNFINISHED = "unfinished"
_PLAN, _RECEIPT = "plan.json", ".sha256"


class Site:
    def __init__(self, folder: Path) -> None:
        nearest_folder(folder)
        self.folder, self._unfinished = folder, folder / UNFINISHED

    @property
    def is_complete(self) -> bool:
        return (self.folder / MANIFEST).exists()

    def locked_for(self, rank: int) -> AbstractContextManager[None]:
        """The first rank locks the folder, as any other command would. The others lock only their number."""
        return locked(self.folder / f"rank-{rank}" if rank else self.folder, self.folder)

    def check(self, plan: Manifest) -> Manifest | None:
        """The folder's plan or manifest, which must agree with all that `plan` has. None if it is free."""
        # In this order, since the plan comes before any file, and goes only once the manifest is there.
        others = [path.name for path in self.folder.glob("[!.]*") if path.name != "lost+found"]
        found = manifest.read(self._unfinished / _PLAN)
        found = manifest.read(self.folder / MANIFEST) or found
        if found is not None:
            manifest.refuse_another(self.folder, found, plan)
        elif others:
            raise InputError(
                f"{self.folder} has no {MANIFEST} but holds other files, such as {min(others)}; choose an "
                "empty folder"
            )
        return found

    def claim(self, plan: Manifest) -> Manifest:
        """The plan in force. Of several processes that start at once, one sets it and the rest must agree."""
        if self.check(plan) is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                with self.drafting("plan") as draft:
                    _write_through(draft / _PLAN, manifest.encoded(plan))
                    draft.rename(self._unfinished)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST) and not self.is_complete:
                    raise
        return self.check(plan) or plan

    @contextmanager
    def drafting(self, label: str) -> Iterator[Path]:
        draft = self.folder / f"{SCRATCH_PREFIX}{label}-{uuid4().hex}"
        draft.mkdir()
        try:
            yield draft
        except FileNotFoundError:
            if draft.exists():
                raise
            raise FileNotFoundError(f"another run has taken over these shards of {self.folder}") from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def sweep(self, labels: Collection[str]) -> None:
        """Removes the drafts that killed processes left under these labels."""
        for draft in self.folder.glob(f"{SCRATCH_PREFIX}*"):
            if draft.name.removeprefix(SCRATCH_PREFIX).partition("-")[0] in labels:
                shutil.rmtree(draft, ignore_errors=True)

    def publish(self, draft: Path, names: Sequence[str]) -> None:
        for folder in {os.path.dirname(name) for name in names}:  # noqa: PTH120
            (self.folder / folder).mkdir(exist_ok=True)
        for name in names:
            (draft / name).replace(self.folder / name)

    def differing(self, files: Files) -> Files:
        """Those that the folder lacks, or has with other contents."""
        paths = {name: self.folder / name for name in files}
        return {
            name: files[name]
            for name, path in paths.items()
            if not path.exists() or path.read_bytes() != files[name]
        }

    def add(self, label: str, files: Files) -> None:
        if not files:
            return
        with self.drafting(label) as draft:
            for name, content in files.items():
                (draft / name).parent.mkdir(exist_ok=True)
                _write_through(draft / name, content)
            self.publish(draft, list(files))

    def sign(self, label: str, sha256: str) -> None:
        self.add(label, {f"{UNFINISHED}/{label}{_RECEIPT}": sha256.encode()})

    def receipt(self, label: str) -> str | None:
        try:
            sha256 = (self._unfinished / f"{label}{_RECEIPT}").read_text(errors="replace")
        except FileNotFoundError:
            return None
        return sha256 if re.fullmatch("[0-9a-f]{64}", sha256) else None

    def close(self, files: Files) -> None:
        """The manifest is the last of `files`. Every process that gets this far writes the same bytes."""
        try:
            self.add("closing", files)
        except FileNotFoundError:
            # Another has finished, and swept this draft away.
            if not self.is_complete:
                raise

    def tidy(self) -> None:
        """Parts' drafts are left to their owners, who may be mending them."""
        for path in [*self._unfinished.glob(f"*{_RECEIPT}"), self._unfinished / _PLAN]:
            path.unlink(missing_ok=True)
        # Another rank may have been first, or a user may have left files there.
        with suppress(OSError):
            self._unfinished.rmdir()
        self.sweep(["plan", "closing"])
        remove_litter(self.folder)


def _write_through(path: Path, content: bytes) -> None:
    """On the disk before it is renamed, or a power cut could leave it empty under its final name."""
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
