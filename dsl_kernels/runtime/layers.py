"""Finds the kernel for a spec: in a bundle, else by JIT, else not at all."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.runtime import aot, background, jit, keys, loader, signals, stats, toolchain
from dsl_kernels.runtime.log import warn_once
from dsl_kernels.runtime.op import Kernel, Op
from dsl_kernels.runtime.settings import CompileMode, Environment

JIT_IS_OFF = Decline(
    "no bundle has this kernel, and JIT is off "
    "(DSL_KERNELS_DISABLE_JIT or TORCH_DISABLE_NATIVE_JIT)"
)
NOT_BUILT = Decline('the kernel is not built and compile="never"; `dsl-kernels prewarm` builds it')
COMPILING = Decline("the kernel is being compiled in the background")

failed: dict[Spec, Decline] = {}
"""Kernels that this process will not try again."""


@dataclass(frozen=True)
class Found:
    route: Literal["aot", "jit"]
    kernel: Kernel


def resolve_all(
    kernels: Iterable[tuple[Op, Spec]],
    environment: Environment,
    mode: CompileMode,
    on_ready: Callable[[], None],
) -> Found | Decline:
    """The first of a call's kernels, if all are at hand. In the background, all are queued."""
    answers = [resolve(op, spec, environment, mode, on_ready) for op, spec in kernels]
    return next((each for each in answers if isinstance(each, Decline)), answers[0])


def resolve(
    op: Op, spec: Spec, environment: Environment, mode: CompileMode, on_ready: Callable[[], None]
) -> Found | Decline:
    """Raises no fault of ours. Calls `on_ready` when a compile that it left running has ended."""
    if spec in failed:
        return failed[spec]
    search = functools.partial(_search, op, spec, environment, mode, on_ready)
    is_known = aot.is_loaded(spec, environment.bundles) or jit.is_loaded(spec)
    if is_known or (mode == "background" and spec in background.pending):
        return search()  # A job whose shapes never repeat comes here on every call.
    return signals.sheltered(search)


def _search(
    op: Op, spec: Spec, environment: Environment, mode: CompileMode, on_ready: Callable[[], None]
) -> Found | Decline:
    try:
        if environment.aot and (kernel := aot.kernel(op, spec, environment.bundles)):
            return Found("aot", kernel)
        if not environment.jit:
            return JIT_IS_OFF
        if mode == "background" and spec in background.pending:
            return COMPILING
        if kernel := jit.built_kernel(op, spec):
            return Found("jit", kernel)
        if mode == "never":
            return NOT_BUILT
        if mode == "background":
            background.submit(spec, lambda: _compile(op, spec), then=on_ready)
            return COMPILING
    except Exception as error:
        return give_up(spec, error)
    return _compile(op, spec)


def prepare(op: Op, environment: Environment) -> None:
    """Do now the tens of milliseconds of work that the first miss would otherwise do."""
    signals.sheltered(lambda: _prepare(op, environment))


def _prepare(op: Op, environment: Environment) -> None:
    with suppress(Exception):  # That miss will report it.
        if op.builder:
            keys.provenance(op)
        loader.load_libraries()
        for path in environment.bundles if environment.aot else ():
            aot.open_bundle(path)
        if environment.jit:
            jit.store()
            background.start()


def give_up(spec: Spec, error: Exception) -> Decline:
    """Leave `spec` to stock for the rest of this process, and say so once."""
    signals.reraise_if_from_handler(error)
    message = str(error).strip() or repr(error)
    decline = Decline(f"{spec} is unavailable: {message.splitlines()[0]}")
    if failed.setdefault(spec, decline) is decline:
        stats.failures.count += 1
    if isinstance(error, toolchain.Missing):
        warn_once("toolchain", f"Stock PyTorch will serve every call: {message}.")
    else:
        warn_once(spec, f"Stock PyTorch will serve calls to {spec}: {message}")
    return decline


def _compile(op: Op, spec: Spec) -> Found | Decline:
    with jit.turn(spec):
        try:
            return failed.get(spec) or Found("jit", jit.compile_kernel(op, spec))
        except Exception as error:
            return give_up(spec, error)
