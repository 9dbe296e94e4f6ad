"""Whether values are Hounsfield units, and the type that stores them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from drrsim.errors import InputError

AIR_HU = -1000
_SAMPLES = 100_000


def compact(values: NDArray[Any]) -> NDArray[Any]:
    """int16 if that loses nothing, else float32."""
    if values.dtype == np.int16:
        return values
    with np.errstate(invalid="ignore", over="ignore"):
        whole = values.astype(np.int16)
        return whole if np.array_equal(whole, values) else values.astype(np.float32, copy=False)


def check_hounsfield(values: NDArray[Any], source: object) -> None:
    """Refuse the usual leftovers of preprocessing, which would render as a block of water or bone."""
    least, most = float(values.min()), float(values.max())
    if not np.isfinite([least, most]).all():
        raise InputError(f"{source} holds NaN or infinity")
    # An odd stride does not keep landing on the same columns.
    sample = values.ravel()[:: values.size // _SAMPLES | 1]
    has_air_or_lung = np.mean((sample > -1100) & (sample < -100)) > 0.001
    if max(-least, most) < 50:
        cause = "it looks normalised"
    elif not has_air_or_lung and np.mean((sample > 800) & (sample < 1300)) > 0.05:
        cause = "it looks offset by 1000 or 1024"
    elif least >= 0:
        cause = "it has no negative values"
    elif least > -500 and np.mean(sample == least) > 0.2:
        cause = "it looks clipped to a display window"
    else:
        return
    raise InputError(
        f"{source} is not in HU (air -1000, water 0): {cause}, running from {least:g} to {most:g}"
    )
