"""Puts an op's custom ops in the place of a call in a graph.

The call becomes one composite op, which the next stage of tracing decomposes into those custom ops.
PyTorch's disk caches key on the graph: they accept such an op, but refuse a Python function.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.runtime import compat, signals
from dsl_kernels.runtime.compiling import sources
from dsl_kernels.runtime.dispatch import devices, profiles, router, tensors
from dsl_kernels.runtime.explaining.inspection import Arguments
from dsl_kernels.runtime.graphs import sites
from dsl_kernels.runtime.graphs.sites import Bindings, Site
from dsl_kernels.runtime.log import warn_once
from dsl_kernels.runtime.op import Compiled, Op
from dsl_kernels.runtime.settings import Environment

_NAMESPACE = "dsl_kernels_stand_ins"
_VERSION = 1  # Raise it when this file changes what is traced, so that no cached graph is reused.
_FORWARD_MODE = "_enter_dual_level"

NO_BACKWARD = Decline("the compiled call needs gradients, and the op declares no backward")

_library = torch.library.Library(_NAMESPACE, "DEF")
_stand_ins: dict[str, StandIn] = {}


class StandIn:
    def __init__(self, op: Op) -> None:
        assert op.compiled
        self.op = op
        self.declared: Compiled = pkgutil.resolve_name(op.compiled)
        # PyTorch's caches do not look inside an op, so the graph carries a hash of the op's code.
        self._version = f"{_VERSION}-{sources.digest(op.compiled)}"
        higher_order = self.declared.higher_order
        schema = higher_order.schema if higher_order else compat.schema_of(op.overrides[0])
        parameters = str(schema).partition("(")[2]
        _library.define(f"{op.name}(str version, int[][] dim_orders, {parameters}")
        _library.impl(op.name, self.trace, "CompositeImplicitAutograd")
        self.overload = getattr(getattr(torch.ops, _NAMESPACE), op.name).default

    def arguments_of(self, node: Node) -> Arguments | Decline:
        """The arguments of `Compiled.function`, for a node that is a call of the op."""
        if higher_order := self.declared.higher_order:
            args = higher_order.arguments(node)
            return args if isinstance(args, Decline) else (args, {})
        return sites.as_overload(self.op, node) or sites.UNUSUAL

    def describe(self, site: Site, bindings: Bindings) -> tuple[Any, torch.device] | Decline:
        def describe(*args: Any, **kwargs: Any) -> tuple[Any, torch.device] | Decline:
            if higher_order := self.declared.higher_order:
                args = higher_order.as_direct(*args)
            return router.describe(self.op, args, kwargs)

        return site.replay(describe, self.op.device, bindings)

    def kernels(self, site: Site, names: Container[str]) -> list[tuple[Op, Spec]] | Decline:
        """The kernels that would serve the call at its traced sizes.

        `names` holds the name of every function that the call's graph calls.
        """
        op = self.op
        described = self.describe(site, {})
        if isinstance(described, Decline):
            return described
        if _FORWARD_MODE in names:
            return sites.UNUSUAL
        if site.needs_gradients and not op.backward:
            return NO_BACKWARD
        for name, reason in self.declared.unless.items():
            if name in names:
                return Decline(reason)
        call, device = described
        if isinstance(card := devices.card(device), Decline):
            return card
        environment = Environment.read()
        kernels = profiles.kernels(op, call, card, environment, use_rules=False)
        if isinstance(kernels, Decline):
            return kernels
        declined = self.declared.decline(call, site.is_dynamic)
        return declined or self._objection(site, card, environment) or kernels

    def _objection(self, site: Site, card: Card, environment: Environment) -> Decline | None:
        """Why the card's profile declines the call, or None if it allows it.

        A guard at each of a profile's size thresholds would recompile the model in the middle of a
        job. So dynamic sizes are checked once: at their traced values, and at larger ones.
        """
        op, found = self.op, profiles.sources(card, environment)
        if not (op.features and found):
            return None
        for bindings in site.likely_sizes():
            described = self.describe(site, bindings)
            if isinstance(described, Decline):
                continue
            if isinstance(op.kernels(described[0], card), Decline):
                continue
            features = profiles.features_of(op, described[0], compiled=True)
            if why := profiles.objection(op.public_name, features, found):
                return Decline(f"the sizes are dynamic, and {why.reason}") if bindings else why
        return None

    def replace(self, node: Node, arguments: Arguments) -> None:
        """Turn `node` into a call of the stand-in op, which keeps the layout of each result.

        The rest of the graph was traced with stock's layout, and may `view` a result.
        """
        orders = [sites.dim_order(result) for result in sites.results_of(node)]
        node.op, node.target = "call_function", self.overload
        node.args, node.kwargs = (self._version, orders, *arguments[0]), arguments[1]

    def trace(self, version: str, dim_orders: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        function: Callable[..., Any] = self.declared.function
        try:
            result = function(*args, **kwargs)
            results = tensors.among([result], {})
            laid_out = [_laid_out(*pair) for pair in zip(results, dim_orders, strict=True)]
        except Exception as error:
            signals.reraise_if_from_handler(error)
            if not self.op.overrides:  # There is no stock overload to fall back to.
                raise
            warn_once(
                ("trace", self.op.name), f"Cannot trace {self.op.name}; using stock: {error!r}"
            )
            return compat.overload_named(self.op.overrides[0])(*args, **kwargs)
        return laid_out[0] if isinstance(result, Tensor) else tuple(laid_out)


def of(op: Op) -> StandIn:
    if op.name not in _stand_ins:
        _stand_ins[op.name] = StandIn(op)
    return _stand_ins[op.name]


def _laid_out(result: Tensor, order: list[int]) -> Tensor:
    moved = result.permute(order)
    dense = moved.contiguous()
    return result if dense is moved else dense.permute([order.index(i) for i in range(len(order))])
