"""What the user has asked for, in code and in the environment."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Literal, NamedTuple

from dsl_kernels.cache.environment import AOT_PATH, CACHE_DIR, PROFILE, starting_folder
from dsl_kernels.cache.folder import default_folder
from dsl_kernels.cache.units import parse_duration
from dsl_kernels.policy import arch, cards
from dsl_kernels.runtime.log import warn_once

CompileMode = Literal["wait", "background", "never"]

TIMEOUT = "DSL_KERNELS_COMPILE_TIMEOUT"
CHECK_TIMEOUT = "DSL_KERNELS_CHECK_TIMEOUT"
NO_CHECKS = "DSL_KERNELS_DISABLE_CHECKS"
NO_NATIVE_HOOK = "DSL_KERNELS_DISABLE_NATIVE_HOOK"
STAND_IN = "DSL_KERNELS_STAND_IN"
QUIET = "DSL_KERNELS_QUIET"
NO_PROFILE = "none"
_NO_JIT = "DSL_KERNELS_DISABLE_JIT", "TORCH_DISABLE_NATIVE_JIT"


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
    checks: bool
    """Whether a kernel must pass a check before it serves on a card that we have never run."""

    @classmethod
    def read(cls) -> Environment:
        paths = filter(None, os.environ.get(AOT_PATH, "").split(os.pathsep))
        profile = os.environ.get(PROFILE, "")
        return cls(
            jit=not any(map(_is_set, _NO_JIT)),
            aot=not (_is_set("DSL_KERNELS_DISABLE_AOT") or _is_set("TORCH_DISABLE_NATIVE_AOT")),
            bundles=tuple(_absolute(AOT_PATH, path) for path in paths),
            extra_archs=_extra_archs(),
            native_hook=not _is_set(NO_NATIVE_HOOK),
            profile=profile if profile in ("", NO_PROFILE) else _absolute(PROFILE, profile),
            cache=default_folder(),
            checks=not _is_set(NO_CHECKS),
        )

    def for_trials(self) -> dict[str, str]:
        """The variables under which a new process finds the same kernels, and holds none back."""
        return {
            AOT_PATH: os.pathsep.join(self.bundles),
            CACHE_DIR: str(self.cache or ""),
            **dict.fromkeys(_NO_JIT if self.jit else (), "0"),
            PROFILE: NO_PROFILE,
            arch.OPT_IN_VARIABLE: ",".join(arch.OPT_IN),
            NO_CHECKS: "1",
        }


def compile_timeout() -> float:
    return _seconds(TIMEOUT, 120.0)


def check_timeout() -> float:
    return _seconds(CHECK_TIMEOUT, 30.0)


@functools.cache
def stand_in() -> cards.Card | None:
    """The card whose place Hopper takes. It is read once, since loaded kernels go by their spec."""
    try:
        if text := os.environ.get(STAND_IN):
            if (card := cards.parse(text)).arch in arch.PROVEN:
                raise ValueError(f"{text} needs no stand-in")
            return card
    except ValueError as error:
        warn_once(STAND_IN, f"Ignoring {STAND_IN}: {error}.")
    return None


def compiled_for(target: str) -> str:
    """The GPU whose machine code a kernel of `target` becomes. Its builder still sees `target`."""
    if target == arch.HOST:  # Such a kernel ignores the GPU, but has to name one.
        return arch.HOPPER
    # Without the suffix, the compiler refuses what only Hopper has, such as `wgmma`.
    return "sm_90" if target != arch.HOPPER and stand_in() else target


def is_quiet() -> bool:
    return _is_set(QUIET)


def _seconds(variable: str, default: float) -> float:
    try:
        if text := os.environ.get(variable):
            return parse_duration(text)
    except ValueError as error:
        warn_once(variable, f"Ignoring {variable}: {error}.")
    return default


def _absolute(variable: str, path: str) -> str:
    return os.path.join(starting_folder(variable), os.path.expanduser(path))


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def _extra_archs() -> frozenset[str]:
    archs = {card.arch} if (card := stand_in()) else set()
    for spelling in os.environ.get(arch.OPT_IN_VARIABLE, "").replace(",", " ").split():
        try:
            archs.add(arch.parse(spelling))
        except ValueError as error:
            warn_once(spelling, f"Ignoring part of {arch.OPT_IN_VARIABLE}: {error}.")
    return frozenset(archs)
