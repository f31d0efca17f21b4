"""Layer norm, and RMS norm, which is the same with a mean of 0 and no bias.

    x̂ = (x - mean) * rstd       y = x̂ * w + b
    g = dy * w                  dx = (g - mean(g) - x̂ * mean(g * x̂)) * rstd
    dw = sum of dy * x̂          db = sum of dy, both down the columns

The backward is a persistent kernel: each team loops over many rows, and accumulates dw and db for
its columns in registers. Each block, or cluster, then writes one row of partial sums to `parts`,
and `ColumnSums` adds those rows up.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from dsl_kernels.ops.device.elements import FLOATS
from dsl_kernels.ops.device.launch import name_kernel, placeholder
from dsl_kernels.ops.device.memory import as_array, load_vector, store_vector
from dsl_kernels.ops.device.rows.columns import ColumnSums
from dsl_kernels.ops.device.rows.staging import Staged
from dsl_kernels.ops.device.rows.statistics import Moments, Sum, Sums, dot, pairwise
from dsl_kernels.ops.device.rows.team import Team, Teams
from dsl_kernels.ops.device.rows.vectors import (
    Dtype,
    Row,
    Values,
    offset_of,
    read,
    to_values,
    to_words,
    width_of,
    write,
)
from dsl_kernels.policy.rows.arguments import (
    LINE_BYTES,
    PERSISTENT_DEPTH,
    PERSISTENT_THREADS,
    Affine,
    RowPlan,
    Rows,
)
from dsl_kernels.policy.spec import Spec


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    rung = dict(spec.rung)
    dtype = FLOATS[spec.dtype]
    weight, out = (FLOATS[str(rung.get(key, spec.dtype))] for key in ("weight", "out"))
    centres = spec.op.startswith("layer_norm")
    rows, rest = placeholder(Rows), (placeholder(Affine), placeholder(RowPlan))
    stream = cute.runtime.make_fake_stream()
    if not spec.op.endswith("backward"):
        name_kernel(Forward.kernel, spec.op, spec.dtype)
        kernel = Forward(dtype, weight, out, centres, Teams(spec.arch), "weight" in rung)
        return kernel, (*[Int64(0)] * 8, Float32(0), rows, *rest, stream)
    name_kernel(Backward.kernel, spec.op, spec.dtype)
    name_kernel(ColumnSums.kernel, spec.op, "columns", spec.dtype)
    teams = Teams(spec.arch, most_threads=PERSISTENT_THREADS)
    return Backward(dtype, weight, out, centres, teams), (
        *[Int64(0)] * 9,
        rows,
        rows,
        *rest,
        stream,
    )


@dataclass(frozen=True)
class Norm:
    dtype: Dtype
    weight_dtype: Dtype
    result: Dtype
    centres: bool
    teams: Teams

    @property
    def width(self) -> int:
        return width_of(self.dtype)

    def normalised(self, x: Values, mean: Float32, rstd: Float32) -> Values:
        return [(each - mean if self.centres else each) * rstd for each in x]

    def times(self, values: Values, weights: Values, affine: Affine) -> Values:
        pairs = zip(values, weights, strict=True)
        return [each * (w if self.centres else w + affine.offset) for each, w in pairs]


@dataclass(frozen=True)
class Forward(Norm):
    """A parameter, a statistic or a copy at address 0 is left out."""

    makes_copies: bool

    @cute.jit
    def __call__(
        self,
        x: Int64,
        weight: Int64,
        bias: Int64,
        y: Int64,
        means: Int64,
        rstds: Int64,
        x_copy: Int64,
        weight_copy: Int64,
        eps: Float32,
        rows: Rows,
        affine: Affine,
        plan: RowPlan,
        stream: CUstream,
    ) -> None:
        kernel = self.kernel(
            x, weight, bias, y, means, rstds, x_copy, weight_copy, eps, rows, affine, plan
        )
        self.teams.launch(kernel, plan, stream)

    @cute.kernel
    def kernel(
        self,
        x: Int64,
        weight: Int64,
        bias: Int64,
        y: Int64,
        means: Int64,
        rstds: Int64,
        x_copy: Int64,
        weight_copy: Int64,
        eps: Float32,
        rows: Rows,
        affine: Affine,
        plan: RowPlan,
    ) -> None:
        team = self.teams.join(plan)
        source = Row.at(self.dtype, self.width, x, offset_of(rows, team.row), plan.n)
        staged = Staged.of(team, [source])
        moments = self.moments(team, staged)
        mean, rstd = moments.mean, moments.rstd(eps)
        if team.is_leader & (rstds != 0):
            write(rstds, team.row, rstd)
            if cutlass.const_expr(self.centres):
                write(means, team.row, mean)

        out = source.beside(self.result, y, team.dense_offset)
        for back in cutlass.range(staged.share.count, unroll=1):
            i = staged.share.count - 1 - back
            given = staged.fetch_again(i)[0]
            values = self.normalised(given, mean, rstd)
            column = staged.share.column(i)
            out.store(column, self.scaled(values, source, column, weight, bias, affine))
            if cutlass.const_expr(self.makes_copies):
                if x_copy != 0:
                    source.beside(self.dtype, x_copy, team.dense_offset).store(column, given)
                if (weight_copy != 0) & (team.number == 0):
                    weights = source.beside(self.weight_dtype, weight).load(column)
                    source.beside(self.weight_dtype, weight_copy).store(column, weights)

    @cute.jit
    def moments(self, team: Team, staged: Staged) -> Moments:
        if cutlass.const_expr(self.centres):
            return team.reduce(staged.moments())
        squares = Float32(0)
        for i in cutlass.range(staged.share.count, unroll=1):
            (values,) = staged.fetch(i)
            squares += dot(values, values)
        return Moments(Float32(team.plan.n), Float32(0), *team.reduce(Sum(squares)))

    @cute.jit
    def scaled(
        self, values: Values, like: Row, column: Int32, weight: Int64, bias: Int64, affine: Affine
    ) -> Values:
        if cutlass.const_expr(not self.centres):  # noqa: SIM102 (one is compile-time)
            if affine.rounds_first != 0:
                values = to_values(to_words(values, self.dtype), self.dtype)
        if weight != 0:
            values = self.times(values, like.beside(self.weight_dtype, weight).load(column), affine)
        if cutlass.const_expr(self.centres):  # noqa: SIM102
            if bias != 0:
                values = list(
                    map(Float32.__add__, values, like.beside(self.weight_dtype, bias).load(column))
                )
        return values


class Inputs(NamedTuple):
    """The addresses and row layouts of the backward's per-row inputs."""

    dy: Int64
    x: Int64
    means: Int64
    rstds: Int64
    dy_rows: Rows
    x_rows: Rows


def row_of(number: Int32, plan: RowPlan) -> Int32:
    """The backward takes rows from last to first, since the previous kernel left the last in L2."""
    return cutlass.max(plan.rows - 1 - number, 0)


@dataclass(frozen=True)
class Backward(Norm):
    """A parameter or a gradient at address 0 is left out."""

    @cute.jit
    def __call__(
        self,
        dy: Int64,
        x: Int64,
        means: Int64,
        rstds: Int64,
        weight: Int64,
        dx: Int64,
        dweight: Int64,
        dbias: Int64,
        parts: Int64,
        dy_rows: Rows,
        x_rows: Rows,
        affine: Affine,
        plan: RowPlan,
        stream: CUstream,
    ) -> None:
        inputs = Inputs(dy, x, means, rstds, dy_rows, x_rows)
        self.teams.launch(self.kernel(inputs, weight, dx, parts, affine, plan), plan, stream)
        sums = ColumnSums(self.weight_dtype, self.teams.arch)
        sums.launch(parts, dweight, dbias, plan.grid >> plan.block_bits, plan.n, stream)

    @cute.kernel
    def kernel(
        self, inputs: Inputs, weight: Int64, dx: Int64, parts: Int64, affine: Affine, plan: RowPlan
    ) -> None:
        team = self.teams.join(plan)
        stride = (plan.grid >> plan.block_bits) * team.per_block
        weight_row = Row.at(self.weight_dtype, self.width, weight, 0, plan.n)
        weights = Staged.of(team, [weight_row], share=team.share(weight_row, Int32(0)))
        if weight != 0:
            weights.request()
        self.stage(team, inputs, team.number, Int32(0), weights).request()

        columns = [Float32(0)] * (PERSISTENT_DEPTH * self.width * (2 if self.centres else 1))
        upcoming = self.statistics(inputs, team.number, plan)
        # All of a block's teams run the same number of iterations, because they share its barriers.
        first, turn = team.number - (team.thread >> plan.lane_bits), Int32(0)
        for block_first in cutlass.range(first, plan.rows, stride, unroll=1):
            number = block_first + team.number - first
            mean, rstd = upcoming
            upcoming = self.statistics(inputs, number + stride, plan)
            staged = self.stage(team, inputs, number, turn, weights)
            # Wait for this row before requesting the next. With two rows in flight, some blocks
            # would get less of the bandwidth and finish late.
            cute.arch.cp_async_wait_group(0)
            self.stage(team, inputs, number + stride, turn + 1, weights).request()

            sums = Sums(Float32(0), Float32(0))
            for slot in cutlass.range_constexpr(PERSISTENT_DEPTH):
                if slot < staged.share.count:
                    terms = self.terms(staged, weights, slot, mean, rstd, affine)
                    sums, columns = self.accumulate(sums, columns, slot, *terms)
            if dx != 0:
                sums = self.reduce(team, sums, turn)
                out = weight_row.beside(self.dtype, dx, Int64(row_of(number, plan)) * Int64(plan.n))
                for i in cutlass.range(staged.share.count, unroll=1):
                    terms = self.terms(staged, weights, i, mean, rstd, affine)
                    out.store(staged.share.column(i), self.formula(sums, rstd, plan.n, *terms[1:]))
            turn += 1

        if parts != 0:
            count = PERSISTENT_DEPTH * self.width
            for which in cutlass.range_constexpr(len(columns) // count):
                self.write_part(team, columns[which * count : (which + 1) * count], parts, which)

    def stage(
        self, team: Team, inputs: Inputs, number: Int32, turn: Int32, weights: Staged
    ) -> Staged:
        """The stage for dy and x of row `number`.

        Shared memory holds the weights and then two stages, which alternate with `turn`: one is in
        use while the other is loading.
        """
        row = row_of(number, team.plan)
        dy = weights.rows[0].beside(self.result, inputs.dy, offset_of(inputs.dy_rows, row))
        rows = [dy, dy.beside(self.dtype, inputs.x, offset_of(inputs.x_rows, row))]
        after = weights.size + (turn & 1) * Staged.of(team, rows).size
        return Staged.of(team, rows, share=team.share(dy, number), after=after)

    def statistics(self, inputs: Inputs, number: Int32, plan: RowPlan) -> Values:
        row = row_of(number, plan)
        mean = read(inputs.means, row) if self.centres else Float32(0)
        return [mean, read(inputs.rstds, row)]

    @cute.jit
    def terms(
        self,
        staged: Staged,
        weights: Staged,
        slot: Any,
        mean: Float32,
        rstd: Float32,
        affine: Affine,
    ) -> tuple[Values, Values, Values]:
        """Returns dy, g and x̂ for one vector. Outside the row, dy and g are 0."""
        dy, x = staged.read(slot)
        g = dy
        if weights.rows[0].address != 0:
            g = self.times(dy, weights.read(slot)[0], affine)
        return dy, g, self.normalised(x, mean, rstd)

    def accumulate(
        self, sums: Sums, columns: Values, slot: int, dy: Values, g: Values, normal: Values
    ) -> tuple[Sums, Values]:
        columns = list(columns)
        for j in range(self.width):
            columns[slot * self.width + j] += dy[j] * normal[j]
            if self.centres:
                columns[(PERSISTENT_DEPTH + slot) * self.width + j] += dy[j]
        second = sums.second + pairwise(g) if self.centres else sums.second
        return Sums(sums.first + dot(g, normal), second), columns

    def reduce(self, team: Team, sums: Sums, turn: Int32) -> Sums:
        if self.centres:
            return team.reduce(sums, turn)
        return Sums(team.reduce(Sum(sums.first), turn).total, sums.second)

    def formula(self, sums: Sums, rstd: Float32, n: Int32, g: Values, normal: Values) -> Values:
        slope, shift = (total * (1 / Float32(n)) for total in sums)
        pairs = zip(g, normal, strict=True)
        return [((a - shift if self.centres else a) - b * slope) * rstd for a, b in pairs]

    @cute.jit
    def write_part(
        self, team: Team, columns: Values, parts: Int64, which: cutlass.Constexpr
    ) -> None:
        """Adds up the column sums of the block's teams, and writes the totals to `parts`.

        The addition is a tree reduction in shared memory.
        """
        plan, shared = team.plan, cute.arch.get_dyn_smem(Float32, alignment=LINE_BYTES)
        tile, per_team = plan.threads * self.width, team.lanes * self.width
        cute.arch.cp_async_wait_group(0)
        cute.arch.sync_threads()
        for start in cutlass.range_constexpr(0, len(columns), 4):
            if start // self.width < plan.depth:
                place = start // self.width * tile + team.thread * self.width + start % self.width
                store_vector(shared + place, columns[start : start + 4])
        cute.arch.sync_threads()

        half = tile >> 1
        while half >= per_team:
            for slot in cutlass.range(plan.depth, unroll=1):
                for at in cutlass.range(team.thread * 4, half, plan.threads * 4, unroll=1):
                    add_into(shared + (slot * tile + at), shared + (slot * tile + half + at))
            cute.arch.sync_threads()
            half >>= 1

        cluster = cute.arch.block_idx()[0] >> plan.block_bits
        part = Int64(which * (plan.grid >> plan.block_bits) + cluster) * plan.n
        for slot in cutlass.range(plan.depth, unroll=1):
            first = ((slot << plan.block_bits) + team.block) * per_team
            count = cutlass.min(per_team, plan.n - first)
            for within in cutlass.range(team.thread, count, plan.threads, unroll=1):
                write(parts, part + first + within, as_array(shared)[slot * tile + within])


def add_into(total: cute.Pointer, term: cute.Pointer) -> None:
    store_vector(total, list(map(Float32.__add__, load_vector(total, 4), load_vector(term, 4))))
