"""The CUDA source under both of its compilers, and the whole suite's kernels under AddressSanitizer."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, files

import pytest

from drrsim import _native
from drrsim.engine.backends.cupy import NVRTC_OPTIONS, kernel_source
from tests.emulation.backends import ENTRY_POINTS
from tests.emulation.build import ROOT, build

ARCHITECTURES = ("sm_75", "sm_90")


def missing(reason):
    """CI installs every tool, so there a missing one is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def assert_all_in_registers(log):
    reports = dict(re.findall(r"Function properties for drrsim_(\w+)\n.*?(\d+ bytes stack frame.*)", log))
    clean = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    assert reports == dict.fromkeys(ENTRY_POINTS, clean), log


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_nvcc_spills_no_registers(architecture, tmp_path):
    if not shutil.which("nvcc"):
        missing("nvcc is not installed")
    source = ROOT / "kernels" / "cuda" / "launcher.cu"
    options = ["-std=c++17", "--fmad=false", f"-arch={architecture}", "-Xptxas=-v", "-Werror=all-warnings"]
    done = subprocess.run(
        ["nvcc", *options, "-c", source, "-o", tmp_path / "kernels.o"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert_all_in_registers(done.stderr)


def compile_with_nvrtc(source, architecture):
    try:
        libraries = {file.name.partition(".")[0]: file.locate() for file in files("nvidia-cuda-nvrtc")}
    except PackageNotFoundError:
        missing("nvidia-cuda-nvrtc is not installed")
    ctypes.CDLL(libraries["libnvrtc-builtins"])
    nvrtc = ctypes.CDLL(libraries["libnvrtc"])
    added_by_cupy = ("-ftz=true", "--device-as-default-execution-space")
    options = [
        text.encode()
        for text in (*NVRTC_OPTIONS, *added_by_cupy, f"-arch={architecture}", "--ptxas-options=-v")
    ]
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"drrsim.cu", 0, None, None)
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert status == 0, log.value.decode()
    return log.value.decode()


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_nvrtc_spills_no_registers_and_lays_out_arguments_as_the_host_does(architecture, monkeypatch):
    # NVRTC's cache would answer without running ptxas.
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")
    layout = [f"static_assert({expression} == {value});" for expression, value in _native.LAYOUT.items()]
    offset_of = "#define offsetof(Struct, field) __INTADDR__(&static_cast<Struct*>(nullptr)->field)"
    source = "\n".join([kernel_source(), "#undef offsetof", offset_of, "using namespace drrsim;", *layout])
    assert_all_in_registers(compile_with_nvrtc(source, architecture))


def test_every_variant_still_finds_what_it_changes(tmp_path):
    from benchmarks.variants import VARIANTS

    sources = set()
    for place, variant in enumerate(VARIANTS.values()):
        variant.write(folder := tmp_path / str(place))
        texts = "".join(path.read_text() for path in sorted(folder.rglob("*.*h")))
        sources.add((texts, variant.sampler, variant.is_fused))
    assert len(sources) == len(VARIANTS)


@pytest.fixture(scope="module")
def sanitized():
    libraries = [
        subprocess.run(["c++", f"-print-file-name={name}"], capture_output=True, text=True).stdout.strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    is_clang = b"clang" in subprocess.run(["c++", "--version"], capture_output=True).stdout
    if is_clang or not all(map(os.path.isabs, libraries)):
        missing("this test needs GCC and its AddressSanitizer")
    return build("sanitized", "_native", "_emulated_cuda", sanitize=True), libraries


@pytest.mark.sanitizer
def test_kernels_under_address_sanitizer(sanitized):
    folder, libraries = sanitized
    settings = {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
        "DRRSIM_SANITIZED_BUILD": str(folder),
    }
    suites = [
        "engine/test_projection.py",
        "engine/test_bending.py",
        "engine/test_scan_ends.py",
        "engine/test_specks.py",
        "engine/test_adjoint.py",
        "engine/test_fields.py",
        "engine/test_device_fields.py",
        "motion/test_hybrid_batches.py",
        "engine/test_labels.py",
        "engine/test_classes.py",
        "engine/test_points.py",
        "engine/test_image.py",
        "fluoro",
        "kernels/test_extension.py",
        "kernels/test_wild_input.py",
    ]
    # The emulated cupy backend runs the same code as the cuda one, and only rays read a texture. Tests on a
    # real CT, and those of statistics, repeat the others' paths on more pixels.
    left_out = "cupy or (texture and fluoro) or real_chest or sharp_layer or hardening or statistics"
    options = [
        "-qx",
        "--capture=sys",
        "-p",
        "no:cacheprovider",
        "-m",
        "not gpu",
        "-k",
        f"not ({left_out})",
    ]
    command = [sys.executable, "-m", "pytest", *options, *(f"tests/{suite}" for suite in suites)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[:6000]


@pytest.mark.sanitizer
def test_instruction_sets_share_no_code(sanitized):
    """The linker keeps one copy of each inline function, so a shared one could bring AVX-512 to any CPU."""
    objects = list(sanitized[0].glob("CMakeFiles/*.dir/kernels/cpu/entry_points.cpp.o"))
    assert objects
    for path in objects:
        namespace = path.parents[2].stem
        # Names stay mangled, since nm cannot demangle the deepest lambdas.
        listing = subprocess.run(["nm", "--defined-only", path], capture_output=True, text=True, check=True)
        shared = [line for line in listing.stdout.splitlines() if line.split()[1] in "TW"]
        assert [line for line in shared if f"{len(namespace)}{namespace}" not in line] == []
