"""Turns verified bytes into a function.

Code is loaded from a private copy in memory and never unloaded. So nothing that happens to the
cache can change it, and a CUDA graph can replay it for as long as the process lives.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import signal
import sys
import threading
from pathlib import Path

from dsl_kernels.cache import Entry
from dsl_kernels.runtime.compiling.scratch import load_library, path_to, scratch_file
from dsl_kernels.runtime.compiling.toolchain import ENTRY_POINT, runtime_library
from dsl_kernels.runtime.op import Kernel

_SIGACTION_BYTES = 256  # more than a `struct sigaction` takes

_engines: list[object] = []
_lock = threading.RLock()


def load(entry: Entry) -> Kernel:
    load_libraries()
    if entry.linked:
        return _entry_point(load_library(entry.payload))
    with scratch_file(entry.payload) as file:
        return _load_object(path_to(file))


@functools.cache
def load_libraries() -> None:
    """Load the shared libraries whose symbols every kernel needs."""
    _load_ffi_library()
    import tvm_ffi  # noqa: F401

    ctypes.CDLL(str(runtime_library()))


def _load_ffi_library() -> None:
    """Load libtvm_ffi, and then restore the SIGSEGV handler that loading it replaces.

    `faulthandler` and a JVM need their own handler, and a JVM's threads rely on the signal in
    normal operation. Loading the library before its Python package leaves them without the handler
    only for a moment, and not for the whole import.
    """
    package = importlib.util.find_spec("tvm_ffi")
    if package is None or package.origin is None:
        return  # The import will say what is wrong.
    sigaction, action = ctypes.PyDLL(None).sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
    path = str(Path(package.origin).parent / "lib" / "libtvm_ffi.so")
    with _lock:  # Another thread must not save tvm-ffi's handler as the original one.
        sigaction(signal.SIGSEGV, None, action)
        try:
            ctypes.CDLL(path)
        finally:
            sigaction(signal.SIGSEGV, action, None)


def _entry_point(library: ctypes.CDLL) -> Kernel:
    import tvm_ffi

    function = library[f"__tvm_ffi_{ENTRY_POINT}"]
    return tvm_ffi.Function.__from_extern_c__(ctypes.cast(function, ctypes.c_void_p).value)


def _load_object(path: str) -> Kernel:
    """Load an unlinked object file with the CuTe DSL's own loader, for hosts with no linker.

    This imports the compiler, which takes a second.
    """
    with _lock:
        excepthook = sys.excepthook
        from cutlass import cute

        sys.excepthook = excepthook  # The import replaces the hook with the compiler's own.
        module = cute.runtime.load_module(path, enable_tvm_ffi=True)
        _engines.append(module)
        return module[ENTRY_POINT]


def _unlock_after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_after_fork)
