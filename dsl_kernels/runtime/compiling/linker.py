"""Turns an object file into a shared library, which loads without the compiler."""

from __future__ import annotations

import dataclasses
import shutil
import subprocess
import tempfile
from pathlib import Path

from dsl_kernels.cache import Entry
from dsl_kernels.cache.spawning import spawn
from dsl_kernels.runtime.compiling.toolchain import runtime_library
from dsl_kernels.runtime.log import logger

_TIMEOUT_SECONDS = 30


def find() -> str | None:
    return next(filter(None, map(shutil.which, ("cc", "gcc", "clang", "ld"))), None)


def link(entry: Entry) -> Entry:
    """The linked entry, or the entry unchanged if linking fails here. Both forms can be loaded."""
    if entry.linked or (linker := find()) is None:
        return entry
    try:
        runtime = runtime_library().absolute()
        with tempfile.TemporaryDirectory(prefix="dsl-kernels-") as folder:
            Path(folder, "kernel.o").write_bytes(entry.payload)
            _run([linker, "-shared", "-o", "kernel.so", "kernel.o", str(runtime)], folder)
            library = Path(folder, "kernel.so").read_bytes()
    except (OSError, subprocess.SubprocessError) as error:
        logger.info("Cannot link %s: %s %s", entry.key.name, error, getattr(error, "stderr", ""))
        return entry
    return dataclasses.replace(entry, payload=library, linked=True)


def _run(command: list[str], folder: str) -> None:
    with spawn(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        try:
            _, messages = process.communicate(timeout=_TIMEOUT_SECONDS)
        finally:
            process.kill()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command, stderr=messages)
