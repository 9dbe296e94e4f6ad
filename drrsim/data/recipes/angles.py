"""Angles to draw from: a range, or even steps."""

from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from drrsim.arguments import Floats, finite
from drrsim.errors import InputError

_MOST_DEG = 720


class Steps(NamedTuple):
    """They leave out `high`."""

    low: float
    high: float
    step: float

    @property
    def angles_deg(self) -> Floats:
        # Rounding must not let `high` in, as it can in `np.arange(low, high, step)`.
        return self.low + self.step * np.arange(np.ceil((self.high - self.low) / self.step - 1e-9))

    def __str__(self) -> str:
        return ":".join(str(angle).removesuffix(".0") for angle in self)


def _parsed(given: Any) -> tuple[float, float] | Steps:
    text = f"{given.start}:{given.stop}:{given.step}" if isinstance(given, range) else given
    has_steps = isinstance(text, Steps) or (isinstance(text, str) and ":" in text)
    angles = finite("an angle", text.split(":") if isinstance(text, str) else text)
    # A list of three could mean steps, or just those three.
    if angles.shape not in ([(3,)] if has_steps else [(), (1,), (2,)]) or abs(angles).max() > _MOST_DEG:
        raise InputError(f"write one angle, a range [from, to] or steps from:to:step, within ±{_MOST_DEG}°")
    low, high, *step = (angles if angles.size > 1 else angles.repeat(2)).tolist()
    if low > high:
        raise InputError(f"the range must rise, but runs from {low:g} to {high:g}; 350 to 10 is [-10, 10]")
    if step and not 1e-3 <= step[0] < high - low:
        raise InputError(f"a step of {step[0]:g} does not divide {low:g} to {high:g}, which is left out")
    return Steps(low, high, step[0]) if step else (low, high)


Angles = Annotated[
    tuple[float, ...],
    PlainValidator(_parsed),
    PlainSerializer(lambda angles: str(angles) if isinstance(angles, Steps) else list(angles)),
]
