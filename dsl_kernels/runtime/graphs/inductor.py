"""Routes the calls in each graph that `torch.compile` hands to Inductor.

The graph is rewritten before Inductor sees it. The keys of PyTorch's disk caches therefore tell a
routed graph from a stock one with no help from us, and none of Inductor's settings or passes is
touched.
"""

from __future__ import annotations

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from dsl_kernels.policy.spec import Decline
from dsl_kernels.runtime import compat, registry, signals
from dsl_kernels.runtime.dispatch import checking, switches
from dsl_kernels.runtime.dispatch.router import Router, forget_stopgaps
from dsl_kernels.runtime.graphs import guards, inlining, sites, stand_ins
from dsl_kernels.runtime.graphs.sites import Site
from dsl_kernels.runtime.log import warn_once
from dsl_kernels.runtime.op import Op
from dsl_kernels.runtime.reporting import recording
from dsl_kernels.runtime.resolving import layers
from dsl_kernels.runtime.settings import CompileMode, Environment

PRECOMPILED = Decline("the compiled code is being saved for other processes, so it stays portable")

_earlier_code: list[Callable[[], object]] = []


def install(load_ops: Callable[[], None]) -> None:
    """Intercept every later graph on its way to Inductor. This imports no compiler."""
    if compat.INDUCTOR.missing:
        return
    backend = compat.InductorBackend
    compile_graph = backend.__call__

    @functools.wraps(compile_graph)
    def route_and_compile(self: Any, module: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        graph = _Graph(inputs)
        # A subclass of this backend builds packages for AOTInductor, which run without Python.
        if type(self) is backend and isinstance(module, GraphModule):
            try:
                load_ops()
                graph.route(module, self.config)
            except Exception as error:
                signals.reraise_if_from_handler(error)
                warn_once("inductor", f"Some compiled calls stay with stock PyTorch: {error!r}")
        return graph.watched(compile_graph(self, module, inputs, *args, **kwargs))

    backend.__call__ = route_and_compile
    _earlier_code.extend(compat.compiled_code())


def compiled_too_early() -> int:
    """How many frames that Dynamo compiled before `install` are still in its cache."""
    in_use = {id(each()) for each in compat.compiled_code()} if _earlier_code else set()
    return sum(each() is not None and id(each()) in in_use for each in _earlier_code)


class _Graph:
    """The calls that one graph leaves to Inductor, to be counted and recorded when it runs."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self._symbols = {
            position: each.node.expr
            for position, each in enumerate(inputs)
            if isinstance(each, torch.SymInt)
        }
        self._declined: Counter[tuple[Router, Decline]] = Counter()
        self._sites: dict[tuple[Router, Site], None] = {}
        self._described: dict[tuple[int, ...], list[tuple[Op, Any]]] = {}

    def route(self, module: GraphModule, options: dict[str, Any]) -> None:
        calls = list(sites.calls_in(module))
        names, custom_ops = set(map(sites.name_of, calls)), sites.own_custom_ops(calls)
        before = [(node.target, node.args) for node in calls]
        try:
            for op in list(registry.ops.values()):
                router = switches.router_of(op)
                if op.compiled and not compat.obstacle(op, compat.HOOKS):
                    self._inline(router, calls, names)
                    self._replace(router, list(sites.calls_in(module)), names)
                if compat.tracing().uses_cuda_graphs(options):
                    if not names.isdisjoint(op.overridden_names) and not op.compiled:
                        guards.state(router)
                    if any(name.startswith(op.name) for name in custom_ops):
                        guards.direct_calls(router)
        finally:
            if before != [(node.target, node.args) for node in sites.calls_in(module)]:
                sites.regenerate(module)

    def _inline(self, router: Router, calls: list[Node], names: set[str]) -> None:
        op = router.op
        found = [n for n in calls if inlining.holds_call_of(op, n) and _is_on(op.device, n)]
        if found and (guards.state(router, is_random=True) != "off" or recording.active):
            for node in found:
                if why := inlining.inline(node, may_autocast=_may_autocast(op, names)):
                    self._declined[router, why] += 1

    def _replace(self, router: Router, calls: list[Node], names: set[str]) -> None:
        op = router.op
        found = [node for node in calls if sites.is_call_of(op, node) and _is_on(op.device, node)]
        if not found:
            return
        stand_in = stand_ins.of(op)
        read = {node: stand_in.arguments_of(node) for node in found}
        is_random = router.is_random
        draws = is_random is not None and any(
            is_random(*each[0], **each[1]) for each in read.values() if isinstance(each, tuple)
        )
        state = guards.state(router, is_random=draws)
        why_not = functools.cache(lambda site: _why_not(router, state, site, names))
        for node, arguments in read.items():
            if isinstance(arguments, Decline):
                self._declined[router, arguments] += state != "off"
                continue
            site = sites.site_of(op, node, arguments, may_autocast=_may_autocast(op, names))
            if state != "off":
                if (why := site if isinstance(site, Decline) else why_not(site)) is None:
                    stand_in.replace(node, arguments)
                    continue
                self._declined[router, why] += 1
            if isinstance(site, Site):
                self._sites[router, site] = None

    def watched(self, compiled: Any) -> Any:
        if not ((self._declined or self._sites) and inspect.isfunction(compiled)):
            return compiled

        @functools.wraps(compiled)
        def run(*args: Any) -> Any:
            for (router, why), count in self._declined.items():
                router.decline(why).tally.count += count if router.hooked else 0
            if recording.active:
                self._record(args)
            return compiled(*args)

        return run

    def _record(self, args: Sequence[Any]) -> None:
        sizes = tuple(args[position] for position in self._symbols)
        if sizes not in self._described:
            bindings = dict(zip(self._symbols.values(), sizes, strict=True))
            answers = ((r.op, _describe(r.op, site, bindings)) for r, site in self._sites)
            self._described[sizes] = [(op, call) for op, call in answers if call is not None]
        for op, call in self._described[sizes]:
            if not switches.router_of(op).off:
                recording.note(op, call)


def _why_not(router: Router, state: guards.State, site: Site, names: set[str]) -> Decline | None:
    if compat.tracing().is_precompiling():
        return PRECOMPILED
    op, switch = router.op, router.switch
    try:
        kernels = stand_ins.of(op).kernels(site, names)
    except Exception as error:
        signals.reraise_if_from_handler(error)
        warn_once(("binding", op.name), f"Inductor will serve a call to {op.name}: {error!r}")
        return Decline(f"the binding raised {type(error).__name__}")
    if isinstance(kernels, Decline):
        return kernels
    if state == "on" and (switch.strict or switch.compile == "background"):
        return None  # The call raises, or queues the compile, when it runs.
    # Inductor's own code is quicker than a custom op that has to fall back on every call.
    mode: CompileMode = "wait" if state == "on" else "never"
    environment = Environment.read()
    if isinstance(found := layers.resolve_all(kernels, environment, mode, lambda: None), Decline):
        return found
    if not checking.is_needed(*kernels[0], environment):
        return None
    if isinstance(described := stand_ins.of(op).describe(site, {}), Decline):
        return described
    why = checking.objection(kernels, *described, environment, switch, forget_stopgaps)
    return None if why is checking.PENDING else why


def _describe(op: Op, site: Site, bindings: sites.Bindings) -> Any:
    try:
        described = stand_ins.of(op).describe(site, bindings)
    except Exception as error:  # Recording must not stop a job that stock PyTorch serves.
        signals.reraise_if_from_handler(error)
        return None
    return None if isinstance(described, Decline) else described[0]


def _may_autocast(op: Op, names: set[str]) -> bool:
    return torch.is_autocast_enabled(op.device) or "_enter_autocast" in names


def _is_on(device_type: str, node: Node) -> bool:
    return any(result.device.type == device_type for result in sites.results_of(node))
