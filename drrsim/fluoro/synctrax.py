"""How the noise of the SyncTraX image intensifier depends on the grey level, as fitted by Yan et al.

The coefficients are from the authors' program. The paper does not print them.
"""

import numpy as np

from drrsim.arguments import Floats

# fmt: off
_PROBABILITY = (
    -4.16140640e+00, 5.49064559e-01, -3.06594141e-02, 9.49310219e-04, -1.78007921e-05, 2.12708277e-07,
    -1.65394930e-09, 8.32232741e-12, -2.60897803e-14, 4.62481576e-17, -3.53588299e-20,
)
_AMPLITUDE = (
    -4.29686757e+01, 5.71962084e+00, -3.11870511e-01, 9.45399391e-03, -1.75439648e-04, 2.09435941e-06,
    -1.63778491e-08, 8.32438135e-11, -2.64339500e-13, 4.75459543e-16, -3.69212867e-19,
)
# fmt: on


def _tabulate(coefficients: tuple[float, ...]) -> Floats:
    # The terms cancel so nearly that float32 would be off by up to 0.49.
    return np.polyval(coefficients[::-1], np.arange(256.0)).clip(min=0)


PROBABILITY_BY_GREY = _tabulate(_PROBABILITY)
AMPLITUDE_BY_GREY = _tabulate(_AMPLITUDE)
