"""A user's score_mod or mask_mod, as scalar code inside a kernel."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass._mlir import ir

from dsl_kernels.ops.flex_attention.kernels.emit import SCALARS, Emitter
from dsl_kernels.policy.expression import INPUTS, Expression, Node
from dsl_kernels.policy.expression_text import parse


@dataclass(frozen=True)
class DeviceFunction:
    """Safe to call at any position, beyond the real lengths too: no load leaves its tensor.

    Results are right for indices in [0, 2**30). Whatever depends on only some of the inputs is
    emitted once for each combination of their values, so pass equal values as the same object.
    """

    text: str
    portable: bool = False
    """Use nothing that only a GPU has, so that the function can run on the host."""

    def uses(self, name: str) -> bool:
        return parse(self.text).uses(name)

    def fake_arguments(self) -> tuple[Any, ...]:
        """The types of `Traced.arguments()`, as values to compile with."""
        types = [scalar for node in parse(self.text).arguments for scalar in node.scalars]
        return tuple(SCALARS[name](0) for name in types or ["i32"])

    def __call__(self, arguments: Sequence[Any], *inputs: Any) -> cutlass.Numeric:
        """A Float32 from (score, b, h, q, kv), or a Boolean from (b, h, q, kv)."""
        expression = parse(self.text)
        names = [name for name in INPUTS if name != "score" or not expression.is_mask]
        values = self._emit(arguments, dict(zip(names, inputs, strict=True)))
        return SCALARS[expression.result.type](values[expression.result])

    def hoist(self, arguments: Sequence[Any], **inputs: Any) -> None:
        """Emits here all that needs only these inputs, for the calls in the loops that follow.

        The compiler cannot lift a load out of a loop that waits on a barrier.
        """
        self._emit(arguments, inputs)

    def _emit(self, arguments: Sequence[Any], inputs: dict[str, Any]) -> dict[Node, Any]:
        program = _program(self, ir.Context.current)
        given = {
            name: SCALARS[INPUTS[name]](value).ir_value()
            for name, value in inputs.items()
            if self.uses(name)
        }
        return program.emit(arguments, given)


class _Program:
    """An expression, and what has been emitted of it in one compile."""

    def __init__(self, expression: Expression, portable: bool) -> None:
        self._arguments = expression.arguments
        self._emitter = Emitter(expression, portable)
        self._emitted: dict[tuple[Any, ...], dict[Node, Any]] = {}
        # A node's operands depend on no more inputs than it does, so this keeps them before it.
        self._stages: dict[frozenset[str], list[Node]] = {frozenset(): []}
        for node in sorted(expression.nodes, key=lambda node: len(node.inputs)):
            self._stages.setdefault(node.inputs, []).append(node)

    def emit(self, arguments: Sequence[Any], inputs: dict[str, ir.Value]) -> dict[Node, Any]:
        blocks = list(_enclosing_blocks())
        # The DSL's own values answer == with an instruction. Plain ones compare by identity.
        scope = ir.Value(arguments[0].ir_value()) if self._arguments else None
        values: dict[Node, Any] = {}
        for names, nodes in self._stages.items():
            if not names <= inputs.keys():
                continue
            key = (scope, names, *(ir.Value(inputs[name]) for name in names))
            seen = (self._emitted.get((block, key)) for block in blocks)
            if stage := next(filter(None, seen), None):
                values.update(stage)
                continue
            if not names:
                values.update(self._unpack(arguments))
            for node in nodes:
                if node.op in INPUTS:
                    values[node] = inputs[node.op]
                elif node not in values:
                    values[node] = self._emitter.emit(node, values)
            self._emitted[blocks[0], key] = {node: values[node] for node in nodes}
        return values

    def _unpack(self, arguments: Sequence[Any]) -> Iterator[tuple[Node, Any]]:
        scalars = iter(arguments)
        for node in self._arguments:
            parts = [SCALARS[name](next(scalars)).ir_value() for name in node.scalars]
            yield node, parts if node.op == "tensor" or len(parts) > 1 else parts[0]


@functools.lru_cache(maxsize=8)
def _program(function: DeviceFunction, compile: ir.Context) -> _Program:
    return _Program(parse(function.text), function.portable)


def _enclosing_blocks() -> Iterator[ir.Block]:
    """Innermost first. What these already hold may be used at the insertion point."""
    block = ir.InsertionPoint.current.block
    yield block
    while (owner := block.owner.operation).parent is not None:
        block = owner.block
        yield block
