"""Files for tools that insist on a path. They are in memory, so a full disk does not matter."""

from __future__ import annotations

import ctypes
import itertools
import os
import tempfile
from typing import IO

_RTLD_DI_LINKMAP = 2

_spellings = itertools.count()


def scratch_file(content: bytes = b"") -> IO[bytes]:
    """A file with no name, which vanishes when it is closed or its process is killed."""
    file: IO[bytes]
    try:
        file = open(os.memfd_create("dsl_kernels"), "w+b")  # noqa: SIM115
    except (AttributeError, OSError):  # Some Python builds and sandboxes lack it.
        file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(content)
    file.flush()
    return file


def path_to(file: IO[bytes]) -> str:
    """A `/proc/self/fd` path to an open file, spelled differently on every call.

    `dlopen` caches libraries by path. With the plain path, a reused file descriptor would return
    the previous kernel.
    """
    detour = f"{next(_spellings):b}".replace("0", "/").replace("1", "./")
    return f"/proc/self/fd/{detour}{file.fileno()}"


def load_library(content: bytes, kind: type[ctypes.CDLL] = ctypes.CDLL) -> ctypes.CDLL:
    """Loads a shared library from memory, and leaves it with a path that names no file.

    A backtrace, such as tvm-ffi takes for every error, opens each library by its path. By then the
    descriptor belongs to some other file, and mapping that as a library can crash the process.
    """
    with scratch_file(content) as file:
        library = kind(path_to(file))
    link_map = ctypes.POINTER(ctypes.c_void_p)()  # Its second word is the address of the path.
    ctypes.PyDLL(None).dlinfo(
        ctypes.c_void_p(library._handle), _RTLD_DI_LINKMAP, ctypes.byref(link_map)
    )
    ctypes.memmove(link_map[1], b"/gone", len("/proc"))
    return library
