"""A user's score_mod with its derivatives, for attention's backward kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Float32, Int64

from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.flex_attention.kernels.expression import DeviceFunction, Inputs
from dsl_kernels.ops.flex_attention.kernels.facts import follows_diagonals
from dsl_kernels.ops.flex_attention.kernels.program import Point
from dsl_kernels.policy.expression import Expression, Node
from dsl_kernels.policy.expression import cost as expression_cost
from dsl_kernels.policy.expression.gradient import Derivatives, LoadGradient, differentiate
from dsl_kernels.policy.expression.text import parse


class Capture(NamedTuple):
    """One load from a tensor that needs a gradient."""

    tensor: int
    """The tensor's position in `learned`, and so among the gradient buffers."""
    inputs: frozenset[str]
    """Those of "score", "b", "h", "q" and "kv" that the element's index depends on."""
    diagonal: bool
    """Whether the index depends on `q` and `kv`, only through their difference, and on no loop."""
    gradient: LoadGradient


@dataclass(frozen=True)
class DifferentiableFunction(DeviceFunction):
    """A score_mod that can also emit its derivatives.

    In the methods, `upstream` is the gradient of the modified score at each point. Where it is 0,
    as at a masked position, every gradient term is 0 too, even if a derivative is not finite.
    """

    learned: tuple[int, ...] = ()
    """The indices of the expression's tensors that need gradients."""

    @property
    def expression(self) -> Expression:
        return self._derivatives.expression

    @property
    def outputs(self) -> tuple[Node, ...]:
        return self._derivatives.outputs

    @property
    def has_unit_slope(self) -> bool:
        """Whether the function only adds something to the score."""
        slope = self._derivatives.slope
        return slope.op == "constant" and slope.value == 1

    @functools.cached_property
    def captures(self) -> list[Capture]:
        def capture(gradient: LoadGradient) -> Capture:
            load = gradient.load
            diagonal = {"q", "kv"} <= load.inputs and not load.loop and follows_diagonals([load])
            return Capture(self.learned.index(gradient.tensor), load.inputs, diagonal, gradient)

        return [capture(gradient) for gradient in self._derivatives.loads]

    def group_size(self, along: str) -> int | None:
        loads = self._derivatives.loads
        if any(load.loops for load in loads):
            return min(super().group_size(along) or 4, 4)
        return expression_cost.group_size(
            self.outputs, along, expression_cost.ATOMIC_SUM * len(loads)
        )

    def slopes(self, arguments: Sequence[Any], points: Sequence[Inputs]) -> list[Float32]:
        """The derivative of the modified score with respect to the score, at each point."""
        slope = self._derivatives.slope
        return [Float32(point.value(slope)) for point in self._at(arguments, points, slope)]

    def score_gradients(
        self, arguments: Sequence[Any], points: Sequence[Inputs], upstream: Sequence[Float32]
    ) -> list[Float32]:
        slope = self._derivatives.slope
        return _chained(upstream, slope, self._at(arguments, points, slope))

    def capture_gradients(
        self,
        arguments: Sequence[Any],
        points: Sequence[Inputs],
        upstream: Sequence[Float32],
        add: Callable[[Capture, list[Int64], list[Float32]], None],
    ) -> None:
        """Calls `add(capture, indices, terms)` for each load, inside the loops that hold the load.

        An index is into a contiguous buffer of the tensor's shape, and is in range at any point.
        """
        for capture in self.captures:
            _, load, value, loops = capture.gradient
            inner = self._at(arguments, points, load, value, *(loop.operands[1] for loop in loops))
            with ExitStack() as stack:
                for loop in loops:
                    inner = stack.enter_context(self._program.inside(loop, inner, (load, value)))
                indices = [self._index(load, point) for point in inner]
                add(capture, indices, _chained(upstream, value, inner))

    def index_of(self, arguments: Sequence[Any], capture: Capture, *at: Any) -> Int64:
        """Returns a load's flat index at (b, h, q, kv). The index must depend on nothing else."""
        load = capture.gradient.load
        return self._index(load, self._at(arguments, [(0.0, *at)], load)[0])

    @functools.cached_property
    def _derivatives(self) -> Derivatives:
        return differentiate(parse(self.text), self.learned)

    def _index(self, load: Node, point: Point) -> Int64:
        return Int64(self._program.emitter.flat_index(load, point.value))


def _chained(upstream: Sequence[Float32], derivative: Node, points: list[Point]) -> list[Float32]:
    pairs = [(x, x * Float32(at.value(derivative))) for x, at in zip(upstream, points, strict=True)]
    if derivative.op == "constant":
        return [term for _, term in pairs]
    return [choose(x != 0, term, 0) for x, term in pairs]
