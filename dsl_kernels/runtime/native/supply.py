"""Finds the native hook in a bundle or the cache, or builds it while the Python hook serves."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from dsl_kernels.cache import BundleError, Entry
from dsl_kernels.runtime import compat, progress, settings, signals
from dsl_kernels.runtime.log import logger, warn_once
from dsl_kernels.runtime.native import build
from dsl_kernels.runtime.native.library import Library
from dsl_kernels.runtime.resolving import aot, jit, layers
from dsl_kernels.runtime.settings import Environment

if TYPE_CHECKING:
    from dsl_kernels.cache.store import Store

THREAD = "dsl-kernels-hook"

library: Library | None = None
"""The loaded native hook. It is never unloaded."""

_builder: threading.Thread | None = None
_tried: set[tuple[Environment, bool]] = set()
os.register_at_fork(after_in_child=_tried.clear)  # A forked child lacks the build's thread.


def obstacle(environment: Environment) -> str | None:
    if not environment.native_hook:
        return f"{settings.NO_NATIVE_HOOK} is set"
    if compat.cpp_object_of is None:
        return "this PyTorch does not hand its kernels to C++"
    return None


def request(environment: Environment, on_built: Callable[[], None], *, may_build: bool) -> None:
    """Load the hook if it is built. Otherwise start a build, which calls `on_built` if it works."""
    global _builder
    if library or (environment, may_build) in _tried or obstacle(environment):
        return
    _tried.add((environment, may_build))
    with _tolerating_faults():
        # This also imports everything that a build needs. Forking while the build's thread is in an
        # import could hang the child.
        is_loaded = signals.sheltered(lambda: _load_built(environment))
        if not is_loaded and environment.jit and may_build:
            build.find_compiler()
            _builder = threading.Thread(
                target=_build, args=[jit.quiet_store(), on_built], name=THREAD, daemon=True
            )
            _builder.start()


def await_build() -> None:
    """Wait for the build, if there is one, and have the other cores compile what is foreseen."""
    if _builder is not None and _builder.is_alive():
        with progress.waiting(progress.HOOK), layers.looking_ahead(Environment.read()):
            _builder.join()


def is_expected() -> bool:
    """Whether the hook is loaded, or being built."""
    return (_builder is not None and _builder.is_alive()) or library is not None


def built(environment: Environment) -> Iterator[tuple[str, Library]]:
    """Yield the location and the library of each built hook that loads on this host."""
    for path in environment.bundles if environment.aot else ():
        # The search for kernels in this bundle reports any error.
        with suppress(BundleError, OSError):
            if (bundle := aot.open_bundle(path)) and (entry := bundle.get(build.key())):
                yield f"the bundle {path}", Library(entry)
    if environment.jit and (entry := jit.quiet_store().get(build.key())):
        try:
            yield "the cache", Library(entry)
        except OSError:  # It may come from a host with a newer C++ library.
            jit.quiet_store().discard(entry.key)


def prewarm() -> tuple[Entry, bool]:
    """Get or build the hook's cache entry. Also returns whether it had to be compiled.

    Raises CompileError or OSError.
    """
    store = jit.quiet_store()
    was_cached = store.peek(build.key()) is not None
    return store.get_or_build(build.key(), build.compile_entry), not was_cached


def give_up(error: Exception) -> None:
    signals.reraise_if_from_handler(error)
    message = f"Hooks stay in Python, which costs each call some microseconds: {error}"
    if isinstance(error, build.NoCompiler):
        logger.info(message)
    else:
        warn_once(__name__, message)


def _load_built(environment: Environment) -> bool:
    global library
    found = next((each for _, each in built(environment)), None)
    library = library or found
    return found is not None


def _build(store: Store, on_built: Callable[[], None]) -> None:
    global library
    with _tolerating_faults():
        loaded = Library(store.get_or_build(build.key(), build.compile_entry))
        library = library or loaded
        on_built()


@contextmanager
def _tolerating_faults() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        give_up(error)
