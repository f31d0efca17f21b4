"""Functions that call an op's kernels with no switch, and with no overload of PyTorch's."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from dsl_kernels.policy.spec import Decline
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.dispatch import hooks, serving, switches, tensors
from dsl_kernels.runtime.dispatch.mirrors import Mirror
from dsl_kernels.runtime.dispatch.own_ops import OwnOp
from dsl_kernels.runtime.dispatch.router import KernelUnavailable, Route, Router
from dsl_kernels.runtime.native import supply
from dsl_kernels.runtime.native.library import Library
from dsl_kernels.runtime.native.table import Role
from dsl_kernels.runtime.op import Op
from dsl_kernels.runtime.records import modes
from dsl_kernels.runtime.reporting import stats

NOT_PLAIN = Decline("the call is traced or transformed, needs gradients, or has unusual tensors")
_TRACEABLE_TYPES = (torch.Tensor, torch.nn.Parameter, compat.FakeTensor, compat.FunctionalTensor)
_NAMESPACE = "dsl_kernels_direct"

_library = torch.library.Library(_NAMESPACE, "FRAGMENT")
_numbers = itertools.count()

Function = Callable[..., Any]


def direct(
    op: Op,
    *,
    traced: Function | None = None,
    use_profile: bool = True,
    fallback: Function | None = None,
) -> Function:
    """A function that runs `op`'s kernel where one applies, and `op.stock` elsewhere.

    It needs no `enabled()` block, and obeys `disabled()`. A kernel is invisible to autograd and
    to tracers, so calls that involve either go to `traced` if it is given, such as `custom_op(op)`.
    An op that declares a backward serves eager calls that need gradients itself.

    With `use_profile=False`, the rules of the card's profile never leave a call to `op.stock`. Use
    it where the fallback is slower than what the profile was measured against. `fallback`, if
    given, replaces `op.stock`.
    """
    return Direct(op, traced, use_profile, fallback or op.stock).function


def for_plain_calls(op: Op, fallback: Function) -> Function:
    """A quicker direct function, with no profile, for a caller that has checked its arguments.

    They must be positional and have no subclass among them, and nothing may be tracing the call.
    """
    made = Direct(op, None, False, fallback)
    function, count_modes = made.function, compat.count_modes
    if compat.CHECKPOINTS.missing:
        return function

    def quickly(*args: Any) -> Any:
        if (overload := made.attempt) is None or count_modes():
            listener = modes.listener.get()
            return listener.launch(op, function, args) if listener else function(*args)
        try:
            result = overload(*args)
        except RuntimeError:
            if not tensors.are_named(args, {}):  # `torch.ops` takes no named tensor.
                raise
            result = None
        return fallback(*args) if _is_nothing(result) else result

    return quickly


def _is_nothing(result: Any) -> bool:
    """Whether a dispatcher op has declined its call."""
    if type(result) is not tuple:
        return result is None
    return result[0] is None and all(each is None for each in result)


@functools.cache
def as_backward(op: Op) -> Direct:
    """What autograd nodes call."""
    made = Direct(op, None, True, op.stock)
    hooks.go_native()  # A native node needs it, and a model runs many forwards before a backward.
    return made


def in_python(
    router: Router, traced: Function | None, use_rules: bool, stock: Function
) -> Function:
    """The whole of a direct function. The native hook only repeats what this decides."""
    op = router.op
    if obstacle := compat.obstacle(op):
        return _only_stock(router, obstacle, stock)
    stock_is_hooked, is_differentiable = _is_hooked(op, stock), op.backward is not None

    def function(*args: Any, **kwargs: Any) -> Any:
        inputs = tensors.among(args, kwargs)
        transformed = compat.under_transform()
        compiling = is_dynamo_compiling()
        route: Route | None
        if (
            compiling
            or transformed
            or not tensors.are_plain(inputs)
            or (not is_differentiable and tensors.need_gradients(inputs))
        ):
            if is_differentiable and not (compiling or transformed):
                route, result = serving.under_modes(
                    router, not router.off, use_rules, args, kwargs, stock
                )
                if route is None:
                    return result
            if traced and not transformed and _suit_custom_op(inputs):
                return traced(*args, **kwargs)
            if compiling:
                return stock(*args, **kwargs)
            route = router.decline(NOT_PLAIN)
        elif router.off and not router.has_pins:
            return stock(*args, **kwargs)
        else:
            route, result = serving.serve(router, not router.off, use_rules, args, kwargs, stock)
            if route is None:
                return result
        hook_will_count = (
            stock_is_hooked and router.hooked and any(t.device.type == op.device for t in inputs)
        )
        if not (router.off or hook_will_count):
            route.tally.count += 1
        return stock(*args, **kwargs)

    return function


class Direct(OwnOp):
    """A direct function. If its op has a schema, plain calls go through a dispatcher op."""

    def __init__(self, op: Op, traced: Function | None, use_rules: bool, stock: Function) -> None:
        router = switches.router_of(op)
        self._use_rules, self._stock = use_rules, stock
        self._name = f"{op.name}_{next(_numbers)}"
        self._in_python = self.function = in_python(router, traced, use_rules, stock)
        self.attempt: Function | None = None
        """The dispatcher op, once it is native. It returns nothing for a declined call."""
        self._nothing: Any = None
        self._in_cpp: int | None = None
        if op.schema and not op.schema.endswith("-> ()"):  # No result would read as a decline.
            super().__init__(router, self._serve)
            self.function = self._front()
        self.function.__name__ = self.function.__qualname__ = op.name

    def in_cpp(self) -> int | None:
        """The address by which a native node calls this function, or None if it cannot."""
        return self._in_cpp

    def go_native(self, library: Library) -> None:
        name, backend = f"{_NAMESPACE}::{self._name}", self.router.op.device.upper()
        if not hasattr(getattr(torch.ops, _NAMESPACE), self._name):
            self._define()
        self.mirror = _DirectMirror(library, self.router, name, self._use_rules, self._stock)
        telling, wanted = tensors.plain_keys(backend)
        python = torch.library.get_kernel(name, backend)
        try:
            for key in f"Autograd{backend}", backend:
                self.mirror.attach(python, None, key, (telling, wanted), Role.DIRECT)
        except Exception as error:  # The function keeps running in Python.
            return supply.give_up(error)
        if self._in_cpp is None:
            self._in_cpp = library.new_backward(name.encode(), telling & ~wanted)
        self.attempt = compat.unwrapped(compat.overload_named(name))

    def _define(self) -> None:
        for overload, kernel in (self._name, self.kernel), (f"{self._name}.stock", self._stock):
            _library.define(f"{overload}{self.router.op.schema}")
            _library.impl(overload, kernel, "CompositeImplicitAutograd")
        count = len(compat.schema_of(f"{_NAMESPACE}::{self._name}").returns)
        self._nothing = (None,) * count if count > 1 else None

    def _serve(self, *args: Any) -> Any:
        result = self._in_python(*args)
        return self._nothing if result is None else result

    def _front(self) -> Function:
        python, stock, suit_dispatcher = self._in_python, self._stock, tensors.suit_dispatcher

        def function(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return python(*args, **kwargs)
            if (overload := self.attempt) is None:
                result = python(*args, **kwargs)
                self.ask_for_native()
                return result
            if kwargs or not suit_dispatcher(args):
                return python(*args, **kwargs)
            try:
                result = overload(*args)
            except RuntimeError:
                if not tensors.are_named(args, {}):
                    raise
                result = None
            return stock(*args) if _is_nothing(result) else result

        return function


class _DirectMirror(Mirror):
    def __init__(
        self, library: Library, router: Router, overload: str, use_rules: bool, stock: Function
    ) -> None:
        self.use_rules, self._stock_is_hooked = use_rules, _is_hooked(router.op, stock)
        self._hook_counts = False
        super().__init__(library, router, overload)

    def is_on(self) -> bool:
        return not self.router.off

    def follow(self) -> None:
        if self._hook_counts != (self._stock_is_hooked and self.router.hooked):
            self._hook_counts = not self._hook_counts
            self.forget(only_stopgaps=False)
        super().follow()

    def declining(self, tally: stats.Tally) -> stats.Tally | None:
        return _UNCOUNTED if self._hook_counts else tally


_UNCOUNTED = stats.Tally()


def _is_hooked(op: Op, stock: Function) -> bool:
    """Whether the fallback meets the op's hook, which then counts the call."""
    return getattr(stock, "__name__", None) in op.overridden_names


def _only_stock(router: Router, obstacle: Decline, stock: Function) -> Function:
    """The direct function on a PyTorch that lacks something which the op needs."""

    def function(*args: Any, **kwargs: Any) -> Any:
        if not (is_dynamo_compiling() or router.off):
            on_device = any(t.device.type == router.op.device for t in tensors.among(args, kwargs))
            if router.switch.strict and on_device:
                raise KernelUnavailable(obstacle.reason)
            compat.warn_of(obstacle)
            router.decline(obstacle).tally.count += 1
        return stock(*args, **kwargs)

    return function


def _suit_custom_op(inputs: list[torch.Tensor]) -> bool:
    """Whether a custom op can take these tensors.

    A sparse or named tensor, or a subclass such as DTensor, has rules only for stock's ops.
    """
    if not is_dynamo_compiling() and tensors.are_named(inputs, {}):
        return False
    return all(
        type(tensor) in _TRACEABLE_TYPES and tensor.layout == torch.strided and not tensor.is_nested
        for tensor in inputs
    )
