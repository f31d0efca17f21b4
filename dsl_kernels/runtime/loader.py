"""Turns verified bytes into a function.

Code is loaded from a private copy in memory and never unloaded. So nothing that happens to the
cache can change it, and a CUDA graph can replay it for as long as the process lives.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading

from dsl_kernels.cache import Entry
from dsl_kernels.runtime.op import Kernel
from dsl_kernels.runtime.scratch import path_to, scratch_file
from dsl_kernels.runtime.toolchain import ENTRY_POINT, runtime_library

_engines: list[object] = []
_compiler_lock = threading.Lock()


def load(entry: Entry) -> Kernel:
    load_libraries()
    with scratch_file(entry.payload) as file:
        return (_load_library if entry.linked else _load_object)(path_to(file))


@functools.cache
def load_libraries() -> None:
    """Those whose symbols every kernel needs."""
    import tvm_ffi  # noqa: F401

    ctypes.CDLL(str(runtime_library()))


def _load_library(path: str) -> Kernel:
    import tvm_ffi

    function = ctypes.CDLL(path)[f"__tvm_ffi_{ENTRY_POINT}"]
    return tvm_ffi.Function.__from_extern_c__(ctypes.cast(function, ctypes.c_void_p).value)


def _load_object(path: str) -> Kernel:
    """With no linker on the host, the compiler's own does the job, for a second's import."""
    with _compiler_lock:
        from cutlass import cute

        module = cute.runtime.load_module(path, enable_tvm_ffi=True)
        _engines.append(module)
        return module[ENTRY_POINT]


def _unlock_after_fork() -> None:
    global _compiler_lock
    _compiler_lock = threading.Lock()


os.register_at_fork(after_in_child=_unlock_after_fork)
