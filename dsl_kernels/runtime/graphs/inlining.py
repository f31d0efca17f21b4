"""Inlines the functions of `torch.nn.functional` that Dynamo keeps as one node.

Such a function may call one of our ops, as `multi_head_attention_forward` calls attention. The
function is run once on the node's fake values, and the calls that it makes replace the node.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg
from torch.overrides import TorchFunctionMode

from dsl_kernels.policy.spec import Decline
from dsl_kernels.runtime.graphs import sites
from dsl_kernels.runtime.op import Op

DYNAMIC = Decline("the compiled sizes are dynamic, and the call is inside another PyTorch function")


def holds_call_of(op: Op, node: Node) -> bool:
    function = node.target
    return (
        isinstance(function, FunctionType)
        and function.__module__ == torch.nn.functional.__name__
        and not op.overridden_names.isdisjoint(function.__code__.co_names)
        and not sites.is_call_of(op, node)
    )


def inline(node: Node, *, may_autocast: bool) -> Decline | None:
    """Replace `node` with the calls that its function makes, or return why that cannot be done.

    Sizes must be static: a `TorchFunctionMode` does not see arithmetic on symbolic sizes, so that
    arithmetic could not be recorded.
    """
    inputs = {each: sites.example_of(each) for each in node.all_input_nodes}
    if not all(map(sites.is_plain, (x for x in inputs.values() if isinstance(x, Tensor)))):
        return sites.UNUSUAL
    if not all(map(_is_static, inputs.values())):
        return DYNAMIC
    body = _Recording(inputs)
    args, kwargs = map_arg((node.args, node.kwargs), inputs.__getitem__)
    with _as_traced(sites.results_of(node), may_autocast), body:
        result = body.nodes_for(_without_overrides(node.target)(*args, **kwargs))

    graph, copies = node.graph, dict(body.originals)
    with graph.inserting_before(node):
        for step in body.graph.nodes:
            if step not in copies:
                copies[step] = graph.node_copy(step, copies.__getitem__)
                copies[step].meta = node.meta | step.meta
    # The node's users may index a tuple of results, so the node stays, as `(result,)[0]`.
    node.target, node.kwargs = operator.getitem, {}
    node.args = (map_arg(result, copies.__getitem__),), 0
    return None


class _Recording(TorchFunctionMode):
    def __init__(self, inputs: dict[Node, Tensor]) -> None:
        self.graph = Graph()
        self._nodes: dict[int, Node] = {}  # by id(value); the node keeps the value alive
        self.originals = {
            self._note(self.graph.placeholder(node.name), value): node
            for node, value in inputs.items()
        }

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        results = result if isinstance(result, tuple) else (result,)
        if any(isinstance(each, Tensor) for each in results):
            is_method = getattr(Tensor, func.__name__, None) is func
            call = ("call_method", func.__name__) if is_method else ("call_function", func)
            node = self.graph.create_node(*call, *self.nodes_for((args, kwargs or {})))
            self._note(node, result)
            for position, each in enumerate(result if result is results else ()):
                self._note(self.graph.call_function(operator.getitem, (node, position)), each)
        return result

    def nodes_for(self, values: Any) -> Any:
        return map_aggregate(values, lambda x: self._nodes[id(x)] if isinstance(x, Tensor) else x)

    def _note(self, node: Node, value: Any) -> Node:
        node.meta["example_value"], self._nodes[id(value)] = value, node
        return node


def _is_static(example: Any) -> bool:
    return isinstance(example, Tensor) and all(type(size) is int for size in example.shape)


def _without_overrides(function: Any) -> FunctionType:
    """A copy of `function` whose `has_torch_function` checks return False.

    Otherwise its first line would hand the whole call to the mode, which would never see the body.
    """
    checks = [name for name in function.__globals__ if name.startswith("has_torch_function")]
    names = function.__globals__ | dict.fromkeys(checks, lambda *_: False)
    copy = FunctionType(function.__code__, names, argdefs=function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@contextmanager
def _as_traced(results: list[Any], may_autocast: bool) -> Iterator[None]:
    """Restore the fake, grad and autocast modes under which a node was traced.

    The graph may set grad mode and autocast itself, so they are inferred from the node's results.
    """
    first = results[0]
    casts = may_autocast and first.dtype in (torch.float16, torch.bfloat16)
    with (
        first.fake_mode,
        torch.set_grad_enabled(first.requires_grad),
        torch.autocast(first.device.type, first.dtype if casts else None, enabled=casts),
    ):
        yield
