"""Checks that turn a user's arguments into clean values, or name what is wrong with them."""

import operator
import sys
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from numpy.typing import ArrayLike, NDArray

from drrsim.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

Floats = NDArray[np.float64]

MAX_SEED = 2**64 - 1


def is_tensor(value: object) -> TypeGuard["Tensor"]:
    """Whoever holds one has imported torch, so this need not."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def asks_gradient(value: object) -> bool:
    return is_tensor(value) and value.requires_grad and sys.modules["torch"].is_grad_enabled()


def detached(value: Any) -> Any:
    return value.detach() if is_tensor(value) else value


def refuse_gradient(
    name: str, value: object, advice: str = "see `Renderer.project` for those that there are"
) -> None:
    if asks_gradient(value):
        raise InputError(f"{name} asks for a gradient, and there is none here; detach it, or {advice}")


def finite(name: str, value: Any, shape: tuple[int, ...] | None = None) -> Floats:
    """A float64 copy of `value`, which must be finite and, if given, of `shape`."""
    if is_tensor(value):
        refuse_gradient(name, value)
        value = value.detach().cpu().double()
    try:
        array = np.asarray(value, dtype=np.float64).copy()
    except RuntimeError:
        raise InputError(
            f"{name} is a list of tensors that ask for gradients; join them by torch.stack"
        ) from None
    except (TypeError, ValueError):
        raise InputError(f"{name} must be numeric, not {value!r}") from None
    if shape is not None and array.shape != shape:
        wanted = "one number" if not shape else f"{'×'.join(map(str, shape))} numbers"
        raise InputError(f"{name} must be {wanted}, not of shape {array.shape}")
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds NaN or infinity")
    return array


def positive(name: str, value: ArrayLike, shape: tuple[int, ...] | None = None) -> Floats:
    """As `finite`, and above zero."""
    array = finite(name, value, shape)
    if (array <= 0).any():
        raise InputError(f"{name} must be above zero, not {array.tolist()}")
    return array


def within(name: str, value: float, least: float, most: float) -> float:
    """One number from `least` to `most`."""
    number = float(finite(name, value, ()))
    if not least <= number <= most:
        raise InputError(f"{name} must be from {least:,.10g} to {most:,.10g}, not {number:g}")
    return number


def whole(name: str, value: Any, least: int, most: int) -> int:
    """An integer from `least` to `most`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise InputError(f"{name} must be a whole number, not {value!r}") from None
    if not least <= number <= most:
        raise InputError(f"{name} must be from {least:,} to {most:,}, not {number:,}")
    return number


def one_of(name: str, value: str, choices: Collection[str]) -> str:
    """The choice that `value` spells, in any letter case."""
    for choice in choices:
        if str(value).casefold() == choice.casefold():
            return choice
    raise InputError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")


def readable_version(holder: object, found: object, known: int) -> None:
    """Refuses what another release stored, before anything else in it is read."""
    if str(found) != str(known):
        raise InputError(
            f"{holder} has format version {str(found)[:20]}, and this drrsim reads {known}; upgrade drrsim"
        )


def point_text(point_mm: ArrayLike) -> str:
    """As messages give a point of the patient."""
    return "({:z.1f}, {:z.1f}, {:z.1f}) mm LPS".format(*np.ravel(point_mm))


def cell_text(name: str) -> str:
    """For a CSV file. An apostrophe keeps a spreadsheet from taking the name for a formula."""
    return "'" * name.lstrip().startswith((*"=+-@",)) + name
