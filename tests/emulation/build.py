"""Builds the modules that only tests need, with plain CMake, under build/."""

import fcntl
import os
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Set for the run under AddressSanitizer, whose modules replace the installed ones.
SANITIZED_BUILD = os.environ.get("DRRSIM_SANITIZED_BUILD")


@cache
def build(name, *targets, sanitize=False):
    folder = ROOT / "build" / name
    # CMake and Ninja are installed beside the interpreter, which need not be on the path.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "DRRSIM_CUDA": "OFF"}
    options = [
        f"-DPython_EXECUTABLE={sys.executable}",
        "-DDRRSIM_EMULATOR=ON",
        f"-DDRRSIM_SANITIZE={sanitize}",
    ]
    steps = ["-GNinja", "-S", ROOT, "-B", folder, *options], ["--build", folder, "-t", *targets]
    folder.mkdir(parents=True, exist_ok=True)
    # Test processes that run side by side share the folder.
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for arguments in steps:
            done = subprocess.run(["cmake", *arguments], env=environment, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
    return folder


@cache
def emulated_extension():
    folder = Path(SANITIZED_BUILD or build("emulator", "_emulated_cuda"))
    sys.path.append(str(folder / "tests" / "emulation"))
    import _emulated_cuda

    return _emulated_cuda
