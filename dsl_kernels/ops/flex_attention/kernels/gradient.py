"""A user's score_mod with its derivatives, for attention's backward kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Float32, Int64

from dsl_kernels.ops.flex_attention.kernels.expression import DeviceFunction
from dsl_kernels.ops.flex_attention.kernels.facts import follows_diagonals
from dsl_kernels.ops.flex_attention.kernels.program import Point
from dsl_kernels.policy.expression import Expression, Node
from dsl_kernels.policy.expression_gradient import Derivatives, LoadGradient, differentiate
from dsl_kernels.policy.expression_text import parse


class Capture(NamedTuple):
    """What is known at compile time of one load from a tensor that needs a gradient."""

    tensor: int
    """The tensor's position in `learned`, and so among the gradient buffers."""
    inputs: frozenset[str]
    """Those of "score", "b", "h", "q" and "kv" that the element's index depends on."""
    diagonal: bool
    """Whether the index depends on `q` and `kv`, but only through their difference."""


class CaptureGradient(NamedTuple):
    """A `Capture` at one point."""

    tensor: int
    inputs: frozenset[str]
    diagonal: bool
    index: Int64
    """Into a contiguous buffer of the tensor's shape. It is in range at any position."""
    value: Float32
    """The derivative of the modified score with respect to that element."""


@dataclass(frozen=True)
class DifferentiableFunction(DeviceFunction):
    """Every method takes (score, b, h, q, kv) as its inputs.

    At a position that is hidden or beyond the real lengths, a derivative may be infinite or NaN.
    """

    learned: tuple[int, ...] = ()
    """The numbers of the expression's tensors that need gradients."""

    @property
    def expression(self) -> Expression:
        return self._derivatives.expression

    @functools.cached_property
    def outputs(self) -> tuple[Node, ...]:
        values = (each.value for each in self._derivatives.loads)
        return self.expression.result, self._derivatives.slope, *values

    @property
    def slope_inputs(self) -> frozenset[str]:
        """What the slope depends on. Without "score" it can be computed after the score is gone."""
        return self._derivatives.slope.inputs

    @property
    def captures(self) -> list[Capture]:
        """One for each item that `capture_gradients` gives."""
        return [self._captures[each] for each in self._derivatives.loads if not each.loops]

    def with_slope(self, arguments: Sequence[Any], *inputs: Any) -> tuple[Float32, Float32]:
        """The modified score, and its derivative with respect to the score."""
        result, slope = self.outputs[:2]
        point = self._at(arguments, inputs, result, slope)
        return Float32(point.value(result)), Float32(point.value(slope))

    def capture_gradients(self, arguments: Sequence[Any], *inputs: Any) -> list[CaptureGradient]:
        """One for each load from a learned tensor, but for the loads inside a reduction's loop."""
        return [
            self._gradient(each, self._at(arguments, inputs, each.load, each.value))
            for each in self._derivatives.loads
            if not each.loops
        ]

    def looped_gradients(
        self, arguments: Sequence[Any], *inputs: Any, add: Callable[[CaptureGradient], None]
    ) -> None:
        """Emits the loops of the other loads, and calls `add` inside them."""
        for each in self._derivatives.loads:
            if each.loops:
                roots = each.load, each.value
                point = self._at(arguments, inputs, *roots, *(x.operands[1] for x in each.loops))
                with ExitStack() as loops:
                    for loop in each.loops:
                        point = loops.enter_context(self._program.inside(loop, point, roots))
                    add(self._gradient(each, point))

    @functools.cached_property
    def _derivatives(self) -> Derivatives:
        return differentiate(parse(self.text), self.learned)

    @functools.cached_property
    def _captures(self) -> dict[LoadGradient, Capture]:
        def capture(tensor: int, load: Node) -> Capture:
            diagonal = {"q", "kv"} <= load.inputs and follows_diagonals([load])
            return Capture(self.learned.index(tensor), load.inputs, diagonal)

        return {each: capture(each.tensor, each.load) for each in self._derivatives.loads}

    def _gradient(self, load: LoadGradient, point: Point) -> CaptureGradient:
        index = Int64(self._program.emitter.flat_index(load.load, point.value))
        return CaptureGradient(*self._captures[load], index, Float32(point.value(load.value)))
