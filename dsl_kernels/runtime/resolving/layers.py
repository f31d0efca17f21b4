"""The places that a kernel can come from, in order, and the search through them."""

from __future__ import annotations

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Literal

from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.runtime import progress, signals
from dsl_kernels.runtime.compiling import toolchain
from dsl_kernels.runtime.log import warn_once
from dsl_kernels.runtime.op import Kernel, Op
from dsl_kernels.runtime.reporting import stats
from dsl_kernels.runtime.resolving import ahead, aot, background, jit, keys, loader, remote
from dsl_kernels.runtime.resolving.ahead import Needed
from dsl_kernels.runtime.settings import CompileMode, Environment

JIT_IS_OFF = Decline(
    "no bundle has this kernel, and JIT is off "
    "(DSL_KERNELS_DISABLE_JIT or TORCH_DISABLE_NATIVE_JIT)"
)
NOT_BUILT = Decline('the kernel is not built and compile="never"; `dsl-kernels prewarm` builds it')
COMPILING = Decline("the kernel is being compiled in the background")
EXITING = Decline("Python is exiting, and the kernel is not loaded")

failed: dict[Spec, Decline] = {}
"""Kernels that this process will not try again."""


@dataclass(frozen=True)
class Found:
    route: Literal["aot", "jit"]
    kernel: Kernel


@dataclass(frozen=True)
class Seen:
    """Where a kernel would be found, in words."""

    route: Literal["aot", "jit"]
    kernel: str
    reason: str
    step: str = "loaded"
    """What must happen to the kernel before it can run."""


class Layer(ABC):
    """One source of kernels. Both methods return None to defer to the next layer."""

    @abstractmethod
    def find(self, op: Op, spec: Spec) -> Found | Decline | None: ...

    @abstractmethod
    def look(self, op: Op, spec: Spec) -> Seen | Decline | None:
        """What `find` would answer. It compiles, loads and stores nothing."""


def ordered(
    environment: Environment, mode: CompileMode, on_ready: Callable[[], None] = lambda: None
) -> list[Layer]:
    """The layers that routing and `explain` ask in turn. The last one always answers."""
    bundles = [_Bundles(environment.bundles)] if environment.aot else []
    if not environment.jit:
        return [*bundles, _Stock(JIT_IS_OFF)]
    slow = [_RemoteCache(), _Stock(NOT_BUILT) if mode == "never" else _Compiler()]
    if mode == "background":
        return [*bundles, _Pending(), _LocalCache(), _Background(slow, on_ready)]
    return [*bundles, _LocalCache(), *slow]


def find(layers: Sequence[Layer], op: Op, spec: Spec) -> Found | Decline:
    """The first layer's answer that is not None. Errors in our own code become a `Decline`."""
    try:
        return next(filter(None, (layer.find(op, spec) for layer in layers)))
    except Exception as error:
        return give_up(spec, error)


def look(layers: Sequence[Layer], op: Op, spec: Spec) -> Seen | Decline:
    return next(filter(None, (layer.look(op, spec) for layer in layers)))


@dataclass(frozen=True)
class _Bundles(Layer):
    paths: tuple[str, ...]

    def find(self, op: Op, spec: Spec) -> Found | None:
        kernel = aot.kernel(op, spec, self.paths)
        return Found("aot", kernel) if kernel else None

    def look(self, op: Op, spec: Spec) -> Seen | None:
        for path in self.paths:
            if entry := next(aot.entries(op, spec, path), None):
                return Seen("aot", entry.key.name, f"the kernel is in the bundle {path}")
        return None


class _LocalCache(Layer):
    def find(self, op: Op, spec: Spec) -> Found | None:
        kernel = jit.built_kernel(op, spec)
        return Found("jit", kernel) if kernel else None

    def look(self, op: Op, spec: Spec) -> Seen | None:
        return Seen("jit", str(spec), "the kernel is cached") if jit.is_built(op, spec) else None


class _RemoteCache(Layer):
    def find(self, op: Op, spec: Spec) -> Found | None:
        kernel = jit.fetched_kernel(op, spec)
        return Found("jit", kernel) if kernel else None

    def look(self, op: Op, spec: Spec) -> Seen | None:
        if (cache := remote.current()) and cache.has(keys.key(op, spec)):
            reason = f"the kernel is in the remote cache {cache.label}"
            return Seen("jit", str(spec), reason, step="fetched from the remote cache")
        return None


class _Compiler(Layer):
    def find(self, op: Op, spec: Spec) -> Found | Decline:
        with jit.turn(spec):
            try:
                if spec in failed:
                    return failed[spec]
                return Found("jit", jit.compile_kernel(op, spec, ahead.take(spec)))
            except Exception as error:
                # Still under the lock, so that the next thread sees the failure.
                return give_up(spec, error)
            finally:
                progress.finish(ahead.task_of(op, spec))

    def look(self, op: Op, spec: Spec) -> Seen:
        return Seen("jit", str(spec), "the kernel will be compiled on first use", step="compiled")


@dataclass(frozen=True)
class _Background(Layer):
    """Searches the slow layers on a background thread, so that no call waits for them."""

    slow: Sequence[Layer]
    on_ready: Callable[[], None]

    def find(self, op: Op, spec: Spec) -> Decline:
        background.submit(spec, lambda: find(self.slow, op, spec), then=self.on_ready)
        return COMPILING

    def look(self, op: Op, spec: Spec) -> Seen | Decline:
        if isinstance(seen := look(self.slow, op, spec), Decline):
            return seen
        return replace(seen, reason=f"stock serves it until the kernel has been {seen.step}")


class _Pending(Layer):
    """Declines at once while a kernel is pending, so that each new shape skips a disk read."""

    def find(self, op: Op, spec: Spec) -> Decline | None:
        return COMPILING if spec in background.pending else None

    def look(self, op: Op, spec: Spec) -> None:
        return None  # The later layers say where it is coming from.


@dataclass(frozen=True)
class _Stock(Layer):
    why: Decline

    def find(self, op: Op, spec: Spec) -> Decline:
        return self.why

    def look(self, op: Op, spec: Spec) -> Decline:
        return self.why


def resolve_all(
    kernels: Sequence[Needed],
    environment: Environment,
    mode: CompileMode,
    on_ready: Callable[[], None],
) -> Found | Decline:
    """Resolve all of a call's kernels. Returns the first kernel, or else the first `Decline`.

    It does not stop at a `Decline`, so every missing kernel is compiled or queued. `on_ready` is
    called when a background compile that this call started has ended.
    """
    answers = [_resolve(op, spec, environment, mode, on_ready) for op, spec in kernels]
    if mode == "wait" and NOT_BUILT in answers:
        known = dict(zip(kernels, answers, strict=True))
        compiled = _compile([each for each in kernels if known[each] is NOT_BUILT], environment)
        answers = [*(known | compiled).values()]
    return next((each for each in answers if isinstance(each, Decline)), answers[0])


def _resolve(
    op: Op, spec: Spec, environment: Environment, mode: CompileMode, on_ready: Callable[[], None]
) -> Found | Decline:
    """Find one kernel, but wait for no compile. Errors in our own code become a `Decline`."""
    if spec in failed:
        return failed[spec]
    layers = ordered(environment, "never" if mode == "wait" else mode, on_ready)
    search = functools.partial(find, layers, op, spec)
    is_known = aot.is_loaded(spec, environment.bundles) or jit.is_loaded(spec)
    if is_known or (mode == "background" and spec in background.pending):
        # Search on this thread: a job whose shapes never repeat comes here on every call.
        return search()
    if sys.is_finalizing():
        return EXITING
    if mode == "wait" and environment.jit and ahead.has(spec):
        return NOT_BUILT  # It may be on disk by now, but it counts as a compile of ours.
    return signals.sheltered(search)


def _compile(missing: Sequence[Needed], environment: Environment) -> dict[Needed, Found | Decline]:
    """Compile the first kernel here, while other cores take the rest and all that is foreseen."""

    def each_in_turn() -> dict[Needed, Found | Decline]:
        return {each: find([_Compiler()], *each) for each in missing}

    tasks = [ahead.task_of(*each) for each in missing]
    with progress.waiting(*tasks), looking_ahead(environment, missing):
        return signals.sheltered(each_in_turn)


@contextmanager
def looking_ahead(environment: Environment, needed: Sequence[Needed] = ()) -> Iterator[None]:
    """For a wait: starts the compiles that can go on beside it, and stops them if it is cut short.

    The first of the `needed` kernels is left to the caller.
    """
    foreseen = [x for x in ahead.foreseen(needed[0][1] if needed else None) if x not in needed]

    def is_missing(op: Op, spec: Spec) -> bool:
        if spec in failed or ahead.has(spec):
            return False
        seen = look(ordered(environment, "wait"), op, spec)
        return isinstance(seen, Seen) and seen.step == "compiled"

    def start() -> None:
        with ahead.tolerating_faults():
            ahead.start(needed[1:], is_urgent=True)
            ahead.start([each for each in foreseen if is_missing(*each)])

    try:
        signals.sheltered(start)
        yield
    except BaseException:
        ahead.cancel()
        raise


def prepare(op: Op, environment: Environment) -> None:
    """Do now the tens of milliseconds of work that the first miss would otherwise do."""
    signals.sheltered(lambda: _prepare(op, environment))


def _prepare(op: Op, environment: Environment) -> None:
    with suppress(Exception):  # The first miss will report the error.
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
