"""Recipes and profiles as YAML 1.2, in which 0:45:5 is no number and a key given twice is an error."""

import io
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.constructor import ConstructorError, SafeConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.representer import RoundTripRepresenter

from drrsim.data.recipes.angles import Steps
from drrsim.data.recipes.fields import MaybeThousands
from drrsim.errors import InputError

MAX_BYTES = 100_000
_COMMENT_COLUMN = 32
_NULL = "tag:yaml.org,2002:null"
# These offer alternatives, and only those in use are printed.
_SPARSE = ("imager", "degradation")


class _Constructor(SafeConstructor):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """A key with nothing after it, as when its lines are commented out, changes nothing."""
        blank = [key for key, value in node.value if (value.tag, value.value) == (_NULL, "")]
        # Between braces, YAML reads {a:5} as the key "a:5", and {a: 2,5} as the keys a and 5.
        for key in blank if node.flow_style else ():
            cause = f"{key.value!r} has no value; write {{key: value}}, with a space after the colon"
            raise ConstructorError(problem=f"{cause} and no comma in a number", problem_mark=key.start_mark)
        names = [key.value for key in blank]
        return {
            key: value for key, value in super().construct_mapping(node, deep).items() if key not in names
        }

    def construct_yaml_float(self, node: Any) -> Any:
        number = super().construct_yaml_float(node)
        return MaybeThousands(number) if re.fullmatch(r"[1-9]\d{0,2}\.000", node.value) else number


_Constructor.add_constructor("tag:yaml.org,2002:float", _Constructor.construct_yaml_float)


class _Representer(RoundTripRepresenter):
    pass


_Representer.add_representer(type(None), lambda representer, _: representer.represent_scalar(_NULL, "null"))


def names_file(name: str, built_in: Collection[str]) -> bool:
    is_file = os.path.isfile(name)  # noqa: PTH113
    if is_file and name.casefold() in built_in:
        raise InputError(
            f"{name} is both a built-in recipe and a file here; write ./{name}, or rename the file"
        )
    return is_file or "." in name or os.sep in name


def parse(content: bytes) -> Any:
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _Constructor
    return reader.load(content)


def read(path: Path, kind: str = "recipe", example: str = "base: segmentation") -> dict[str, Any]:
    if path.is_dir():
        raise InputError(f"{path} is a folder, and a {kind} is a YAML file or a built-in name")
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is too large for a {kind}, which has at most {MAX_BYTES:,} bytes")
    try:
        settings = parse(content)
        # Aliases can make a few lines stand for billions of values.
        _count_values(settings, MAX_BYTES)
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or " ".join(str(error).split())
        place = f", line {mark.line + 1}" if mark else ""
        raise InputError(f"cannot read the {kind} {path}{place}: {cause[:200]}") from None
    if not isinstance(settings, dict) or not settings:
        raise InputError(f"{path} holds no {kind}, which is lines such as '{example}'")
    return {str(key): value for key, value in settings.items()}


def printed(recipe: BaseModel, is_sparse: bool = False) -> str:
    writer, text = YAML(), io.StringIO()
    writer.width = 120
    writer.Representer = _Representer
    writer.dump(_commented(recipe, is_sparse), text)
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
    if isinstance(value, Steps):
        return str(value)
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
