"""Our kernels in PyTorch's dispatcher.

Once installed, a hook stays, and passes calls on while routing is off. The dispatcher takes no lock
to call a kernel, so removing one that another thread is about to enter could crash the job. A hook
is detached only briefly, while the kernel beneath it is replaced.

A hook is a Python kernel. Once the native hook is built, a native kernel is registered on top of
each Python one, and forwards only the calls that need Python.
"""

from __future__ import annotations

import functools
import os
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

import torch

from dsl_kernels.policy.spec import Decline
from dsl_kernels.runtime import compat, signals
from dsl_kernels.runtime.dispatch import bypass, checkpoints, serving, tensors, torch_overrides
from dsl_kernels.runtime.dispatch.mirrors import Mirror
from dsl_kernels.runtime.dispatch.router import Router, describe
from dsl_kernels.runtime.log import warn_once
from dsl_kernels.runtime.native import supply
from dsl_kernels.runtime.native.library import Library
from dsl_kernels.runtime.native.table import Role
from dsl_kernels.runtime.op import Op
from dsl_kernels.runtime.reporting import recording

# Part of PyTorch's error on calling a kernel that has been removed, such as another library's
# override.
_REMOVED = "has been invalidated"
_ABOVE_BACKENDS = "BackendSelect"

_hooks: dict[tuple[str, str], Hook] = {}
_waiting_for_native: list[Upgradable] = []
_lock = threading.RLock()  # held to change what is in the dispatcher
# A handle keeps a removed kernel in memory, for a thread that was just about to enter it.
_removed: deque[object] = deque(maxlen=1024)


class Upgradable(Protocol):
    """A Python kernel that the native hook can go on top of."""

    def go_native(self, library: Library) -> None: ...


def obstacle(op: Op) -> Decline | None:
    """Why this PyTorch cannot hook the op. None if it can, or if the op overrides nothing."""
    return compat.obstacle(op, compat.HOOKS) if op.overrides else None


def install(router: Router) -> None:
    if router.has_hooks:
        return
    if why := obstacle(router.op):
        compat.warn_of(why)
        return
    for overload, key in router.op.places:
        if (overload, key) in _hooks:
            continue
        try:
            with _lock:
                _hooks[overload, key] = Hook(router, overload, key)
                _waiting_for_native.append(_hooks[overload, key])
        except Exception as error:  # This release may lack that overload, or register otherwise.
            signals.reraise_if_from_handler(error)
            warn_once((overload, key), f"Cannot override {overload} for {key}: {error}")
    router.has_hooks = True
    if router.op.on_routing:
        router.op.on_routing()


def await_native(kernel: Upgradable) -> None:
    _waiting_for_native.append(kernel)


def go_native() -> None:
    """Put the native hook on top of each Python hook, if it has been loaded."""
    with _lock:
        while supply.library and _waiting_for_native:
            _waiting_for_native.pop().go_native(supply.library)


class Hook:
    def __init__(self, router: Router, overload: str, key: str) -> None:
        self._backend = router.op.device.upper()
        if key == self._backend and compat.is_composite(overload, key):
            # Registering a backend kernel for a composite op would lose its gradient, and stop
            # tracers from decomposing it. `BackendSelect` is the next key up, and calls reach it in
            # inference mode too.
            key = _ABOVE_BACKENDS
        self._router, self._overload, self._key = router, overload, key
        # No key lies below a backend's key, so there the keyset is known, and the dispatcher need
        # not pass it.
        self._is_lowest = key == self._backend
        self._table: Mirror | None = None
        self._open_questions: object = 0
        self._function = self._make_function()
        self._attach()

    def go_native(self, library: Library) -> None:
        self._table = Mirror(library, self._router, self._overload)
        self._open_questions = self._table.open_questions
        # Another library may have put its own kernel on top of ours, and we must not bury that.
        if repr(torch.library.get_kernel(self._overload, self._key)) == repr(self._handle):
            self._attach_native(self._table)

    @contextmanager
    def detached(self) -> Iterator[None]:
        """Leave the dispatcher for this block, then register again on top of whatever is there."""
        self._detach()
        try:
            yield
        finally:
            self._attach()

    def _make_function(self) -> Callable[..., Any]:
        """Build the hook. It runs on every call of the op, so it calls few other functions."""
        router, signature, is_lowest = self._router, self._router.signature, self._is_lowest
        lowest = compat.DispatchKeySet(getattr(compat.DispatchKey, self._backend))
        # Above the backend key, calls still arrive with tracers, transforms and subclasses.
        is_plain = tensors.plain_dispatch_to(self._backend)
        is_differentiable = router.op.backward is not None

        def hook(*args: Any, **kwargs: Any) -> Any:
            question = self._table.take_question() if self._open_questions and self._table else None
            keyset, args = (lowest, args) if is_lowest else (args[0], args[1:])
            if bypass.thread.is_bypassed:
                return self._pass_on(keyset, args, kwargs)
            is_on = router.hooked
            if (
                not is_on
                and recording.active
                and not router.off
                and (is_lowest or is_plain(keyset))
            ):
                record(router.op, args, kwargs)
            if (is_on or router.has_pins) and (is_lowest or is_plain(keyset)):
                route = None
                try:
                    if is_differentiable:
                        route = checkpoints.route(router, is_on, args, kwargs)
                    else:
                        key = signature(*args, **kwargs), len(args), *kwargs
                        route = router.routes.get(key) or router.learn(key, args, kwargs)
                    if question is not None and is_on and self._table is not None:
                        self._table.give(question, args, kwargs)
                    if route.launch is not None:
                        result = route.launch(*args, **kwargs)
                        route.tally.count += 1
                        return result
                except Exception as error:
                    stock = functools.partial(self._pass_on, keyset, args, kwargs)
                    return router.rescue(error, route, stock)
                route.tally.count += 1
            elif is_differentiable and (is_on or router.has_pins) and not is_lowest:
                stock = functools.partial(self._without_modes, keyset)
                route, result = serving.under_modes(router, is_on, True, args, kwargs, stock)
                if route is None:
                    return result
                route.tally.count += 1
            try:
                return self._below(keyset, *args, **kwargs)
            except RuntimeError as error:
                if _REMOVED not in str(error):
                    raise
            return self._pass_on(keyset, args, kwargs)

        compat.hide_from_dynamo(hook)
        return hook

    def _without_modes(self, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._pass_on(keyset.remove(compat.DispatchKey.Python), args, kwargs)

    def _pass_on(self, keyset: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the kernel beneath this hook, and attach again if that kernel has been removed."""
        with _lock:  # Another thread may be replacing that kernel.
            kernel = self._below
        try:
            return kernel(keyset, *args, **kwargs)
        except RuntimeError as error:
            if _REMOVED not in str(error):
                raise
        with _lock:
            if self._below is kernel:
                self._detach()
                self._attach()
        return self._below(keyset, *args, **kwargs)

    def _attach(self) -> None:
        beneath = self._beneath = self._kernel_on_top()
        self._below = beneath.call_boxed if beneath else _to_backend(self._overload)
        self._library = torch.library.Library(self._overload.partition("::")[0], "IMPL")
        with _quietly():
            self._library.impl(
                self._overload,
                self._function,
                self._key,
                with_keyset=not self._is_lowest,
                allow_override=True,
            )
        self._handle = torch.library.get_kernel(self._overload, self._key)
        if self._table is not None:
            self._attach_native(self._table)

    def _attach_native(self, table: Mirror) -> None:
        keys = (0, 0) if self._is_lowest else tensors.plain_keys(self._backend)
        role = Role.WITH_BACKWARD if self._router.op.backward else Role.OVERRIDE
        try:
            table.attach(self._handle, self._beneath, self._key, keys, role)
        except Exception as error:  # The Python hook is installed, and keeps serving.
            supply.give_up(error)
        self._handle = torch.library.get_kernel(self._overload, self._key)

    def _detach(self) -> None:
        _removed.append(self._handle)  # A native kernel keeps the Python one in memory too.
        if self._table is not None:
            self._table.detach()
        compat.destroy_library(self._library)

    def _kernel_on_top(self) -> Any:
        if self._key == _ABOVE_BACKENDS and not compat.has_kernel(self._overload, self._key):
            return None
        return torch.library.get_kernel(self._overload, self._key)


def _to_backend(overload: str) -> Callable[..., Any]:
    """What the dispatcher does at `_ABOVE_BACKENDS` for an op that has no kernel there."""
    target = compat.overload_named(overload)
    lower = compat.keys_after(compat.DispatchKey.BackendSelect)
    return lambda keyset, *args, **kwargs: target.redispatch(keyset & lower, *args, **kwargs)


def record(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    try:
        if not isinstance(described := describe(op, args, kwargs), Decline):
            recording.note(op, described[0])
    except Exception as error:  # Stock is about to say what is wrong with this call.
        signals.reraise_if_from_handler(error)


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        yield


@contextmanager
def _detached(overload: str, key: str) -> Iterator[None]:
    with _lock, _quietly():
        hook = _hooks.get((overload, key))
        with hook.detached() if hook else nullcontext():
            if compat.has_kernel(overload, key):
                _removed.append(torch.library.get_kernel(overload, key))
            yield


def _unlock_after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_after_fork)
if not compat.HOOKS.missing:
    torch_overrides.around_each_rebuild(_detached)
