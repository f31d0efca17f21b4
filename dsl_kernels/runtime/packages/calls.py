"""Finds the calls in an exported program that our kernels serve, and puts one op in their place.

AOTInductor turns that op into a call of the function in `serve.h`.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import Node

from dsl_kernels.policy.spec import Decline
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.dispatch import custom_ops, tensors
from dsl_kernels.runtime.graphs import sites
from dsl_kernels.runtime.graphs.sites import Site, SiteNumber, SiteTensor
from dsl_kernels.runtime.op import Op
from dsl_kernels.runtime.packages import brackets
from dsl_kernels.runtime.packages.sizes import Sizes

if TYPE_CHECKING:
    from torch.export import ExportedProgram

UNUSUAL_ARGUMENT = Decline("a package passes only tensors on one device, numbers and None")
PADDED_RESULT = Decline("the program has gaps between the elements of the result")

_library = torch.library.Library("dsl_kernels_package", "DEF")
_library.define(
    "dsl_kernels_serve(int call, Tensor[] tensors, SymInt[] integers) -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides,),
)
SERVE = torch.ops.dsl_kernels_package.dsl_kernels_serve.default


@dataclass(frozen=True)
class Call:
    """One distinct call. A model's repeated layers make equal calls, which share their brackets."""

    op: Op = field(compare=False)
    overload: str
    site: Site
    dim_orders: tuple[tuple[int, ...], ...]
    dtypes: tuple[torch.dtype, ...]
    """`dim_orders` and `dtypes` each have one item per result."""

    def stock(self, given: list[Tensor], integers: list[Any]) -> list[Tensor]:
        """Stock's results in the recorded layout, for the compiler to trace or constant-fold."""
        sources: dict[type, Iterator[Any]] = {SiteTensor: iter(given), SiteNumber: iter(integers)}
        args, kwargs = torch.fx.node.map_aggregate(
            (self.site.args, self.site.kwargs),
            lambda each: next(sources[type(each)]) if type(each) in sources else each,
        )
        results = tensors.among([compat.overload_named(self.overload)(*args, **kwargs)], {})
        return [
            torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)
            for x, order in zip(results, self.dim_orders, strict=True)
        ]


@dataclass
class Served:
    number: int
    """What the program passes to `SERVE`."""
    call: Call
    sizes: Sizes
    tree: brackets.Tree
    count: int = 0


_calls: dict[Call, int] = {}  # Numbers are never reused, since tracers cache an op's results.


def _stock(number: int, given: list[Tensor], integers: list[Any]) -> list[Tensor]:
    return list(_calls)[number].stock(given, integers)


_library.impl("dsl_kernels_serve", _stock, "CompositeExplicitAutograd")
torch.library.register_fake(SERVE, _stock, lib=_library)


def in_stock_ops(program: ExportedProgram, ops: Iterable[Op]) -> ExportedProgram:
    """A copy of the program with our direct functions' custom ops replaced by stock ops.

    The copy shares the weights.
    """
    forms = {
        name: each.stock for name, each in custom_ops.defined.items() if each.router.op.packaged
    }
    forms |= {name: f for op in ops if op.packaged for name, f in op.packaged.stock_forms.items()}
    table = {}
    for node in sites.calls_in(program.graph_module):
        name = f"{getattr(node.target, 'namespace', '')}::{sites.name_of(node)}"
        if name in forms:
            table[node.target] = forms[name]
        elif sites.own_custom_ops([node]):
            raise ValueError(
                f"the program calls {name}, which cannot run without Python; "
                "export it with PyTorch's own function in that place"
            )
    return program.run_decompositions(table)


def route(
    program: ExportedProgram, ops: Iterable[Op]
) -> tuple[list[Served], list[tuple[Op, Decline]]]:
    """Rewrite the program in place.

    Returns each distinct call that was traced, and the op and the reason for each call that was
    not.
    """
    found: dict[Call, Served] = {}
    untraced = []
    for node, op in itertools.product(list(sites.calls_in(program.graph_module)), ops):
        if not (op.packaged and sites.is_call_of(op, node)):
            continue
        if not any(result.device.type == op.device for result in sites.results_of(node)):
            continue
        if isinstance(call := _call_of(op, node), Decline):
            untraced.append((op, call))
            continue
        if call not in found:
            sizes = Sizes(call.site, program.range_constraints)
            tree = brackets.explore(op, call.site, call.dim_orders, sizes)
            found[call] = Served(_calls.setdefault(call, len(_calls)), call, sizes, tree)
        found[call].count += 1
        if found[call].tree.specs:
            _replace(node, found[call])
    sites.regenerate(program.graph_module)
    return list(found.values()), untraced


def _call_of(op: Op, node: Node) -> Call | Decline:
    if obstacle := compat.obstacle(op, compat.HOOKS):
        return obstacle
    arguments = sites.as_overload(op, node)
    assert arguments is not None
    if isinstance(site := sites.site_of(op, node, arguments, may_autocast=False), Decline):
        return site
    values = [*site.args, *site.kwargs.values()]
    devices = {each.device for each in values if isinstance(each, SiteTensor)}
    if len(devices) != 1 or not all(map(_can_be_passed, values)):
        return UNUSUAL_ARGUMENT
    if not all(map(_is_dense, results := sites.results_of(node))):
        return PADDED_RESULT
    orders = tuple(tuple(sites.dim_order(each)) for each in results)
    return Call(op, op.overrides[0], site, orders, tuple(each.dtype for each in results))


def _is_dense(example: Tensor) -> bool:
    sizes, strides = sites.traced_layout(example)
    last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return last + 1 == math.prod(sizes)


def _can_be_passed(value: Any) -> bool:
    if isinstance(value, SiteNumber):
        return type(value.hint) is int
    return value is None or isinstance(value, (SiteTensor, int, float))


def _replace(node: Node, served: Served) -> None:
    arguments = sites.as_overload(served.call.op, node)
    assert arguments is not None
    inputs = [each for each in (*arguments[0], *arguments[1].values()) if isinstance(each, Node)]
    given = [each for each in inputs if isinstance(sites.example_of(each), Tensor)]
    integers = [each for each in inputs if isinstance(sites.example_of(each), torch.SymInt)]
    node.target, node.args, node.kwargs = SERVE, (served.number, given, integers), {}
    if isinstance(result := sites.example_of(node), Tensor):
        # The program's signature may name this node, so it must remain the one that yields the
        # tensor.
        with node.graph.inserting_before(node):
            results = node.graph.call_function(SERVE, node.args)
        results.meta = node.meta | {"val": [result]}
        node.target, node.args = operator.getitem, (results, 0)
