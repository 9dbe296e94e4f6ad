"""Whether a point read from another file belongs to the CT."""

import numpy as np

from drrsim.anatomy import Volume
from drrsim.arguments import Floats


def lies_inside(point_mm: Floats, ct: Volume) -> bool:
    index = ct.to_index(point_mm)
    return bool((index >= -0.5).all() and (index <= np.array(ct.array.shape[::-1]) - 0.5).all())
