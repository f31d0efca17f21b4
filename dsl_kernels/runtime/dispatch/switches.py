"""The process-wide state of the switches, pushed to every op's router when it changes."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from dsl_kernels.runtime import compat, registry
from dsl_kernels.runtime.dispatch import hooks, rivals, torch_overrides
from dsl_kernels.runtime.dispatch.router import Router
from dsl_kernels.runtime.native import supply
from dsl_kernels.runtime.op import Op
from dsl_kernels.runtime.reporting import recording
from dsl_kernels.runtime.resolving import layers
from dsl_kernels.runtime.settings import Environment, Switch

_lock = threading.RLock()
_routers: dict[str, Router] = {}
_base = Switch()
# Each block removes its own entry and restores nothing, so blocks may close in any order.
_blocks: dict[object, Switch] = {}
_registrations: dict[Router, Hashable] = {}
_prepared: set[tuple[str, Environment]] = set()


def current() -> Switch:
    with _lock:
        return next(reversed(_blocks.values()), _base)


def set_base(switch: Switch) -> None:
    """The state outside every block."""
    global _base
    with _lock:
        _base = switch
        _apply()


@contextmanager
def block(switch: Switch) -> Iterator[None]:
    token = object()
    try:
        with _lock:
            _blocks[token] = switch
            _apply()
        yield
    finally:
        with _lock:
            _blocks.pop(token, None)
            _apply()


@contextmanager
def recording_into(calls: recording.Calls) -> Iterator[None]:
    token = object()
    try:
        with _lock:
            recording.active[token] = calls
            _apply()
            forget_routes()  # Calls are noted when they are first seen.
        yield
    finally:
        with _lock:
            recording.active.pop(token, None)
            _apply()


def router_of(op: Op) -> Router:
    registry.register(op)
    with _lock:
        if op.name not in _routers:
            _routers[op.name] = Router(op)
            if current() != Switch() or torch_overrides.veto(op):
                _apply()
        return _routers[op.name]


def would_hook(op: Op) -> bool:
    """Whether the current switch routes the op, even if it has yet to reach the router."""
    switch = current()
    return switch.hooks(op.name) and not _waits(op, switch)


def lacks_native_hook(op: Op) -> bool:
    """Whether the op is left unhooked because there is no native hook."""
    return _waits(op, current()) and not router_of(op).has_hooks


def forget_routes() -> None:
    for router in list(_routers.values()):
        router.forget()


def ignore_pins() -> None:
    """Stop watching for recomputations. It is safe only if no checkpoint awaits its backward."""
    for router in list(_routers.values()):
        router.has_pins = False


def _apply() -> None:
    with _lock:
        switch, environment, ops = current(), Environment.read(), list(registry.ops.values())
        if switch.state == "disabled":
            torch_overrides.bypass(
                {name.removesuffix(".default") for op in ops for name in op.overrides}
            )
        else:
            torch_overrides.resume()
        # Before Python 3.12, starting a thread as the interpreter ends would wait for ever.
        has_threads = not sys.is_finalizing()
        prepares = has_threads and switch.compile == "background"
        wants_native = has_threads and switch.state == "enabled"
        if wants_native and not supply.library and any(map(_may_be_hooked, ops)):
            supply.request(environment, hooks.go_native, may_build=switch.compile != "never")
            if compat.has_names and switch.compile == "wait":
                supply.await_build()  # PyTorch raises if a Python hook is given a named tensor.
        registrations = rivals.state()
        for op in ops:
            router = _routers.get(op.name) or _routers.setdefault(op.name, Router(op))
            if (switch.hooks(op.name) and not _waits(op, switch)) or recording.active:
                hooks.install(router)
            if router.has_hooks and switch.hooks(op.name):
                _look_for_rivals(router, registrations)
            if prepares and (op.name, environment) not in _prepared:
                _prepared.add((op.name, environment))
                layers.prepare(op, environment)
            router.configure(switch, environment, vetoed=torch_overrides.veto(op) is not None)
        if wants_native:
            hooks.go_native()


def _may_be_hooked(op: Op) -> bool:
    return bool(op.overrides) and current().hooks(op.name) and not hooks.obstacle(op)


def _look_for_rivals(router: Router, registrations: Hashable) -> None:
    if router.rival or _registrations.get(router) != registrations:
        _registrations[router] = registrations
        router.rival = rivals.of(router.op)


def _waits(op: Op, switch: Switch) -> bool:
    """Whether the op must stay unhooked because no native hook is loaded or being built."""
    return op.waits_for_native_hook and switch.ops is None and not supply.is_expected()


def _restart_after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _prepared.clear()
    # Some routes wait for a background compile, whose thread the child does not have.
    forget_routes()


def _apply_unless_untouched() -> None:
    if current() != Switch() or recording.active:
        _apply()


registry.listeners.append(_apply_unless_untouched)
torch_overrides.after_each_switch(_apply)
os.register_at_fork(after_in_child=_restart_after_fork)
