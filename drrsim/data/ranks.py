"""This process's place among those of a distributed run, and its share of the machine."""

import os
import sys
from contextlib import suppress
from typing import NamedTuple

from drrsim.arguments import whole
from drrsim.engine.backends import Backend, CpuBackend, select_backend
from drrsim.errors import BackendError, InputError

MAX_RANKS = 2**20
_USUAL_MOST_GPUS = 8


class Rank(NamedTuple):
    number: int
    world_size: int

    def share(self, total: int) -> range:
        return range(total * self.number // self.world_size, total * (self.number + 1) // self.world_size)


def find_rank(rank: int | None = None, world_size: int | None = None) -> Rank:
    """As given, or else from torch's process group, or else from the variables that torchrun sets."""
    if (rank is None) != (world_size is None):
        raise InputError("give both rank and world_size, or neither")
    if rank is None:
        distributed = sys.modules.get("torch.distributed")
        if distributed is not None and distributed.is_available() and distributed.is_initialized():
            rank, world_size = distributed.get_rank(), distributed.get_world_size()
        elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            rank, world_size = _variable("RANK", 0), _variable("WORLD_SIZE", 1)
        else:
            rank, world_size = 0, 1
    count = whole("world_size", world_size, 1, MAX_RANKS)
    return Rank(whole("rank", rank, 0, count - 1), count)


def local_ranks() -> int:
    """How many processes of the run share this machine."""
    # Lightning's own launcher does not say, so a machine is taken to hold as many as it usually can.
    guess = min(_variable("WORLD_SIZE", 1), _USUAL_MOST_GPUS) if "LOCAL_RANK" in os.environ else 1
    return max(_variable("LOCAL_WORLD_SIZE", guess), 1)


def own_backend(backend: str | Backend, device: object, threads: int | None) -> Backend:
    """As `select_backend`, but by default the processes on one machine share out its GPUs and its cores."""
    local_rank = _variable("LOCAL_RANK", 0)
    if device is None and local_rank and str(backend).casefold() != "cpu" and not _has_chosen_gpu():
        # A scheduler may show each process only its own GPU, or there may be none.
        with suppress(BackendError):
            return select_backend(backend, local_rank)
    return select_backend(backend, device, own_threads(threads))


def own_threads(threads: int | None) -> int:
    is_chosen = threads is not None or "DRRSIM_THREADS" in os.environ
    return max(CpuBackend(threads).threads // (1 if is_chosen else local_ranks()), 1)


def _has_chosen_gpu() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return bool(cuda and cuda.is_initialized() and cuda.current_device())


def _variable(name: str, default: int) -> int:
    text = os.environ.get(name, str(default))
    if not text.removeprefix("-").isdecimal():
        raise InputError(f"${name} must be a whole number, not {text!r}")
    # Some launchers mark a single process with −1.
    return default if text.startswith("-") else int(text)
