"""Cross-entropy. For a row x with target t, class weights w, smoothing e and p = softmax(x):

    loss = -(1 - e) * w[t] * log(p[t]) - e / n * sum(w * log(p))
    dx   = dloss * (((1 - e) * w[t] + e / n * sum(w)) * p - (1 - e) * w[t] * onehot(t) - e / n * w)

The caller may change the logits before the backward, so the forward keeps something of its own:

- for a mean, dx for a dloss of 1, from a second pass over the row in shared memory. The backward
  then only scales it, and does nothing if dloss is 1;
- otherwise a copy of the logits, from which the backward recomputes p.

`statistics` has shape `(rows + 1, 2)`, with each row's maximum and its sum of exp(x - maximum). The
extra last row holds the mean's divisor and sum(w).
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, Uint64, cute

from dsl_kernels.ops.device.assertions import fail_assertion
from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.elements import FLOATS
from dsl_kernels.ops.device.launch import name_kernel, placeholder
from dsl_kernels.ops.device.memory import global_pointer, load_vector, store_vector
from dsl_kernels.ops.device.rows.staging import Staged
from dsl_kernels.ops.device.rows.statistics import (
    Exponentials,
    Lanes,
    Sum,
    Sums,
    dot,
    exp,
    pairwise,
)
from dsl_kernels.ops.device.rows.team import Teams
from dsl_kernels.ops.device.rows.vectors import (
    Dtype,
    Row,
    Values,
    array_at,
    offset_of,
    read,
    width_of,
    write,
)
from dsl_kernels.policy.rows.arguments import (
    MOST_THREADS,
    REDUCTIONS,
    SCALED_VECTORS,
    Loss,
    RowPlan,
    Rows,
    keeps_gradient,
)
from dsl_kernels.policy.spec import Spec

NONE, MEAN = map(REDUCTIONS.index, ("none", "mean"))


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    dtype, smooths = FLOATS[spec.dtype], bool(dict(spec.rung)["smoothing"])
    rows, rest = placeholder(Rows), (placeholder(Loss), placeholder(RowPlan))
    stream = cute.runtime.make_fake_stream()
    if spec.op == "cross_entropy":
        name_kernel(Forward.kernel, spec.op, spec.dtype)
        name_kernel(Forward.weigh, spec.op, "divisor", spec.dtype)
        name_kernel(Forward.add_up, spec.op, "total", spec.dtype)
        return Forward(dtype, smooths, Teams(spec.arch), spec.dtype), (
            *[Int64(0)] * 7,
            rows,
            *rest,
            stream,
        )
    name_kernel(Backward.kernel, spec.op, spec.dtype)
    name_kernel(Backward.scale, spec.op, "scale", spec.dtype)
    kernel = Backward(dtype, smooths, Teams(spec.arch, reduces=False), spec.dtype)
    return kernel, (*[Int64(0)] * 6, rows, *rest, stream)


class Target(NamedTuple):
    column: Int32
    weight: Float32
    """0 if the row is ignored."""
    counts: Boolean


@cute.jit
def read_target(targets: Int64, weights: Int64, row: Int32, n: Int32, loss: Loss) -> Target:
    index = array_at(targets, Int64)[Int64(row)]
    counts, weight = index != loss.ignore_index, Float32(0)
    column = choose(counts & (Uint64(index) < Uint64(n)), Int32(index), 0)
    if counts:
        if Uint64(index) >= Uint64(n):
            fail_assertion("cross_entropy", "t >= 0 && t < n_classes")
        weight = Float32(1)
        if weights != 0:
            weight = read(weights, column)
    return Target(column, weight, counts)


@cute.jit
def class_weights(weights: Int64, like: Row, column: Int32) -> Values:
    """The class weights of one vector: 1 if there are no weights, and 0 outside the row."""
    values = [choose(like.has(column + j), Float32(1), 0) for j in range(like.width)]
    if weights != 0:
        values = like.beside(Float32, weights).load(column)
    return values


def pair_at(address: Int64, number: Int32) -> cute.Pointer:
    return global_pointer(Float32, address + Int64(number) * 8)


class Smoothed(NamedTuple):
    """The fields of `Exponentials`, and two more that label smoothing needs."""

    maximum: Float32
    total: Float32
    mass: Float32
    """sum(w)"""
    distance: Float32
    """sum(w * (maximum - x)). Unlike sum(w * x), it stays accurate for logits far from zero."""

    def plus(self, values: Values, weights: Values, row: Row, column: Int32) -> "Smoothed":
        maximum, total = Exponentials(self.maximum, self.total).plus(values)
        gaps = [choose(row.has(column + j), maximum - each, 0) for j, each in enumerate(values)]
        distance = self._from(maximum) + dot(weights, gaps)
        return Smoothed(maximum, total, self.mass + pairwise(weights), distance)

    def merged(self, lanes: Lanes) -> "Smoothed":
        maximum, total = Exponentials(self.maximum, self.total).merged(lanes)
        return Smoothed(maximum, total, *lanes.sums(self.mass, self._from(maximum)))

    def _from(self, maximum: Float32) -> Float32:
        return self.distance + choose(self.mass != 0, self.mass * (maximum - self.maximum), 0)


class Slopes(NamedTuple):
    """dx = exp(x - maximum) * of_exp - onehot(target) * at_target - w * of_weight"""

    maximum: Float32
    of_exp: Float32
    target: Int32
    at_target: Float32
    of_weight: Float32


@dataclass(frozen=True)
class CrossEntropy:
    dtype: Dtype
    smooths: bool
    teams: Teams
    dtype_name: str

    def keeps_gradient(self, loss: Loss) -> Boolean:
        return Boolean(keeps_gradient(loss.reduction == MEAN, self.dtype_name))

    def slopes(
        self,
        found: Exponentials,
        mass: Float32,
        target: Target,
        scale: Float32,
        loss: Loss,
        n: Int32,
    ) -> Slopes:
        scale = choose(target.counts, scale, 0)
        at_target = scale * (1 - loss.smoothing) * target.weight
        of_weight = scale * loss.smoothing / Float32(n)
        of_p = at_target + of_weight * mass if self.smooths else at_target
        return Slopes(found.maximum, of_p / found.total, target.column, at_target, of_weight)

    def formula(self, x: Values, slopes: Slopes, row: Row, weights: Int64, column: Int32) -> Values:
        pulls = [choose(slopes.target - column == j, slopes.at_target, 0) for j in range(len(x))]
        if self.smooths:
            weighted = zip(pulls, class_weights(weights, row, column), strict=True)
            pulls = [pull + weight * slopes.of_weight for pull, weight in weighted]
        return [
            exp(each - slopes.maximum, exactly=self.dtype is Float32) * slopes.of_exp - pull
            for each, pull in zip(x, pulls, strict=True)
        ]


@dataclass(frozen=True)
class Forward(CrossEntropy):
    @cute.jit
    def __call__(
        self,
        logits: Int64,
        targets: Int64,
        weights: Int64,
        out: Int64,
        statistics: Int64,
        terms: Int64,
        kept: Int64,
        rows: Rows,
        loss: Loss,
        plan: RowPlan,
        stream: CUstream,
    ) -> None:
        """`terms` is scratch memory for each row's loss and weight, if they are to be added up."""
        one_block = RowPlan(1, plan.rows, Int32(10), Int32(0), 1, 1, MOST_THREADS, 1, 0)
        if (kept != 0) & self.keeps_gradient(loss):
            divisor = self.weigh(targets, weights, statistics, plan.n, loss, one_block)
            self.teams.launch(divisor, one_block, stream)
        each_row = self.kernel(
            logits, targets, weights, out, statistics, terms, kept, rows, loss, plan
        )
        self.teams.launch(each_row, plan, stream)
        if loss.reduction != NONE:
            total = self.add_up(terms, out, statistics, loss, one_block)
            self.teams.launch(total, one_block, stream)

    @cute.kernel
    def weigh(
        self, targets: Int64, weights: Int64, statistics: Int64, n: Int32, loss: Loss, plan: RowPlan
    ) -> None:
        """Finds the mean's divisor, which every row's gradient needs."""
        team = self.teams.join(plan)
        weight = Float32(0)
        for row in cutlass.range(team.thread, plan.n, MOST_THREADS, unroll=8):
            weight += read_target(targets, weights, row, n, loss).weight
        weight = team.reduce_in_block(Sum(weight)).total
        if team.is_leader:
            write(statistics, Int64(plan.n) * 2, weight)

    @cute.kernel
    def kernel(
        self,
        logits: Int64,
        targets: Int64,
        weights: Int64,
        out: Int64,
        statistics: Int64,
        terms: Int64,
        kept: Int64,
        rows: Rows,
        loss: Loss,
        plan: RowPlan,
    ) -> None:
        team = self.teams.join(plan)
        offset = offset_of(rows, team.row)
        x = Row.at(self.dtype, width_of(self.dtype), logits, offset, plan.n).aligned(plan)
        staged = Staged.of(team, [x], fill=-math.inf)
        own, found = x.beside(self.dtype, kept, team.dense_offset), self.nothing()
        copies = (kept != 0) & ~self.keeps_gradient(loss)
        for i in cutlass.range(staged.share.count, unroll=1):
            values = staged.fetch(i)[0]
            found = self.fold(found, values, x, weights, staged.share.column(i))
            if copies:
                own.store(staged.share.column(i), values)
        found = team.reduce(found)

        if (kept != 0) & self.keeps_gradient(loss):
            wanted = read_target(targets, weights, team.row, plan.n, loss)
            scale = 1 / read(statistics, Int64(plan.rows) * 2)
            mass = found.mass if cutlass.const_expr(self.smooths) else Float32(0)
            slopes = self.slopes(found, mass, wanted, scale, loss, plan.n)
            for back in cutlass.range(staged.share.count, unroll=1):
                j = staged.share.count - 1 - back
                column = staged.share.column(j)
                own.store(
                    column, self.formula(staged.fetch_again(j)[0], slopes, x, weights, column)
                )

        if team.is_leader:
            target = read_target(targets, weights, team.row, plan.n, loss)
            log_total = cute.math.log(found.total)
            value = target.weight * (
                found.maximum - read(x.address, target.column, self.dtype) + log_total
            )
            if cutlass.const_expr(self.smooths):
                spread = (found.distance + found.mass * log_total) / Float32(plan.n)
                value = (1 - loss.smoothing) * value + loss.smoothing * spread
                if team.row == 0:
                    write(statistics, Int64(plan.rows) * 2 + 1, found.mass)
            value = choose(target.counts, value, 0)
            store_vector(pair_at(statistics, team.row), [found.maximum, found.total])
            if loss.reduction == NONE:
                self.write_loss(out, team.row, value, loss)
            else:
                store_vector(pair_at(terms, team.row), [value, target.weight])

    @cute.kernel
    def add_up(
        self, terms: Int64, out: Int64, statistics: Int64, loss: Loss, plan: RowPlan
    ) -> None:
        team = self.teams.join(plan)
        total, weight = Float32(0), Float32(0)
        for row in cutlass.range(team.thread, plan.n, MOST_THREADS, unroll=8):
            term = load_vector(pair_at(terms, row), 2)
            total, weight = total + term[0], weight + term[1]
        total, weight = team.reduce_in_block(Sums(total, weight))
        if team.is_leader:
            write(statistics, Int64(plan.n) * 2, weight)
            self.write_loss(
                out, Int32(0), choose(loss.reduction == MEAN, total / weight, total), loss
            )

    def nothing(self) -> Any:
        found = Exponentials.none()
        return Smoothed(*found, Float32(0), Float32(0)) if self.smooths else found

    def fold(self, found: Any, values: Values, x: Row, weights: Int64, column: Int32) -> Any:
        if self.smooths:
            return found.plus(values, class_weights(weights, x, column), x, column)
        return found.plus(values)

    @cute.jit
    def write_loss(self, out: Int64, number: Int32, value: Float32, loss: Loss) -> None:
        if loss.is_float32 != 0:
            write(out, number, value)
        else:
            write(out, number, value, self.dtype)


@dataclass(frozen=True)
class Backward(CrossEntropy):
    @cute.jit
    def __call__(
        self,
        dloss: Int64,
        kept: Int64,
        targets: Int64,
        weights: Int64,
        statistics: Int64,
        dx: Int64,
        rows: Rows,
        loss: Loss,
        plan: RowPlan,
        stream: CUstream,
    ) -> None:
        """`kept` is the forward's copy of the logits, or their gradient. `dx` may be the same."""
        if self.keeps_gradient(loss):
            self.teams.launch(self.scale(dloss, kept, dx, loss, plan), plan, stream)
        else:
            kernel = self.kernel(dloss, kept, targets, weights, statistics, dx, rows, loss, plan)
            self.teams.launch(kernel, plan, stream)

    @cute.kernel
    def scale(self, dloss: Int64, kept: Int64, dx: Int64, loss: Loss, plan: RowPlan) -> None:
        team, width = self.teams.join(plan), width_of(self.dtype)
        factor = self.read_gradient(dloss, Int32(0), loss)
        size, step = Int64(plan.rows) * Int64(plan.n), plan.threads * (SCALED_VECTORS * width)
        steps = Int32((size + Int64(step) - 1) // Int64(step))
        if (factor != 1) | (dx != kept):
            for number in cutlass.range(cute.arch.block_idx()[0], steps, plan.grid, unroll=1):
                start = Int64(number) * Int64(step)
                source = Row.at(
                    self.dtype, width, kept, start, Int32(cutlass.min(size - start, Int64(step)))
                )
                columns = [(i * plan.threads + team.thread) * width for i in range(SCALED_VECTORS)]
                self.scale_vectors(source, source.beside(self.dtype, dx, start), columns, factor)

    def scale_vectors(self, source: Row, out: Row, columns: list[Int32], factor: Float32) -> None:
        """An ignored row stays zero whatever the factor is, as in stock."""
        for column, values in zip(columns, [*map(source.load, columns)], strict=True):
            out.store(column, [choose(each == 0, each, each * factor) for each in values])

    @cute.kernel
    def kernel(
        self,
        dloss: Int64,
        logits: Int64,
        targets: Int64,
        weights: Int64,
        statistics: Int64,
        dx: Int64,
        rows: Rows,
        loss: Loss,
        plan: RowPlan,
    ) -> None:
        team = self.teams.join(plan)
        out = Row.at(self.dtype, width_of(self.dtype), dx, team.dense_offset, plan.n).aligned(plan)
        staged = Staged.of(team, [out.beside(self.dtype, logits, offset_of(rows, team.row))])
        share = staged.share
        scale = self.read_gradient(dloss, choose(loss.reduction == NONE, team.row, 0), loss)
        maximum, total = load_vector(pair_at(statistics, team.row), 2)
        divisor, mass = load_vector(pair_at(statistics, plan.rows), 2)
        target = read_target(targets, weights, team.row, plan.n, loss)

        # An ignored row's gradient is zero, so its logits need not be read. The exception is a row
        # whose softmax is NaN, because stock propagates that NaN.
        if ~target.counts & (total > 0):
            for i in cutlass.range(share.count, unroll=1):
                out.store(share.column(i), [Float32(0)] * out.width)
        else:
            scale = choose(loss.reduction == MEAN, scale / divisor, scale)
            slopes = self.slopes(Exponentials(maximum, total), mass, target, scale, loss, plan.n)
            for i in cutlass.range(share.count, unroll=1):
                column = share.column(i)
                out.store(column, self.formula(staged.fetch(i)[0], slopes, out, weights, column))

    @cute.jit
    def read_gradient(self, dloss: Int64, number: Int32, loss: Loss) -> Float32:
        return read(dloss, number) if loss.is_float32 != 0 else read(dloss, number, self.dtype)
