"""What all parts of a recipe share: ranges, names, and errors that say which key is at fault."""

import difflib
import reprlib
from collections.abc import Collection, Mapping
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from drrsim.arguments import one_of
from drrsim.errors import InputError

_MOST_ERRORS = 4


class MaybeThousands(float):
    """A number written as 10.000 is, which as a count is more likely ten thousand than ten."""


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def spelt_out(cls, given: Any) -> Any:
        """The settings that a short form stands for."""
        return {} if given is None else given

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        settings = cls.spelt_out(given)
        if not isinstance(settings, Mapping):
            return settings
        for key, value in settings.items():
            if key not in cls.model_fields:
                near = difflib.get_close_matches(str(key).casefold(), cls.model_fields, 1)
                advice = f"did you mean {near[0]}?" if near else f"choose from {', '.join(cls.model_fields)}"
                raise InputError(f"unknown key {reprlib.repr(key)}; {advice}")
            # Python would read these as 1 and 0.
            has_bool = any(
                isinstance(item, bool) for item in (value if isinstance(value, list | tuple) else [value])
            )
            if has_bool and cls.model_fields[key].annotation is not bool:
                raise InputError(f"{key} takes neither true nor false, but a number or a name")
            if isinstance(value, MaybeThousands) and cls.model_fields[key].annotation in (int, int | None):
                raise InputError(f"{key} is a whole number; for {value:.3f} write {value:g} or {value:g}000")
        return {key: _plain(value) for key, value in settings.items()}


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _both_ends(given: Any) -> Any:
    if isinstance(given, str) and not given.strip().lstrip("+-").replace(".", "", 1).isdecimal():
        raise InputError(f"write one number, or two as [1, 2], not {reprlib.repr(given)}")
    if not isinstance(given, list | tuple):
        return given, given
    if len(given) != 2:
        raise InputError(f"write one number, or two as [1, 2], not {len(given)}")
    return given


def _rising(least: float, most: float, ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] > ends[1]:
        raise InputError(f"the range must rise, but runs from {ends[0]:g} to {ends[1]:g}")
    if ends[0] < least or ends[1] > most:
        raise InputError(f"the range must lie in {least:g} … {most:g}, unlike [{ends[0]:g}, {ends[1]:g}]")
    return ends


def rising(least: float, most: float) -> AfterValidator:
    return AfterValidator(partial(_rising, least, most))


def named(what: str, choices: Collection[str]) -> AfterValidator:
    return AfterValidator(partial(one_of, what, choices=choices))


Share = Annotated[float, Field(ge=0, le=1)]
# One number stands for both.
Pair = Annotated[tuple[float, float], BeforeValidator(_both_ends)]
WholePair = Annotated[tuple[int, int], BeforeValidator(_both_ends)]


_Place = Annotated[int, Field(ge=0)]
_Side = Annotated[int, Field(ge=2)]
Box = tuple[_Place, _Place, _Side, _Side]


def explained(error: ValidationError, tags: Collection[str]) -> str:
    """One line. `tags` are the parts of a place that pydantic adds, and that are no keys."""
    problems = {}
    for problem in error.errors(include_url=False):
        place = ".".join(part for part in problem["loc"] if isinstance(part, str) and part not in tags)
        cause = problem["msg"].removeprefix("Value error, ").replace("Input should be", "must be")
        if problem["type"] == "model_type":
            cause = "must hold keys and their values"
        if problem["type"] not in ("value_error", "missing"):
            cause += f", not {reprlib.repr(problem['input'])}"
        problems[place] = f"{place}: {cause}" if place else cause
    return "; ".join(list(problems.values())[:_MOST_ERRORS])
