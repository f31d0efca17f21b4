"""Our kernels in PyTorch's dispatcher.

A hook stays once it is in, and passes calls on while routing is off. The dispatcher takes no lock
to call a kernel, so removing one that another thread is about to enter could crash the job.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch._C._dynamo import eval_frame

from dsl_kernels.policy.spec import Decline
from dsl_kernels.runtime import native, recording, tensors
from dsl_kernels.runtime.log import warn_once
from dsl_kernels.runtime.op import Op
from dsl_kernels.runtime.router import Router, describe

_hooks: dict[tuple[str, str], Hook] = {}


def install(router: Router, *, only_over_native: bool = False) -> None:
    for overload, key in _places(router.op):
        if (overload, key) in _hooks or (only_over_native and not native.overrides(overload, key)):
            continue
        try:
            _hooks[overload, key] = Hook(router, overload, key)
        except RuntimeError as error:  # This release of PyTorch may not have that overload.
            warn_once((overload, key), f"Cannot override {overload} for {key}: {error}")


class Hook:
    def __init__(self, router: Router, overload: str, key: str) -> None:
        self._router, self._overload, self._key = router, overload, key
        self._function = self._make_function()
        _hide_from_dynamo(self._function)
        self._library: torch.library.Library | None = None
        self._find_stock_and_attach()

    @contextmanager
    def detached(self) -> Iterator[None]:
        """Step out of the dispatcher, and go back on top of whatever is there afterwards."""
        was_attached = self._detach()
        try:
            yield
        finally:
            if was_attached:
                self._attach()

    def _make_function(self) -> Callable[..., Any]:
        router, signature, pass_on = self._router, self._router.signature, self._pass_on

        def hook(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            if router.hooked:
                route = None
                try:
                    key = signature(*args, **kwargs)
                    route = router.routes.get(key) or router.learn(key, args, kwargs)
                    if route.launch is not None:
                        result = route.launch(*args, **kwargs)
                        route.tally.count += 1
                        return result
                except Exception as error:
                    stock = functools.partial(pass_on, keyset, args, kwargs)
                    return router.rescue(error, route, stock)
                route.tally.count += 1
            elif recording.active and not router.off:
                _record(router.op, args, kwargs)
            return pass_on(keyset, args, kwargs)

        def hook_above_autograd(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            # Tracers, transforms and subclasses have not been peeled off this high up.
            if (router.hooked or recording.active) and (
                tensors.under_transform() or not tensors.are_plain(tensors.among(args, kwargs))
            ):
                return pass_on(keyset, args, kwargs)
            return hook(keyset, *args, **kwargs)

        return hook_above_autograd if self._key.startswith("Autograd") else hook

    def _pass_on(self, keyset: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """To what would have run without us, or under `disabled()` to true stock."""
        kernel = self._stock if self._router.disabled else self._below
        try:
            return kernel(keyset, *args, **kwargs)
        except RuntimeError as error:
            if "has been invalidated" not in str(error):
                raise
        # That kernel was another library's override, which has since been removed.
        self._detach()
        self._find_stock_and_attach()
        return (self._stock if self._router.disabled else self._below)(keyset, *args, **kwargs)

    def _find_stock_and_attach(self) -> None:
        with native.lifted(self._overload, self._key):
            self._stock = self._kernel_on_top()
        self._attach()

    def _attach(self) -> None:
        self._below = self._kernel_on_top()
        self._library = torch.library.Library(self._overload.partition("::")[0], "IMPL")
        with _quietly():
            self._library.impl(
                self._overload, self._function, self._key, with_keyset=True, allow_override=True
            )

    def _detach(self) -> bool:
        library, self._library = self._library, None
        if library is not None:
            library._destroy()
        return library is not None

    def _kernel_on_top(self) -> Callable[..., Any]:
        kernel: Any = torch.library.get_kernel(self._overload, self._key)
        return kernel.call_boxed


def _places(op: Op) -> Iterator[tuple[str, str]]:
    # Autograd keys first: a composite op's autograd kernel is lost once it has a backend kernel.
    for key in sorted(op.dispatch_keys or [op.device.upper()]):
        for overload in op.overrides:
            yield overload.removesuffix(".default"), key


def _record(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    with suppress(Exception):  # Stock is about to say what is wrong with this call.
        if not isinstance(described := describe(op, args, kwargs), Decline):
            recording.note(op.name, described[0])


def _hide_from_dynamo(function: Callable[..., Any]) -> None:
    """After a graph break, `torch.compile` would trace any Python that the dispatcher calls."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        yield


@contextmanager
def _detached(overload: str, key: str) -> Iterator[None]:
    hook = _hooks.get((overload, key))
    with hook.detached() if hook else nullcontext(), _quietly():
        yield


native.around_each_rebuild(_detached)
