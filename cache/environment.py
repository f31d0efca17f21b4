"""Paths in environment variables, which must mean the same after a job changes its directory."""

from __future__ import annotations

import os
from contextlib import suppress

CACHE_DIR, AOT_PATH = "DSL_KERNELS_CACHE_DIR", "DSL_KERNELS_AOT_PATH"
PROFILE = "DSL_KERNELS_PROFILE"
REMOTE = "DSL_KERNELS_REMOTE"
REMOTE_KEY, REMOTE_TIMEOUT = "DSL_KERNELS_REMOTE_KEY", "DSL_KERNELS_REMOTE_TIMEOUT"

_seen: dict[str, tuple[str | None, str]] = {}


def starting_folder(variable: str) -> str:
    """The working directory as it was when the variable was first seen with its present value."""
    value = os.environ.get(variable)
    if variable not in _seen or _seen[variable][0] != value:
        folder = ""
        with suppress(OSError):  # The directory may have been deleted.
            folder = os.getcwd()
        _seen[variable] = value, folder
    return _seen[variable][1]


def note_starting_folders() -> None:
    for variable in CACHE_DIR, AOT_PATH, PROFILE, REMOTE:
        starting_folder(variable)
