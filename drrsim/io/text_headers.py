"""What ITK leaves unchecked in MetaImage and NRRD files: their text headers, and the data's length."""

import gzip
import re
from io import BufferedIOBase
from pathlib import Path

from drrsim.errors import InputError
from drrsim.io.streams import count_bytes, count_inflated_bytes

_LONGEST_LINE_BYTES = 1 << 20
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.I)
_VECTORS = ("DimSize", "ElementSpacing", "ElementSize", "Offset", "Position", "Origin")
_MATRICES = ("TransformMatrix", "Rotation", "Orientation")
_MILLIMETRES = re.compile(r"|mm|millimet(er|re)s?", re.I)
# A list or a numbered pattern, with a file for each slice.
_SEVERAL_FILES = re.compile(r"^LIST\b|%\d*d")
_LINE_END_BYTES = 2


def check_metaimage_header(path: Path) -> None:
    """ITK takes 1 mm for an absent spacing, and zeros for all that follows a malformed number."""
    with path.open("rb") as file:
        fields = _metaimage_fields(file)
    if not fields.get("NDims", "").isdigit() or "ElementDataFile" not in fields:
        raise InputError(
            f"the header of {path} is truncated or malformed: it needs NDims and ElementDataFile"
        )
    if not fields.keys() & {"ElementSpacing", "ElementSize"}:
        raise InputError(f"{path} has no ElementSpacing, so the size of its voxels is unknown")
    for name in filter(fields.__contains__, _VECTORS + _MATRICES):
        count = int(fields["NDims"]) ** (2 if name in _MATRICES else 1)
        words = fields[name].split()
        if len(words) < count or not all(map(_NUMBER.fullmatch, words)):
            raise InputError(
                f"{name} in {path} must be {count} numbers with no commas, not {fields[name][:100]!r}"
            )


def check_metaimage_data(path: Path, expected_bytes: int) -> None:
    with path.open("rb") as file:
        fields = _metaimage_fields(file)
        header_bytes = file.tell()
    name, skipped_bytes = fields["ElementDataFile"], int(fields.get("HeaderSize", 0))
    is_text = not _is_true(fields.get("BinaryData", "True"))
    # A HeaderSize of -1 puts the data at the end of a file of any length.
    if is_text or skipped_bytes < 0 or _SEVERAL_FILES.search(name):
        return
    is_attached = name.upper() == "LOCAL"
    with (path if is_attached else path.parent / name).open("rb") as file:
        file.seek(skipped_bytes or (header_bytes if is_attached else 0))
        count = count_inflated_bytes if _is_true(fields.get("CompressedData", "")) else count_bytes
        _check_length(path, count(file), expected_bytes)


def nrrd_header(path: Path) -> dict[str, str]:
    with path.open("rb") as file:
        return _nrrd_fields(file)


def check_nrrd_header(path: Path) -> None:
    """ITK takes 1 mm for an absent spacing, and every unit for mm."""
    fields = nrrd_header(path)
    if "sizes" not in fields:
        raise InputError(f"the header of {path} is truncated or malformed: it has no sizes")
    if not fields.keys() & {"spacedirections", "spacings"}:
        raise InputError(f"{path} has no space directions or spacings, so the size of its voxels is unknown")
    for unit in re.findall(r'"(.*?)"', fields.get("spaceunits") or fields.get("units", ""))[:3]:
        if not _MILLIMETRES.fullmatch(unit):
            raise InputError(f"{path} gives its lengths in {unit!r}; convert them to mm")


def check_nrrd_data(path: Path, expected_bytes: int) -> None:
    with path.open("rb") as file:
        fields = _nrrd_fields(file)
        header_bytes = file.tell()
    name, skipped_bytes = fields.get("datafile", ""), int(fields.get("byteskip", 0))
    encoding = fields["encoding"].lower()
    if encoding not in ("raw", "gz", "gzip") or _SEVERAL_FILES.search(name):
        return
    with (path.parent / name if name else path).open("rb") as file:
        file.seek(0 if name else header_bytes)
        for _ in range(int(fields.get("lineskip", 0))):
            file.readline()
        stored_bytes = count_bytes(file if encoding == "raw" else gzip.GzipFile(fileobj=file))
    if skipped_bytes >= 0:
        _check_length(path, stored_bytes - skipped_bytes, expected_bytes)


def _metaimage_fields(file: BufferedIOBase) -> dict[str, str]:
    fields: dict[str, str] = {}
    while "ElementDataFile" not in fields and (line := _read_line(file)):
        if match := re.match(r"\s*(\w+)\s*[=:](.*)", line):
            fields[match[1]] = match[2].strip()
    return fields


def _nrrd_fields(file: BufferedIOBase) -> dict[str, str]:
    """Names lose their case and spaces, which the format leaves free."""
    fields = {}
    while line := _read_line(file).strip():
        name, _, value = line.partition(": ")
        fields[name.replace(" ", "").lower()] = value.strip()
    return fields


def _read_line(file: BufferedIOBase) -> str:
    return file.readline(_LONGEST_LINE_BYTES).decode(errors="surrogateescape")


def _is_true(value: str) -> bool:
    return value.startswith(("T", "t", "1"))


def _check_length(path: Path, stored_bytes: int, expected_bytes: int) -> None:
    if not 0 <= stored_bytes - expected_bytes <= _LINE_END_BYTES:
        raise InputError(
            f"{path} has {stored_bytes:,} bytes of voxel data, "
            f"where the size and type in its header call for {expected_bytes:,}"
        )
