"""Emits an expression's nodes, each once for every combination of the inputs that it depends on."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cutlass import Int32
from cutlass._mlir import ir
from cutlass._mlir.dialects import scf

from dsl_kernels.ops.flex_attention.kernels.emit import SCALARS, Emitter
from dsl_kernels.policy.expression import REDUCTIONS, Expression, Node, in_loop

Stage = dict[Node, Any]
"""The nodes emitted in one MLIR block for one set of inputs and one combination of their values."""


class Program:
    """An expression, and the values that have been emitted for it in one compilation."""

    def __init__(self, expression: Expression, portable: bool) -> None:
        self.emitter = Emitter(expression, portable)
        self._arguments = expression.arguments
        self._stages: dict[tuple[Any, ...], Stage] = {}
        self._in_loop = functools.cache(in_loop)

    def point(self, arguments: Sequence[Any], inputs: dict[str, ir.Value]) -> Point:
        # `==` on a DSL value emits an instruction, whereas a plain `ir.Value` compares by identity.
        scope = ir.Value(arguments[0].ir_value()) if self._arguments else None
        point = Point(self._stages, scope, inputs)
        if self._arguments and self._arguments[0] not in (shared := point.stage(frozenset())):
            shared.update(self._unpack(arguments))
        return point

    def emit(
        self, roots: tuple[Node, ...], points: Sequence[Point], counter: str | None = None
    ) -> None:
        """Emits what the roots need in the current loop, as far as the points' inputs allow."""
        given = points[0].inputs.keys()
        for node in self._in_loop(roots, counter):
            if not node.inputs <= given:
                continue
            lacking = [point for point in points if node not in point.stage(node.inputs)]
            # Points that agree on the node's inputs share its value.
            lacking = list({id(x.stage(node.inputs).maps[0]): x for x in lacking}.values())
            if node.op in REDUCTIONS:
                values = self._reduce(node, lacking) if lacking else []
            elif node.op in given:
                values = [point.inputs[node.op] for point in lacking]
            else:
                values = [self.emitter.emit(node, point.value) for point in lacking]
            for point, value in zip(lacking, values, strict=True):
                point.stage(node.inputs)[node] = value

    @contextmanager
    def inside(
        self, reduction: Node, points: list[Point], roots: tuple[Node, ...]
    ) -> Iterator[list[Point]]:
        """Opens a loop like a reduction's, and emits what the roots need in it."""
        counter, count, _ = reduction.operands
        loop = _loop(points[0].value(count), [])
        with ir.InsertionPoint(loop.body):
            inner = [point.at(counter.op, loop.induction_variable) for point in points]
            self.emit(roots, inner, counter.op)
            yield inner
            scf.YieldOp([])

    def _reduce(self, node: Node, points: list[Point]) -> list[ir.Value]:
        """One loop serves all the points, so that they share its loads."""
        counter, count, term = node.operands
        loop = _loop(points[0].value(count), [self.emitter.start(node)] * len(points))
        with ir.InsertionPoint(loop.body):
            inner = [point.at(counter.op, loop.induction_variable) for point in points]
            self.emit((term,), inner, counter.op)
            totals = zip(loop.inner_iter_args, inner, strict=True)
            scf.YieldOp([self.emitter.join(node, total, x.value(term)) for total, x in totals])
        return list(loop.results)

    def _unpack(self, arguments: Sequence[Any]) -> Iterator[tuple[Node, Any]]:
        scalars = iter(arguments)
        for node in self._arguments:
            parts = [SCALARS[name](next(scalars)).ir_value() for name in node.scalars]
            yield node, parts if node.op == "tensor" or len(parts) > 1 else parts[0]


class Point:
    """Values for some of the inputs, and the nodes already emitted for them that are in scope."""

    def __init__(
        self, stages: dict[tuple[Any, ...], Stage], scope: Any, inputs: dict[str, ir.Value]
    ) -> None:
        self.inputs = inputs
        self._stages, self._scope = stages, scope
        self._blocks = list(_enclosing_blocks())
        self._visible: dict[frozenset[str], ChainMap[Node, Any]] = {}

    def value(self, node: Node) -> Any:
        return self.stage(node.inputs)[node]

    def stage(self, names: frozenset[str]) -> ChainMap[Node, Any]:
        """Returns the emitted nodes that depend on exactly the inputs `names`.

        Lookups search every enclosing MLIR block, and writes go to the innermost.
        """
        if names not in self._visible:
            key = (self._scope, names, *(ir.Value(self.inputs[name]) for name in sorted(names)))
            own = self._stages.setdefault((self._blocks[0], key), {})
            outer = (self._stages.get((block, key)) for block in self._blocks[1:])
            self._visible[names] = ChainMap(own, *filter(None, outer))
        return self._visible[names]

    def at(self, counter: str, value: ir.Value) -> Point:
        """Returns this point with a value for `counter`, inside the loop that was just entered."""
        return Point(self._stages, self._scope, self.inputs | {counter: value})


def _loop(count: ir.Value, carried: list[ir.Value]) -> scf.ForOp:
    return scf.ForOp(Int32(0).ir_value(), count, Int32(1).ir_value(), carried)


def _enclosing_blocks() -> Iterator[ir.Block]:
    """Yields the MLIR blocks whose values are in scope at the insertion point, innermost first."""
    block = ir.InsertionPoint.current.block
    yield block
    while (owner := block.owner.operation).parent is not None:
        block = owner.block
        yield block
