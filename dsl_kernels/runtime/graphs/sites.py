"""An op's calls in a traced graph, and what the op's policy says of them."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from dsl_kernels.policy.spec import Decline
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.dispatch import tensors
from dsl_kernels.runtime.explaining.inspection import Arguments, as_parameters
from dsl_kernels.runtime.op import Op

T = TypeVar("T")

UNUSUAL = Decline("the compiled call is transformed, or has unusual tensors")
UNKNOWN_SIZE = Decline("a size in the compiled call depends on the data")

# Higher-order ops whose bodies run as ordinary code, and so can be rewritten. Other bodies, such as
# a score_mod, must remain fusible.
_PLAIN_BODIES = {
    "autograd_function_apply",
    "cond",
    "invoke_subgraph",
    "tag_activation_checkpoint",
    "while_loop",
    "wrap",
    "wrap_with_autocast",
    "wrap_with_set_grad_enabled",
}
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_GROWTH = (2, 4)

Bindings = Mapping[Any, int]
"""The value of each size symbol in one run of a graph."""


@dataclass(frozen=True)
class SiteNumber:
    """A symbolic number as plain data.

    Comparing PyTorch's own symbolic numbers would add guards, and so cause recompiles.
    """

    expression: Any
    hint: Any
    """Its value in the run that was traced, or None if it depends on the data."""

    def value(self, bindings: Bindings) -> Any:
        known = bindings.keys() >= self.expression.free_symbols
        return type(self.hint)(self.expression.subs(bindings)) if known else self.hint


@dataclass(frozen=True)
class SiteTensor:
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


@dataclass(frozen=True)
class Site:
    """One call in a graph, as data that outlives the tracer. A model's layers give equal sites."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    needs_gradients: bool
    symbols: tuple[tuple[Any, int], ...]
    """The symbols of its dynamic sizes, each with its value in the run that was traced."""
    is_dynamic: bool

    def likely_sizes(self) -> Iterator[Bindings]:
        """Yield the traced sizes, and then those sizes with each dynamic one scaled up in turn."""
        yield {}
        for (symbol, size), factor in itertools.product(self.symbols, _GROWTH):
            yield dict(self.symbols) | {symbol: size * factor}

    def replay(self, function: Callable[..., T], device_type: str, bindings: Bindings) -> T:
        """Call `function` on the site's arguments, as fake tensors sized by `bindings`."""

        def concrete(value: Any) -> Any:
            if isinstance(value, SiteTensor):
                shape, strides = map_aggregate((value.shape, value.strides), concrete)
                fake = torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
                return fake.requires_grad_(value.requires_grad)
            return value.value(bindings) if isinstance(value, SiteNumber) else value

        with (
            compat.tracing().FakeTensorMode(),
            torch.autocast(device_type, enabled=False),
            torch.set_grad_enabled(self.needs_gradients),
        ):
            args, kwargs = map_aggregate((self.args, self.kwargs), concrete)
            return function(*args, **kwargs)


def calls_in(module: GraphModule) -> Iterator[Node]:
    """The calls of a graph, with those in the bodies of its checkpoints, branches and loops."""
    for node in module.graph.nodes:
        if node.op in ("call_function", "call_method"):
            yield node
            if name_of(node) in _PLAIN_BODIES:
                for each in node.all_input_nodes:
                    body = each.op == "get_attr" and getattr(module, str(each.target), None)
                    if isinstance(body, GraphModule):
                        yield from calls_in(body)


def name_of(node: Node) -> str:
    """The name of a node's function: `"topk"` for `torch.topk`, `Tensor.topk` or `aten.topk`."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def is_call_of(op: Op, node: Node) -> bool:
    if not op.overrides:
        return name_of(node) == op.name and _module_of(node).endswith("ops.higher_order")
    # A Python function of the same name, such as `F.embedding`, may order its arguments otherwise.
    module = _module_of(node)
    is_aten = (
        node.op == "call_method"
        or (inspect.isbuiltin(node.target) and module.startswith("torch"))
        or module.endswith(f"ops.{op.overrides[0].partition('::')[0]}")
    )
    is_named = node.target is op.stock or (is_aten and name_of(node) in op.overridden_names)
    return is_named and as_overload(op, node) is not None


def as_overload(op: Op, node: Node) -> Arguments | None:
    """The node's arguments as the op's first overload takes them, or None if they do not fit."""
    return as_parameters(op.overrides[0], node.args, dict(node.kwargs), tensor_type=Node)


def own_custom_ops(calls: list[Node]) -> set[str]:
    """The names of the custom ops that our direct functions have put in the graph."""
    return {name_of(node) for node in calls if _module_of(node).endswith("ops.dsl_kernels")}


def regenerate(module: GraphModule) -> None:
    """Bring the code of a graph and its bodies up to date with their nodes."""
    for each in module.modules():
        if isinstance(each, GraphModule):
            each.recompile()


def example_of(node: Node) -> Any:
    """The fake value that Dynamo or `torch.export` found for a node."""
    return node.meta.get("example_value", node.meta.get("val"))


def results_of(node: Node) -> list[Tensor]:
    return tensors.among([example_of(node)], {})


def traced_layout(example: Tensor) -> list[list[int]]:
    """The tensor's sizes and strides in the run that was traced, read without adding a guard."""
    return [
        [each if isinstance(each, int) else each.node.hint for each in numbers]
        for numbers in (example.shape, example.stride())
    ]


def dim_order(example: Tensor) -> list[int]:
    """The tensor's dimensions in memory order, outermost first."""
    sizes, strides = traced_layout(example)
    return sorted(range(example.ndim), key=lambda dim: (-strides[dim], sizes[dim] == 1))


def site_of(op: Op, node: Node, arguments: Arguments, *, may_autocast: bool) -> Site | Decline:
    args, kwargs = map_arg(arguments, example_of)
    results = results_of(node)
    if not results or not all(map(is_plain, [*results, *tensors.among(args, kwargs)])):
        return UNUSUAL
    # A hook gets its arguments once autocast has cast them, so `describe` should too.
    is_cast = may_autocast and any(
        compat.has_kernel(overload.removesuffix(".default"), f"Autocast{op.device.upper()}")
        for overload in op.overrides[:1]
    )
    numbers = []

    def template(value: Any) -> Any:
        if isinstance(value, _SYMBOLIC):
            numbers.append(SiteNumber(value.node.expr, value.node.hint))
            return numbers[-1]
        if not isinstance(value, Tensor):
            return value
        shape, strides = map_aggregate((tuple(value.shape), value.stride()), template)
        casts = is_cast and value.is_floating_point() and value.dtype != torch.float64
        dtype = results[0].dtype if casts else value.dtype
        return SiteTensor(shape, strides, dtype, value.device, value.requires_grad)

    args, kwargs = map_aggregate((args, kwargs), template)
    if any(number.hint is None for number in numbers):
        return UNKNOWN_SIZE
    needs_gradients = any(result.requires_grad for result in results)
    is_dynamic = any(type(each.hint) is int and each.expression.free_symbols for each in numbers)
    symbols = {
        n.expression: n.hint for n in numbers if type(n.hint) is int and n.expression.is_Symbol
    }
    return Site(args, kwargs, needs_gradients, tuple(symbols.items()), is_dynamic)


def _module_of(node: Node) -> str:
    return getattr(node.target, "__module__", None) or ""


def is_plain(example: Tensor) -> bool:
    return (
        type(example) in (compat.FakeTensor, torch.nn.Parameter)
        and example.layout == torch.strided
        and not (example.is_nested or compat.is_transformed(example))
    )
