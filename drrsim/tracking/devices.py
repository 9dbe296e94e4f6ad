"""Where a network runs."""

import os

import torch

from drrsim.data.ranks import own_backend, own_threads
from drrsim.engine.backends import Backend
from drrsim.errors import BackendError, InputError


def torch_device(name: object = None) -> torch.device:
    """By default this process's GPU, if torch has one."""
    if name is None:
        count = torch.cuda.device_count()
        name = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % count}" if count else "cpu"
    try:
        device = torch.device(f"cuda:{name}" if str(name).isdecimal() else str(name).casefold())
    except RuntimeError:
        device = torch.device("meta")
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"unknown device {name!r}; write cpu, cuda or cuda:1")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise BackendError(f"torch finds no {device} on this machine")
    return device


def limit_torch(threads: int | None) -> None:
    torch.set_num_threads(own_threads(threads))


def backend_beside(device: torch.device, backend: str | Backend, threads: int | None) -> Backend:
    """`auto` renders where the network runs, if it can."""
    is_auto = str(backend).casefold() == "auto"
    if str(backend).casefold() == "cpu" or (is_auto and device.type == "cpu"):
        return own_backend("cpu", None, threads)
    try:
        return own_backend(backend, device.index, threads)
    except BackendError:
        if not is_auto:
            raise
        return own_backend("cpu", None, threads)
