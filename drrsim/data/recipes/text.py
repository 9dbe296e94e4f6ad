"""Recipes as YAML 1.2, in which 0:45:5 is no number and a key given twice is an error."""

import io
import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import YAMLError

from drrsim.errors import InputError

MAX_BYTES = 100_000
_COMMENT_COLUMN = 32
# These offer alternatives, and only those in use are printed.
_SPARSE = ("imager", "degradation")


def names_file(name: str) -> bool:
    return "." in name or os.sep in name or os.path.isfile(name)  # noqa: PTH113


def parse(content: bytes) -> Any:
    return YAML(typ="safe", pure=True).load(content)


def read(path: Path) -> dict[str, Any]:
    if path.is_dir():
        raise InputError(f"{path} is a folder, and a recipe is a YAML file or a built-in name")
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is too large for a recipe, which has at most {MAX_BYTES:,} bytes")
    try:
        settings = parse(content)
        # Aliases can make a few lines stand for billions of values.
        _count_values(settings, MAX_BYTES)
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or " ".join(str(error).split())
        place = f", line {mark.line + 1}" if mark else ""
        raise InputError(f"cannot read the recipe {path}{place}: {cause[:200]}") from None
    if not isinstance(settings, dict) or not settings:
        raise InputError(f"{path} holds no recipe, which is lines such as 'base: segmentation'")
    return {str(key): value for key, value in settings.items()}


def printed(recipe: BaseModel) -> str:
    writer, text = YAML(), io.StringIO()
    writer.width = 120
    writer.representer.add_representer(
        type(None), lambda representer, _: representer.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    writer.dump(_commented(recipe), text)
    return text.getvalue()


def _count_values(value: Any, most: int) -> int:
    count = 1
    for item in (
        value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    ):
        count += _count_values(item, most - count)
    if count > most:
        raise InputError(f"it stands for more than {MAX_BYTES:,} values")
    return count


def _commented(value: Any, is_sparse: bool = False) -> Any:
    if isinstance(value, tuple):
        items = CommentedSeq(map(_commented, value))
        items.fa.set_flow_style()
        return items
    if not isinstance(value, BaseModel):
        return int(value) if isinstance(value, float) and value.is_integer() else value
    section = CommentedMap()
    for key, item in value:
        if item is not None or not is_sparse or key == "tubes":
            section[key] = _commented(item, key in _SPARSE)
            if description := type(value).model_fields[key].description:
                section.yaml_add_eol_comment(description, key, _COMMENT_COLUMN)
    return section
