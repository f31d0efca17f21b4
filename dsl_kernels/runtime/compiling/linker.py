"""Turns an object file into a shared library, which loads without the compiler."""

from __future__ import annotations

import dataclasses
import shutil
import subprocess
import tempfile
from pathlib import Path

from dsl_kernels.cache import Entry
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
        with tempfile.TemporaryDirectory(prefix="dsl-kernels-") as folder:
            Path(folder, "kernel.o").write_bytes(entry.payload)
            subprocess.run(
                [linker, "-shared", "-o", "kernel.so", "kernel.o", runtime_library().absolute()],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TIMEOUT_SECONDS,
                check=True,
            )
            library = Path(folder, "kernel.so").read_bytes()
    except (OSError, subprocess.SubprocessError) as error:
        logger.info("Cannot link %s: %s %s", entry.key.name, error, getattr(error, "stderr", ""))
        return entry
    return dataclasses.replace(entry, payload=library, linked=True)
