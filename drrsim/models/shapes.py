"""The sizes of networks, and of their inputs."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from drrsim.arguments import whole
from drrsim.errors import InputError

MAX_CHANNELS = 64
MAX_DEPTH = 64


def depths(name: str, counts: Sequence[int], levels: int) -> list[int]:
    if not isinstance(counts, Sequence) or len(counts) != levels:
        raise InputError(f"{name} must be {levels} whole numbers, one for each level, not {counts!r}")
    return [whole(name, count, 1, MAX_DEPTH) for count in counts]


def check_images(images: Tensor, channels: int, side_px: int | None = None) -> None:
    fits = images.ndim == 4 and images.shape[1] == channels
    if not fits or (side_px is not None and tuple(images.shape[2:]) != (side_px, side_px)):
        wanted = f"[B, {channels}, {side_px or 'H'}, {side_px or 'W'}]"
        raise InputError(f"this network takes images {wanted}, not {list(images.shape)}")


def padded(images: Tensor, multiple_px: int) -> Tensor:
    """The last row and column are repeated, until both sides can be halved often enough."""
    rows, columns = images.shape[2:]
    return functional.pad(images, (0, -columns % multiple_px, 0, -rows % multiple_px), "replicate")
