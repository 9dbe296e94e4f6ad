"""The JSON that drrsim stores, which names its format and that format's version."""

import json
from pathlib import Path
from typing import Any

from drrsim.arguments import readable_version
from drrsim.errors import InputError


def parse_document(path: Path, text: str | bytes, kind: str, version: int) -> dict[str, Any]:
    """`text` is from `path`, and must have `kind` as its format."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict) or document.get("format") != kind:
        raise InputError(f"cannot read {path}: it is damaged, or is not a {kind}")
    readable_version(path, document.get("format_version"), version)
    return document
