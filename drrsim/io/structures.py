"""The structures that are loaded beside the target: by name, or from mask files."""

import os
import re
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from drrsim.anatomy import Volume
from drrsim.anatomy.patient import MAX_STRUCTURES
from drrsim.anatomy.structure_names import NameFromFile
from drrsim.arguments import one_of, whole
from drrsim.errors import InputError
from drrsim.io.image_files import ImageFile
from drrsim.io.image_scans import stem_of
from drrsim.io.masks import read_mask
from drrsim.io.paths import PathName, existing, names_image_file
from drrsim.io.scans import Phase, Scan

Structures = PathName | Iterable[PathName] | Mapping[str, PathName]

_WITH_LABEL = re.compile(r"(.+):(\d{1,10})")
_WITH_NAME = re.compile(r"([^=/\\]+)=(.+)")


class Request(NamedTuple):
    """`name` is the user's own for it. Without a `path`, `text` is a structure's name."""

    name: str | None
    text: str
    path: Path | None = None
    label: int | None = None


def requests_of(structures: Structures) -> list[Request]:
    if isinstance(structures, str | PathLike):
        structures = [structures]
    if not isinstance(structures, Iterable):
        raise InputError(f"structures must be names or mask files, not {type(structures).__name__}")
    pairs = [*structures.items()] if isinstance(structures, Mapping) else [(None, one) for one in structures]
    whole("the number of structures", len(pairs), 0, MAX_STRUCTURES)
    return [_request(*pair) for pair in pairs]


def read_structures(
    scan: Scan, requests: list[Request] | None, is_phase_named: bool, on: Phase
) -> dict[str, Volume]:
    """With no `requests`, a saved patient has those that it was saved with."""
    own = scan.own_structures if on is scan.reference else {}
    if requests is None:
        return {name: read() for name, read in own.items()}
    masks: dict[str, Volume] = {}
    for request in requests:
        name = request.text
        if request.path is not None:
            if len(scan.phases) > 1 and not is_phase_named:
                raise InputError(
                    f"the mask {request.path} does not say which phase it was drawn on; {scan.how_to_choose}"
                )
            mask = read_mask(ImageFile.single(request.path), 0, request.label, on, f"write {request.path}:N")
        elif scan.structure is not None:
            name, mask = scan.structure(name, on)
        elif own:
            name = one_of("structure", name, own)
            mask = own[name]()
        else:
            raise InputError(f"this CT comes with no structures, so {name!r} must be a mask file")
        if (name := request.name or name) in masks:
            raise InputError(f"two structures are called {name!r}")
        masks[name] = mask.compacted()
    return masks


def _request(name: str | None, given: object) -> Request:
    if not isinstance(given, str | PathLike):
        raise InputError(f"a structure is a name or a mask file, not {type(given).__name__}")
    text = str(given)
    labelled = _WITH_LABEL.fullmatch(text)
    file, label = (labelled[1], int(labelled[2])) if labelled else (text, None)
    if not names_image_file(file):
        return Request(name, text.strip())
    # A path may hold an equals sign too.
    if name is None and (named := _WITH_NAME.fullmatch(file)) and not os.path.exists(file):  # noqa: PTH110
        name, file = named[1], named[2]
    path = existing(file)
    return Request(
        name, NameFromFile(stem_of(path.name) + (f":{labelled[2]}" if labelled else "")), path, label
    )
