"""From finished sums to results, in float32 with one rounding at the end.

A thread has one column of the tile. The cluster's blocks, and then the threads that have the same
column, take its runs in turn.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from dsl_kernels.ops.device.rows.vectors import Values, array_at, write
from dsl_kernels.ops.gated.kernel import Gated
from dsl_kernels.ops.thin_linear.kernels.block import Block, row_address
from dsl_kernels.ops.thin_linear.kernels.norm import factor_of
from dsl_kernels.ops.thin_linear.kernels.sums import RUN, Sums
from dsl_kernels.policy.thin_linear.arguments import ACTIVATIONS

Addends = list[cutlass.Numeric]
"""Elements as they were loaded. Converting them sooner would wait for the loads."""


@dataclass(frozen=True)
class Results:
    block: Block

    @property
    def column(self) -> Int32:
        return self.block.column_of(self.block.thread)

    @property
    def has_column(self) -> Boolean:
        return self.column < self.block.layer.n

    @property
    def first_row(self) -> Int32:
        return self._rows_before(self.block.thread) + self.block.split * RUN

    def load_biases(self) -> Addends:
        """The column's bias, and the second layer's if the product is gated."""
        own, problem = self.block.layer.bias, self.block.problem
        other = problem.second.bias
        return [
            self._load(own, own != 0),
            self._load(other, (other != 0) & (problem.is_gated != 0)),
        ]

    def load_residuals(self, first_row: Int32) -> Addends:
        block, residual = self.block, self.block.problem.residual
        return [
            self._load(
                row_address(residual, row, block.layer.n), (residual != 0) & block.has_row(row)
            )
            for row in (first_row + i for i in range(RUN))
        ]

    @cute.jit
    def write(self, biases: Addends, residuals: Addends) -> None:
        """`residuals` are those of the thread's first run."""
        block, row = self.block, self.first_row
        slot = block.thread & (block.width - 1)
        while block.has_row(row) & self.has_column:
            values = self._activate(self._linear(row, slot, biases[0]))
            if block.problem.is_gated != 0:
                ups = self._linear(row, slot + block.width, biases[1])
                values = [gate * up for gate, up in zip(values, ups, strict=True)]
            for i in cutlass.range_constexpr(RUN):
                if block.has_row(row + i):
                    out = row_address(block.layer.out, row + i, block.layer.n)
                    write(out, self.column, values[i] + Float32(residuals[i]), block.variant.dtype)
            row += self._rows_before(block.variant.tiling.threads)
            residuals = self.load_residuals(row)

    def _rows_before(self, thread: Int32 | int) -> Int32:
        return (Int32(thread) >> self.block.width_bits) * (self.block.variant.tiling.splits * RUN)

    def _linear(self, row: Int32, slot: Int32, bias: cutlass.Numeric) -> Values:
        sums = Sums(self.block)
        values = sums.products(row, slot)
        if self.block.variant.norm == "inside":
            factors = [factor_of(each, self.block.problem) for each in sums.squares(row)]
            values = [value * factor for value, factor in zip(values, factors, strict=True)]
        return [value + Float32(bias) for value in values]

    @cute.jit
    def _activate(self, values: Values) -> Values:
        for number in cutlass.range_constexpr(1, len(ACTIVATIONS)):
            if self.block.problem.activation == number:
                values = self._apply(ACTIVATIONS[number], values)
        return values

    def _apply(self, activation: str, values: Values) -> Values:
        return [Gated(self.block.variant.dtype, activation).activate(each)[0] for each in values]

    @cute.jit
    def _load(self, row: Int64, exists: Boolean) -> cutlass.Numeric:
        dtype = self.block.variant.dtype
        value = dtype(0)
        if exists & self.has_column:
            value = array_at(row, dtype)[self.column]
        return value
