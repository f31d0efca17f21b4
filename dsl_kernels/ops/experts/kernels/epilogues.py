"""What becomes of the rows of each product."""

from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from dsl_kernels.ops.device import warp
from dsl_kernels.ops.device.bits import choose, tile_count
from dsl_kernels.ops.device.gemm.mainloop import Tile
from dsl_kernels.ops.device.gemm.runs import SPACING, Row
from dsl_kernels.ops.device.rows.vectors import to_values, to_words
from dsl_kernels.ops.device.walk import Words
from dsl_kernels.ops.experts.kernels.activations import Activation
from dsl_kernels.ops.experts.kernels.schedules import Product
from dsl_kernels.ops.experts.kernels.sorting import floats
from dsl_kernels.policy.gemm import COLUMNS

Places = list[tuple[Row, Int32]]
_LINE = 64
"""The values in a line of the cache."""


@dataclass(frozen=True)
class Storing:
    """Stores a row for a slot, with its expert's bias from `extra`."""

    dtype: Any

    def prefetch(self, product: Product, tile: Tile, row: Int32) -> None:
        pass

    def finish(
        self, product: Product, tile: Tile, row: Int32, first: Int32, runs: list[Words]
    ) -> None:
        columns = _columns(tile.column * COLUMNS + first, len(runs))
        bias, out = (
            Row.of(product.extra, tile.group, product.columns),
            Row.of(product.out, row, product.columns),
        )
        runs = _biased(self.dtype, runs, product.extra, [(bias, each) for each in columns])
        for column, run in zip(columns, runs, strict=True):
            out.store(column, run)


@dataclass(frozen=True)
class StoringWeights:
    """Stores a row of an expert's matrix."""

    def prefetch(self, product: Product, tile: Tile, row: Int32) -> None:
        pass

    def finish(
        self, product: Product, tile: Tile, row: Int32, first: Int32, runs: list[Words]
    ) -> None:
        number = Int64(tile.group) * Int64(product.other) + Int64(row)
        out = Row.of(choose(row < product.other, product.out, 0), number, product.columns)
        for column, run in zip(
            _columns(tile.column * COLUMNS + first, len(runs)), runs, strict=True
        ):
            out.store(column, run)


@dataclass(frozen=True)
class Activating:
    """Adds the bias, and stores the activation's inputs and its result."""

    activation: Activation

    def prefetch(self, product: Product, tile: Tile, row: Int32) -> None:
        pass

    def finish(
        self, product: Product, tile: Tile, row: Int32, first: Int32, runs: list[Words]
    ) -> None:
        activation, call, inner = self.activation, product.call, product.columns
        dtype, outer, count = (
            activation.dtype,
            inner * activation.inputs,
            len(runs) // activation.inputs,
        )
        bias = self._places(Row.of(call.parameters.up_bias, tile.group, outer), tile, first, inner)
        runs = _biased(dtype, runs, call.parameters.up_bias, bias)
        kept = self._places(Row.of(call.before, row, outer), tile, first, inner)
        for (part, column), run in zip(kept, runs, strict=True):
            part.store(column, run)

        out, start = Row.of(product.out, row, inner), tile.column * (COLUMNS // activation.inputs)
        if activation.gate == "interleaved":  # Each run then gives half a run.
            groups = [([run], start + (first + i * SPACING) // 2) for i, run in enumerate(runs)]
        else:
            groups = [(runs[i::count], start + first + i * SPACING) for i in range(count)]
        for own, column in groups:
            inputs = activation.by_result([to_values(run, dtype) for run in own])
            out.store(column, to_words([activation(call.problem, *x)[0] for x in inputs], dtype))

    def _places(self, row: Row, tile: Tile, first: Int32, inner: Int32) -> Places:
        """Where the thread's runs belong in a row of inputs."""
        if self.activation.gate != "halves":
            return [
                (row, each) for each in _columns(tile.column * COLUMNS + first, COLUMNS // SPACING)
            ]
        columns = _columns(tile.column * (COLUMNS // 2) + first, COLUMNS // 2 // SPACING)
        return [(row.part(half * inner, inner), each) for half in range(2) for each in columns]


@dataclass(frozen=True)
class Differentiating:
    """Given `g @ down`, stores dbefore, `w hidden`, and in `extra` a part of dw."""

    activation: Activation

    def prefetch(self, product: Product, tile: Tile, row: Int32) -> None:
        before = self._row(product, product.call.before, row)
        column = tile.column * COLUMNS + (cute.arch.lane_idx() & 3) * _LINE
        for i, (part, start) in enumerate(self.activation.places(before, product.columns, column)):
            part.prefetch(start + i * (_LINE - 8) * (self.activation.gate == "interleaved"))

    def finish(
        self, product: Product, tile: Tile, row: Int32, first: Int32, runs: list[Words]
    ) -> None:
        activation, call, inner = self.activation, product.call, product.columns
        dtype, columns = activation.dtype, _columns(tile.column * COLUMNS + first, len(runs))
        before, grad = (self._row(product, each, row) for each in (call.before, product.out))
        loaded = [
            [part.load(at) for part, at in activation.places(before, inner, x)] for x in columns
        ]
        weight, hidden = (
            Float32(floats(call.tables.weight_of)[row]),
            Row.of(call.hidden, row, inner),
        )
        dot = Float32(0.0)
        for column, run, words in zip(columns, runs, loaded, strict=True):
            inputs = activation.by_result([to_values(each, dtype) for each in words])
            values, slopes = zip(*(activation(call.problem, *each) for each in inputs), strict=True)
            incoming = to_values(run, dtype)
            dot += choose(
                column < inner, sum(x * y for x, y in zip(incoming, values, strict=True)), 0.0
            )
            hidden.store(column, to_words([weight * each for each in values], dtype))
            grads = [
                [weight * e * x for x in each] for e, each in zip(incoming, slopes, strict=True)
            ]
            for (part, at), own in zip(
                activation.places(grad, inner, column), activation.by_run(grads), strict=True
            ):
                part.store(at, to_words(own, dtype))
        for flip in 1, 2:
            dot += warp.from_partner(dot, flip)
        self._store_part(product, tile, row, first, dot)

    def _row(self, product: Product, matrix: Int64, row: Int32) -> Row:
        return Row.of(matrix, row, product.columns * self.activation.inputs)

    @cute.jit
    def _store_part(
        self, product: Product, tile: Tile, row: Int32, first: Int32, dot: Float32
    ) -> None:
        parts = floats(product.extra)
        if first == 0:
            parts[Int64(row) * Int64(tile_count(product.columns, COLUMNS)) + Int64(tile.column)] = (
                dot
            )


def _columns(first: Int32, count: int) -> list[Int32]:
    return [first + i * SPACING for i in range(count)]


@cute.jit
def _biased(dtype: Any, runs: list[Words], bias: Int64, places: Places) -> list[Words]:
    if bias != 0:
        runs = _sums(dtype, runs, places)
    return runs


def _sums(dtype: Any, runs: list[Words], places: Places) -> list[Words]:
    pairs = zip(runs, [row.load(column) for row, column in places], strict=True)
    values = (zip(to_values(a, dtype), to_values(b, dtype), strict=True) for a, b in pairs)
    return [to_words([x + y for x, y in each], dtype) for each in values]
