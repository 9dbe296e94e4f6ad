"""What the peer adapters have in common."""

from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from drrsim.anatomy import Volume
from drrsim.geometry import Placement, Views

Images = NDArray[np.float32]


class Peer(Protocol):
    """A projector set up for one volume of attenuation per mm and one batch of cone-beam views."""

    name: ClassVar[str]

    def __init__(self, attenuation: Volume, patient: Placement, views: Views, threads: int) -> None: ...

    @staticmethod
    def available() -> bool:
        """Whether the peer is installed."""

    def run(self) -> tuple[Images, float]:
        """Line integrals `[N, H, W]`, and the seconds spent on projection alone."""


def with_zero_border(volume: Volume) -> Volume:
    """The same integrand in float32, for a peer that cuts its rays short in the outermost voxels."""
    array = np.pad(volume.array.astype(np.float32, copy=False), 1)
    return Volume(array, volume.spacing, volume.to_lps((-1, -1, -1)), volume.direction)
