"""The native hook's part in `prewarm`, `aot build` and `doctor`."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Literal

from dsl_kernels.cache import Entry
from dsl_kernels.runtime.compiling.compiler import CompileError
from dsl_kernels.runtime.settings import Environment


@dataclass(frozen=True)
class Prewarmed:
    """The outcome of building the native hook. Jobs can run without it, so a failure is a skip."""

    status: Literal["compiled", "cached", "skipped"]
    entry: Entry | None = None
    reason: str | None = None

    def __str__(self) -> str:
        return f"Native hook: {self.status}{f', since {self.reason}' if self.reason else ''}"


def prewarm() -> Prewarmed:
    from dsl_kernels.runtime.native import supply

    if reason := supply.obstacle(Environment.read()):
        return Prewarmed("skipped", reason=reason)
    try:
        entry, compiled = supply.prewarm()
    except (CompileError, OSError) as error:
        return Prewarmed("skipped", reason=str(error))
    return Prewarmed("compiled" if compiled else "cached", entry)


def diagnose(environment: Environment) -> tuple[Literal["ok", "warning"], str]:
    """Which hook a job would have here. If none is built, this tries a build, and keeps nothing."""
    from dsl_kernels.runtime.native import build, supply
    from dsl_kernels.runtime.native.library import Library

    def in_python(reason: str) -> tuple[Literal["warning"], str]:
        return "warning", f"Python, which costs each call some microseconds, since {reason}"

    if reason := supply.obstacle(environment):
        return in_python(reason)
    start = time.perf_counter()
    try:
        for place, _ in supply.built(environment):
            return "ok", f"native, from {place}"
        if not environment.jit:
            return in_python("JIT is off and no bundle has a native one for this PyTorch")
        Library(build.compile_entry())
    except (CompileError, OSError) as error:
        return in_python(" ".join(str(error).splitlines()[:2]))
    seconds = time.perf_counter() - start
    return "ok", f"Python until a job or prewarm has built the native one, in {seconds:.0f} s"
