"""What the user has asked for, in code and in the environment."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Literal, NamedTuple

from dsl_kernels.cache.environment import AOT_PATH, PROFILE, starting_folder
from dsl_kernels.cache.folder import default_folder
from dsl_kernels.cache.units import parse_duration
from dsl_kernels.policy import arch
from dsl_kernels.runtime.log import warn_once

CompileMode = Literal["wait", "background", "never"]

TIMEOUT = "DSL_KERNELS_COMPILE_TIMEOUT"
NO_NATIVE_HOOK = "DSL_KERNELS_DISABLE_NATIVE_HOOK"
QUIET = "DSL_KERNELS_QUIET"
NO_PROFILE = "none"
_DEFAULT_TIMEOUT_SECONDS = 120.0


class Switch(NamedTuple):
    """One call of `enabled`, `disabled`, `enable` or `disable`."""

    state: Literal["default", "enabled", "disabled"] = "default"
    ops: frozenset[str] | None = None
    compile: CompileMode = "wait"
    strict: bool = False

    def hooks(self, op: str) -> bool:
        return self.state == "enabled" and (self.ops is None or op in self.ops)


class Environment(NamedTuple):
    """The variables that decide whether a call is routed, and which layer serves it."""

    jit: bool
    aot: bool
    bundles: tuple[str, ...]
    extra_archs: frozenset[str]
    native_hook: bool
    profile: str
    """The path of a profile that takes precedence over all others, `NO_PROFILE`, or empty."""
    cache: Path | None

    @classmethod
    def read(cls) -> Environment:
        paths = filter(None, os.environ.get(AOT_PATH, "").split(os.pathsep))
        profile = os.environ.get(PROFILE, "")
        return cls(
            jit=not (_is_set("DSL_KERNELS_DISABLE_JIT") or _is_set("TORCH_DISABLE_NATIVE_JIT")),
            aot=not (_is_set("DSL_KERNELS_DISABLE_AOT") or _is_set("TORCH_DISABLE_NATIVE_AOT")),
            bundles=tuple(_absolute(AOT_PATH, path) for path in paths),
            extra_archs=_extra_archs(),
            native_hook=not _is_set(NO_NATIVE_HOOK),
            profile=profile if profile in ("", NO_PROFILE) else _absolute(PROFILE, profile),
            cache=default_folder(),
        )


def compile_timeout() -> float:
    try:
        if text := os.environ.get(TIMEOUT):
            return parse_duration(text)
    except ValueError as error:
        warn_once(TIMEOUT, f"Ignoring {TIMEOUT}: {error}.")
    return _DEFAULT_TIMEOUT_SECONDS


def is_quiet() -> bool:
    return _is_set(QUIET)


def _absolute(variable: str, path: str) -> str:
    return os.path.join(starting_folder(variable), os.path.expanduser(path))


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def _extra_archs() -> frozenset[str]:
    archs = set()
    for spelling in os.environ.get(arch.OPT_IN_VARIABLE, "").replace(",", " ").split():
        try:
            archs.add(arch.parse(spelling))
        except ValueError as error:
            warn_once(spelling, f"Ignoring part of {arch.OPT_IN_VARIABLE}: {error}.")
    return frozenset(archs)
