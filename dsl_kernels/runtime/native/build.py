"""Compiles the native hook against the installed PyTorch, and computes its cache key."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import platform
import shutil
import sys
from pathlib import Path

import torch

from dsl_kernels.cache import Entry, Key
from dsl_kernels.cache.entry import HOOK_NAME
from dsl_kernels.cache.spawning import spawn
from dsl_kernels.runtime import settings
from dsl_kernels.runtime.compiling.compiler import CompileError
from dsl_kernels.runtime.compiling.scratch import scratch_file

_FOLDER = Path(__file__).parent
_FFI_HEADER = "tvm/ffi/c_api.h"
_OPTIONS = "-std=c++20 -O2 -DNDEBUG -fPIC -fno-plt -fvisibility=hidden -shared -s -w"


class NoCompiler(CompileError):
    """The host lacks a tool that the build needs. Jobs still run well, so this is no warning."""


@functools.cache
def key() -> Key:
    """The native hook's cache key.

    PyTorch's version is part of the name. Under another version, a bundle's hook is then simply not
    found, and is not reported as a mismatch.
    """
    digest = hashlib.sha256()
    for path in *sorted(_FOLDER.glob("*.h")), _FOLDER / "hook.cpp", ffi_headers() / _FFI_HEADER:
        digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    facts = {
        "torch": str(torch.version.git_version),
        "cpu": platform.machine(),
        "options": _OPTIONS,
        "sources": digest.hexdigest()[:32],
    }
    return Key(f"{HOOK_NAME}[torch={torch.__version__}]", facts)


def find_compiler() -> str:
    names = filter(None, (os.environ.get("CXX"), "c++", "g++", "clang++"))
    if compiler := next(filter(None, map(shutil.which, names)), None):
        return os.path.abspath(compiler)
    raise NoCompiler("no C++ compiler is on PATH")


def compile_entry() -> Entry:
    """Compile the hook. Raises CompileError, whose first line says what happened."""
    root, wanted = Path(torch.__file__).parent, key()
    command = [find_compiler(), *_OPTIONS.split(), str(_FOLDER / "hook.cpp")]
    command += [f"-I{root / 'include'}", f"-I{ffi_headers()}"]
    command += [f"-L{root / 'lib'}", "-ltorch_cpu", "-lc10", "-ldl"]
    watched = [str(_FOLDER / "watch.py"), str(os.getpid()), str(settings.compile_timeout())]
    # Use files, not pipes: a child that the job forks during the build would hold a pipe open.
    with scratch_file() as code, scratch_file() as messages:
        process = spawn(
            [sys.executable, "-I", "-S", *watched, *command],
            stdout=code,
            stderr=messages,
            start_new_session=True,
        )
        try:
            process.wait()
        finally:
            process.terminate()
        code.seek(0)
        messages.seek(0)
        if process.returncode or not (payload := code.read()):
            output = messages.read(4000).decode(errors="replace")
            raise CompileError(f"{command[0]} failed\n{output}".strip())
    if key.__wrapped__() != wanted:
        raise CompileError("its sources changed while this job was running")
    return Entry(wanted, payload, linked=True)


def ffi_headers() -> Path:
    """The include folder of tvm-ffi, found without importing it.

    A job that runs no kernel never has to import that package.
    """
    package = importlib.util.find_spec("tvm_ffi")
    if package is None or package.origin is None:
        raise NoCompiler("apache-tvm-ffi is not installed")
    return Path(package.origin).parent / "include"
