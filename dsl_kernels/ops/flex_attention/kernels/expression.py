"""A user's score_mod or mask_mod, as scalar code inside a kernel."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass._mlir import ir

from dsl_kernels.ops.flex_attention.kernels.emit import SCALARS
from dsl_kernels.ops.flex_attention.kernels.program import Point, Program
from dsl_kernels.policy.expression import INPUTS, REDUCTIONS, Expression, Node
from dsl_kernels.policy.expression import cost as expression_cost
from dsl_kernels.policy.expression.gradient import simplified
from dsl_kernels.policy.expression.text import parse
from dsl_kernels.policy.spec import Spec

Inputs = Sequence[Any]
"""One point: (score, b, h, q, kv) for a score_mod, or (b, h, q, kv) for a mask_mod."""


@dataclass(frozen=True)
class DeviceFunction:
    """A traced function that a kernel can call at any position, even beyond the real lengths.

    No load leaves its tensor, and results are right for indices in [0, 2**30). A subexpression that
    depends on only some of the inputs is emitted once for each combination of their values, so pass
    equal values as the same object.
    """

    text: str
    portable: bool = False
    """Use nothing that only a GPU has, so that the function can run on the host."""

    @classmethod
    def of(cls, spec: Spec, name: str, **options: Any) -> DeviceFunction | None:
        """Returns the spec's "score_mod" or "mask_mod", or None if it has no such function."""
        text = dict(spec.rung).get(name)
        return cls(str(text), **options) if text else None

    @functools.cached_property
    def expression(self) -> Expression:
        return simplified(parse(self.text))

    @property
    def outputs(self) -> tuple[Node, ...]:
        """Every node that a kernel may ask for."""
        return (self.expression.result,)

    def uses(self, name: str) -> bool:
        return self.expression.uses(name)

    def group_size(self, along: str) -> int | None:
        """Returns how many of a fragment's columns each loop iteration takes, or None to unroll.

        `along` is the index that the columns stand for: "kv" or "q".
        """
        return expression_cost.group_size(self.outputs, along)

    def fake_arguments(self) -> tuple[Any, ...]:
        """The types of `Traced.arguments()`, as values to compile with."""
        types = [scalar for node in self.expression.arguments for scalar in node.scalars]
        return tuple(SCALARS[name](0) for name in types or ["i32"])

    def __call__(self, arguments: Sequence[Any], *inputs: Any) -> cutlass.Numeric:
        return self.values(arguments, [inputs])[0]

    def values(self, arguments: Sequence[Any], points: Sequence[Inputs]) -> list[cutlass.Numeric]:
        """A Float32 or a Boolean for each point. The points share each reduction's loop."""
        result = self.expression.result
        return [SCALARS[result.type](x.value(result)) for x in self._at(arguments, points, result)]

    def hoist(self, arguments: Sequence[Any], **inputs: Any) -> None:
        """Emits every subexpression that depends only on `inputs`, for later calls to reuse.

        The compiler cannot hoist a load out of a loop that waits on a barrier.
        """
        self._program.emit(self.outputs, [self._point(arguments, inputs.items())])

    @property
    def _program(self) -> Program:
        return _program(self.expression, self.portable, ir.Context.current)

    def _at(self, arguments: Sequence[Any], points: Sequence[Inputs], *roots: Node) -> list[Point]:
        """Emits `roots` at each of the points, and returns the points."""
        names = [name for name in INPUTS if name != "score" or not self.expression.is_mask]
        found = [self._point(arguments, zip(names, inputs, strict=True)) for inputs in points]
        # Finishing one point before the next is the order that needs the fewest registers.
        has_loops = any(node.op in REDUCTIONS for node in self.expression.nodes)
        for group in [found] if has_loops else ([point] for point in found):
            self._program.emit(roots, group)
        return found

    def _point(self, arguments: Sequence[Any], inputs: Iterable[tuple[str, Any]]) -> Point:
        used = {name: SCALARS[INPUTS[name]](x).ir_value() for name, x in inputs if self.uses(name)}
        return self._program.point(arguments, used)


@functools.lru_cache(maxsize=8)
def _program(expression: Expression, portable: bool, compile: ir.Context) -> Program:
    return Program(expression, portable)
