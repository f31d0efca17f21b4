"""Which compiler is installed, found without importing it, which takes a second."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import importlib.util
import platform
from dataclasses import dataclass
from pathlib import Path

OPTIONS = "--enable-tvm-ffi"
ENTRY_POINT = "dsl_kernels_entry"
"""The name of the function in every compiled kernel."""

# The oldest CPU of each architecture and its features, as LLVM names them. Host code only packs
# arguments and launches, so it needs nothing newer.
_BASELINES = {"x86_64": ("x86-64", "+sse2"), "aarch64": ("generic", "+neon")}


class Missing(RuntimeError):
    """The compiler or its runtime library is not installed."""


@dataclass(frozen=True)
class Toolchain:
    """What machine code depends on, other than its spec and sources."""

    compiler: str
    ffi: str
    cuda: str
    cpu: str
    baseline: str
    options: str


@functools.cache
def toolchain() -> Toolchain:
    return Toolchain(
        compiler=_version("nvidia-cutlass-dsl"),
        ffi=_version("apache-tvm-ffi"),
        cuda=runtime_library().parent.parent.name,
        cpu=platform.machine(),
        baseline=",".join(baseline()),
        options=OPTIONS,
    )


def baseline() -> tuple[str, str]:
    """The CPU and the features that host code may count on, so that any host can run it."""
    if (machine := platform.machine()) not in _BASELINES:
        raise Missing(f"nvidia-cutlass-dsl has no build for {machine}")
    return _BASELINES[machine]


@functools.cache
def runtime_library() -> Path:
    """The library that kernels link against, in the CUDA variant that the compiler will choose."""
    package = importlib.util.find_spec("nvidia_cutlass_dsl")
    variants = {
        int(library.parent.parent.name.removeprefix("cu")): library
        for folder in (package and package.submodule_search_locations) or ()
        for library in Path(folder).glob("cu[0-9][0-9]/lib/libcute_dsl_runtime.so")
    }
    if not variants:
        raise Missing("nvidia-cutlass-dsl is not installed")
    driver = _driver_major_version()
    usable = [major for major in variants if driver is None or major <= driver]
    if not usable:
        raise Missing(f"nvidia-cutlass-dsl has no build for this CUDA {driver} driver")
    return variants[max(usable)]


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        raise Missing(f"{distribution} is not installed") from None


def _driver_major_version() -> int | None:
    """The driver's major CUDA version. This does not initialise it, so `fork` stays safe."""
    version = ctypes.c_int()
    try:
        status = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return version.value // 1000 if status == 0 else None
