"""Decides how each of an op's calls is served, and remembers the decision by signature."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import torch

from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.runtime import signals
from dsl_kernels.runtime.dispatch import checking, devices, profiles, tensors
from dsl_kernels.runtime.log import warn_once
from dsl_kernels.runtime.op import CallerError, Kernel, Launch, Op
from dsl_kernels.runtime.records.launcher import Launcher
from dsl_kernels.runtime.records.writing import Overlap
from dsl_kernels.runtime.reporting import recording, stats
from dsl_kernels.runtime.resolving import layers
from dsl_kernels.runtime.settings import Environment, Switch

if TYPE_CHECKING:
    from dsl_kernels.runtime.dispatch.direct import Direct

MAX_SIGNATURES = 4096
_OVERLAP = Decline("a tensor to be written shares memory with another")
_AT_ANY_SPEED = object()

# The errors that a launch raises for an argument it cannot take. Device errors are RuntimeErrors.
_ARGUMENT_ERRORS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class KernelUnavailable(RuntimeError):
    """Under `strict=True`, a call that the policy accepts could not run its kernel."""


@dataclass(slots=True)
class Route:
    """How calls of one signature are served: by `launch`, or by stock if there is none."""

    tally: stats.Tally
    launch: Launch | None = None
    spec: Spec | None = None
    kernel: Kernel | None = None


class Mirror(Protocol):
    """A copy of a router's decisions, which the native hook reads."""

    def follow(self) -> None: ...
    def forget(self, *, only_stopgaps: bool) -> None: ...


class Router:
    """Routes one op's calls.

    `hooks.py` and `direct.py` look a signature up in `routes`, and call `learn` only on a miss.
    """

    def __init__(self, op: Op) -> None:
        self.op = op
        self.signature = op.signature or tensors.default_signature
        self.switch = Switch()
        self.has_hooks = False  # whether all of the op's hooks are in the dispatcher
        self.hooked = False  # whether calls through the dispatcher are routed
        self.rival: Decline | None = None  # another library's override, which hooks yield to
        self.off = False  # whether even direct calls go to stock
        self.mirrors: list[Mirror] = []
        self._has_pins = False
        self.is_random = op.backward.is_random if op.backward else None
        self._environment: Environment | None = None
        # Invalidating a cache of routes replaces its dict, and never clears it. A thread that is
        # still deciding then writes its stale route to the old dict, so no lock is needed.
        self.routes: dict[Hashable, Route] = {}
        # Temporary stock routes, for calls whose kernel is not available yet.
        self._stopgaps: dict[Hashable, Route] = {}
        self._proven: set[Spec | None] = set()  # kernels that have served a call
        _routers.append(self)

    @property
    def has_launched(self) -> bool:
        return bool(self._proven)

    def has_run(self, spec: Spec) -> bool:
        """Whether that kernel has served a call since the routes were last forgotten."""
        return spec in self._proven

    @property
    def has_pins(self) -> bool:
        """Whether a checkpoint may have pinned a route, which overrides switches and `routes`."""
        return self._has_pins

    @has_pins.setter
    def has_pins(self, value: bool) -> None:
        if value != self._has_pins:
            self._has_pins = value
            for mirror in self.mirrors:
                mirror.forget(only_stopgaps=False)
                mirror.follow()

    def configure(self, switch: Switch, environment: Environment, *, vetoed: bool) -> None:
        self.switch = switch
        if environment != self._environment:
            self._environment = environment
            self.forget()
        self._forget_stopgaps()
        self.off = vetoed or switch.state == "disabled"
        self.hooked = not (vetoed or self.rival) and switch.hooks(self.op.name)
        for mirror in self.mirrors:
            mirror.follow()

    def forget(self) -> None:
        self.routes, self._stopgaps, self._proven = {}, {}, set()
        for mirror in self.mirrors:
            mirror.forget(only_stopgaps=False)

    def recall(self, signature: Hashable) -> tuple[Route | None, bool]:
        """The remembered route, and whether it is a stopgap until the kernel is available."""
        route = self.routes.get(signature)
        return route or self._stopgaps.get(signature), route is None

    def key(self, args: Sequence[Any], kwargs: Mapping[str, Any], use_rules: bool) -> Hashable:
        """A launch finds its arguments by position, so the key says how they were passed."""
        signature = self.signature(*args, **kwargs), len(args), *kwargs
        return signature if use_rules else (signature, _AT_ANY_SPEED)

    def find(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        use_rules: bool = True,
        switch: Switch | None = None,
    ) -> tuple[Hashable, Route]:
        """A call's route, and the key under which it is remembered."""
        key = self.key(args, kwargs, use_rules)
        route = self.routes.get(key) or self.learn(key, args, kwargs, switch, use_rules=use_rules)
        return key, route

    def learn(
        self,
        signature: Hashable,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        switch: Switch | None = None,
        *,
        use_rules: bool = True,
    ) -> Route:
        """The route for a signature that `routes` lacks, under `switch` or the current one."""
        routes, stopgaps = self.routes, {} if switch else self._stopgaps
        if route := stopgaps.get(signature):
            return route
        op, switch = self.op, switch or self.switch

        described = describe(op, args, kwargs)
        if isinstance(described, Decline):
            return _remember(routes, signature, self.decline(described))
        call, device = described
        recording.note(op, call)
        kernels = self.kernels(call, device, use_rules=use_rules)
        if isinstance(kernels, Decline):
            return _remember(routes, signature, self.decline(kernels))

        environment, ready = self.environment(), forget_stopgaps
        found = layers.resolve_all(kernels, environment, switch.compile, ready)
        if not isinstance(found, Decline):
            found = checking.objection(kernels, call, device, environment, switch, ready) or found
        if isinstance(found, Decline):
            if switch.strict and found is not checking.PENDING:
                raise KernelUnavailable(found.reason)
            return _remember(stopgaps, signature, self.decline(found))
        kernel, spec = (found.kernel, kernels[0][1]) if op.builder else (None, None)
        if op.bind:
            launch = op.bind(kernel, spec, call, device)
        else:
            assert op.launch_record
            recorder = functools.partial(op.launch_record, spec, call, device)
            backward = self.backward().function if op.backward else None
            launch = Launcher(op.name, kernel, recorder, device, args, kwargs, backward).function()
        launch = devices.guarded(launch, device)
        route = Route(stats.tally(op.public_name, found.route), launch, spec, kernel)
        if spec not in self._proven:
            route.launch = functools.partial(self._prove, route, launch)
        return _remember(routes, signature, route)

    def backward(self) -> Direct:
        """The direct function of the op's backward."""
        from dsl_kernels.runtime.dispatch.direct import as_backward  # It is built on routers.

        assert self.op.backward
        return as_backward(self.op.backward.op)

    def environment(self) -> Environment:
        self._environment = self._environment or Environment.read()
        return self._environment

    def kernels(
        self, call: Any, device: torch.device, *, use_rules: bool = True
    ) -> list[tuple[Op, Spec]] | Decline:
        if isinstance(card := devices.card(device), Decline):
            return card
        return profiles.kernels(self.op, call, card, self.environment(), use_rules=use_rules)

    def _prove(self, route: Route, launch: Launch, /, *args: Any, **kwargs: Any) -> Any:
        """Wraps a launch until it first succeeds, and then marks its kernel as proven."""
        result = launch(*args, **kwargs)
        self._proven.add(route.spec)
        route.launch = launch
        return result

    def decline(self, why: Decline) -> Route:
        return Route(stats.tally(self.op.public_name, "stock", why.reason))

    def rescue(self, error: Exception, route: Route | None, stock: Callable[[], Any]) -> Any:
        """Serve a call on which the op's own code raised.

        Only a kernel that cannot run on this host is disabled. If the kernel has run before, or its
        launch rejected an argument, the fault lies with this one call, and later calls still use
        the kernel.
        """
        signals.reraise_if_from_handler(error)
        if isinstance(error, KernelUnavailable):
            raise error
        if isinstance(error, CallerError):
            error.raise_cause()
        try:
            result = stock()
        except Exception as refusal:
            raise refusal from None  # The call was at fault, and not the kernel.
        if isinstance(error, Overlap):
            self.decline(_OVERLAP).tally.count += 1
            return result
        name, spec = self.op.public_name, route.spec if route else None
        if isinstance(error, torch.OutOfMemoryError):
            why = Decline("there was no memory for the kernel's buffers")
        elif spec and spec not in self._proven and not isinstance(error, _ARGUMENT_ERRORS):
            why = layers.give_up(spec, error)
            for router in _routers:  # No forward may keep relying on a disabled backward.
                router.forget()
        else:
            why = Decline(f"the binding raised {type(error).__name__}")
            warn_once(("binding", name), f"Stock PyTorch served a call to {name}: {error!r}")
        if self.switch.strict:
            raise KernelUnavailable(why.reason) from error
        self.decline(why).tally.count += 1
        return result

    def _forget_stopgaps(self) -> None:
        self._stopgaps = {}
        for mirror in self.mirrors:
            mirror.forget(only_stopgaps=True)


_routers: list[Router] = []


def forget_stopgaps() -> None:
    """Every router forgets: a backward's kernel may be awaited by its forwards' routers too."""
    for router in _routers:
        router._forget_stopgaps()


def describe(
    op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, torch.device] | Decline:
    """A call as plain data, and the device that it runs on."""
    if isinstance(device := device_of(op, args, kwargs), Decline):
        return device
    call = op.describe(*args, **kwargs)
    return call if isinstance(call, Decline) else (call, device)


def device_of(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.device | Decline:
    # PyTorch lets a CPU scalar go with tensors on any device.
    found = {t.device for t in tensors.among(args, kwargs) if not (t.is_cpu and t.ndim == 0)}
    if len(found) > 1:
        return Decline("the tensors are on different devices")
    device = found.pop() if found else torch.device("cpu")
    if device.type != op.device:
        return Decline(f"the tensors are not on a {op.device} device")
    return device


def _remember(memo: dict[Hashable, Route], signature: Hashable, route: Route) -> Route:
    if len(memo) >= MAX_SIGNATURES:
        memo.clear()  # Relearning takes microseconds, and LRU order would slow every hit.
    memo[signature] = route
    return route
