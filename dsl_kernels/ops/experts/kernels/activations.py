"""An expert's activation, and where its inputs lie in a row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32, cute

from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.gemm.runs import RUN, Row
from dsl_kernels.ops.gated.kernel import Gated
from dsl_kernels.policy.experts.arguments import Problem

Values = list[Float32]


@dataclass(frozen=True)
class Activation:
    dtype: Any
    name: str
    gate: str

    @property
    def inputs(self) -> int:
        """For each result."""
        return 1 if self.gate == "none" else 2

    def __call__(self, problem: Problem, gate: Float32, up: Any = None) -> tuple[Float32, Values]:
        """The result, and its slope in each input. The compiler drops whichever goes unused."""
        if self.name == "clamped":
            return self._clamped(problem, gate, up)
        if self.name == "relu2":
            positive = choose(gate < 0.0, Float32(0.0), gate)
            value, slope = positive * positive, 2 * positive
        else:
            value, slope = Gated(self.dtype, self.name).activate(gate)
        return (value, [slope]) if up is None else (value * up, [slope * up, value])

    def _clamped(self, problem: Problem, gate: Float32, up: Float32) -> tuple[Float32, Values]:
        limit, alpha = problem.limit, problem.alpha
        is_high, is_wide = gate > limit, cute.math.absf(up) > limit
        gate = choose(is_high, limit, gate)
        up = choose(is_wide, choose(up < 0.0, -limit, limit), up) + 1.0
        value, slope = Gated(self.dtype, "silu").times_sigmoid(gate, alpha * gate, alpha)
        slopes = [choose(is_high, Float32(0.0), slope * up), choose(is_wide, Float32(0.0), value)]
        return value * up, slopes

    def places(self, row: Row, inner: Int32, column: Int32) -> list[tuple[Row, Int32]]:
        """The runs of a row of inputs that give the run of results at this column."""
        if self.gate == "interleaved":
            return [(row, 2 * column), (row, 2 * column + RUN)]
        return [(row.part(half * inner, inner), column) for half in range(self.inputs)]

    def by_result(self, runs: Sequence[Values]) -> list[tuple[Float32, ...]]:
        """Each result's inputs, given the runs that hold them."""
        if self.gate == "interleaved":
            values = [x for run in runs for x in run]
            runs = values[::2], values[1::2]
        return list(zip(*runs, strict=True))

    def by_run(self, inputs: Sequence[Values]) -> list[Values]:
        """The inverse of `by_result`."""
        if self.gate == "interleaved":
            values = [x for each in inputs for x in each]
            return [values[:RUN], values[RUN:]]
        return [list(each) for each in zip(*inputs, strict=True)]
