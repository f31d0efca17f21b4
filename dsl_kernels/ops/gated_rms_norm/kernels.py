"""RMS norm of each group of a row, with a gate `a = silu(z)` before or after it.

                 gate first            gate last
    u  =         x * a                 x                    û = u * rsqrt(mean(u²) + eps)
    y  =         û * w                 û * w * a
    h  =         dy                    dy * a               dw = sum of h * û down the columns
    du = (h * w - û * mean(h * w * û)) * rsqrt(mean(u²) + eps)
    dx =         du * a                du
    dz =         du * x * silu'(z)     dy * û * w * silu'(z)

The backward finds both means in one reduction, so the forward keeps no statistic. It is persistent,
like the plain norm's. All the teams of a cluster serve one group, and so can add up their dw.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from dsl_kernels.ops.device.bits import split_index
from dsl_kernels.ops.device.elements import FLOATS
from dsl_kernels.ops.device.launch import name_kernel, placeholder
from dsl_kernels.ops.device.rows.columns import ColumnSums
from dsl_kernels.ops.device.rows.staging import Staged
from dsl_kernels.ops.device.rows.statistics import Sum, Sums, dot
from dsl_kernels.ops.device.rows.team import Team, Teams
from dsl_kernels.ops.device.rows.vectors import Dtype, Row, Values, offset_of, width_of
from dsl_kernels.ops.gated.kernel import Gated
from dsl_kernels.ops.norm import kernels as norm
from dsl_kernels.policy.gated_rms_norm.arguments import BackwardCall, Call, Input, Results
from dsl_kernels.policy.rows.arguments import PERSISTENT_DEPTH, PERSISTENT_THREADS
from dsl_kernels.policy.spec import Spec


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    rung, stream = dict(spec.rung), cute.runtime.make_fake_stream()
    gate, weight, out = (FLOATS[str(rung[key])] for key in ("gate", "weight", "out"))
    form = FLOATS[spec.dtype], gate, weight, out, bool(rung["gate_first"])
    if not spec.op.endswith("backward"):
        name_kernel(Forward.kernel, spec.op, spec.dtype)
        return Forward(*form, Teams(spec.arch)), (placeholder(Call), placeholder(Results), stream)
    name_kernel(Backward.kernel, spec.op, spec.dtype)
    name_kernel(ColumnSums.kernel, spec.op, "columns", spec.dtype)
    teams = Teams(spec.arch, most_threads=PERSISTENT_THREADS)
    return Backward(*form, teams), (placeholder(Call), placeholder(BackwardCall), stream)


class Place(NamedTuple):
    """One group of one row."""

    row: Int32
    column: Int32


def times(first: Values, second: Values) -> Values:
    return [a * b for a, b in zip(first, second, strict=True)]


def scaled(values: Values, factor: Float32) -> Values:
    return [each * factor for each in values]


@dataclass(frozen=True)
class GatedNorm:
    dtype: Dtype
    gate_dtype: Dtype
    weight_dtype: Dtype
    result: Dtype
    gate_first: bool
    teams: Teams

    @property
    def width(self) -> int:
        return width_of(self.dtype)

    def position(self, call: Call, team: Team) -> tuple[Int32, Int32, Int32]:
        """The block's first row, this team's distance from it, and their group's first column."""
        plan = call.plan
        group, cluster = split_index(cute.arch.block_idx()[0] >> plan.block_bits, call.groups)
        return cluster * team.per_block, team.thread >> plan.lane_bits, group * plan.n

    def weights(self, call: Call, column: Int32) -> Row:
        return Row.at(self.weight_dtype, self.width, call.weight, Int64(column), call.plan.n)

    def given(self, call: Call, dtype: Dtype, tensor: Input, place: Place) -> Row:
        offset = offset_of(tensor.rows, place.row) + Int64(place.column)
        return Row.at(dtype, self.width, tensor.address, offset, call.plan.n)

    def inputs(self, call: Call, place: Place) -> list[Row]:
        x = self.given(call, self.dtype, call.x, place)
        return [x, self.given(call, self.gate_dtype, call.gate, place)]

    def dense(self, call: Call, dtype: Dtype, address: Int64, place: Place) -> Row:
        offset = Int64(place.row) * Int64(call.groups * call.plan.n) + Int64(place.column)
        return Row.at(dtype, self.width, address, offset, call.plan.n)

    def activated(self, z: Values) -> tuple[Values, Values]:
        """The gate and its derivative, as exact as the widest tensor that they reach needs."""
        widest = max(self.dtype, self.gate_dtype, self.result, key=lambda each: each.width)
        pairs = [Gated(widest, "silu").activate(each) for each in z]
        return [value for value, _ in pairs], [slope for _, slope in pairs]

    def before(self, values: Values, gate: Values) -> Values:
        return times(values, gate) if self.gate_first else values

    def after(self, values: Values, gate: Values) -> Values:
        return values if self.gate_first else times(values, gate)

    def rstd(self, call: Call, squares: Float32) -> Float32:
        return cute.math.rsqrt(squares / Float32(call.plan.n) + call.eps)


@dataclass(frozen=True)
class Forward(GatedNorm):
    @cute.jit
    def __call__(self, call: Call, results: Results, stream: CUstream) -> None:
        self.teams.launch(self.kernel(call, results), call.plan, stream)

    @cute.kernel
    def kernel(self, call: Call, results: Results) -> None:
        team = self.teams.join(call.plan)
        first, within, start = self.position(call, team)
        place = Place(cutlass.min(first + within, call.plan.rows - 1), start)
        weights = self.weights(call, start)
        staged = Staged.of(
            team, self.inputs(call, place), share=team.share(weights, first + within)
        )
        squares = Float32(0)
        for i in cutlass.range(staged.share.count, unroll=1):
            x, z = staged.fetch(i)
            u = self.before(x, self.activated(z)[0])
            squares += dot(u, u)
        rstd = self.rstd(call, team.reduce(Sum(squares)).total)

        out = self.dense(call, self.result, results.out, place)
        for back in cutlass.range(staged.share.count, unroll=1):
            i = staged.share.count - 1 - back
            column = staged.share.column(i)
            w = weights.load(column)
            x, z = staged.fetch_again(i)
            gate = self.activated(z)[0]
            out.store(column, self.after(times(scaled(self.before(x, gate), rstd), w), gate))
            if results.x_copy != 0:
                self.dense(call, self.dtype, results.x_copy, place).store(column, x)
                self.dense(call, self.gate_dtype, results.gate_copy, place).store(column, z)


@dataclass(frozen=True)
class Backward(GatedNorm):
    @cute.jit
    def __call__(self, call: Call, back: BackwardCall, stream: CUstream) -> None:
        self.teams.launch(self.kernel(call, back), call.plan, stream)
        sums, n = ColumnSums(self.weight_dtype, self.teams.arch), call.groups * call.plan.n
        sums.launch(back.parts, back.dweight, Int64(0), self.clusters(call), n, stream)

    @cute.kernel
    def kernel(self, call: Call, back: BackwardCall) -> None:
        team = self.teams.join(call.plan)
        first, within, start = self.position(call, team)
        stride = self.clusters(call) * team.per_block
        weight_row = self.weights(call, start)
        weights = Staged.of(team, [weight_row], share=team.share(weight_row, Int32(0)))
        weights.request()
        self.stage(call, back, team, weights, first + within, start, Int32(0)).request()

        dw, turn = [Float32(0)] * (PERSISTENT_DEPTH * self.width), Int32(0)
        # All of a block's teams run the same number of iterations, because they share its barriers.
        for block_first in cutlass.range(first, call.plan.rows, stride, unroll=1):
            number = block_first + within
            staged = self.stage(call, back, team, weights, number, start, turn)
            cute.arch.cp_async_wait_group(0)
            self.stage(call, back, team, weights, number + stride, start, turn + 1).request()

            sums = Sums(Float32(0), Float32(0))
            for i in cutlass.range(staged.share.count, unroll=1):
                sums = self.accumulate(sums, *staged.read(i), *weights.read(i))
            sums = team.reduce(sums, turn)
            rstd = self.rstd(call, sums.first)
            mean = sums.second * rstd / Float32(call.plan.n)

            place = Place(norm.row_of(number, call.plan), start)
            dx_row = self.dense(call, self.dtype, back.dx, place)
            dz_row = self.dense(call, self.gate_dtype, back.dgate, place)
            for slot in cutlass.range_constexpr(PERSISTENT_DEPTH):
                if slot < staged.share.count:
                    dx, dz, terms = self.formula(
                        rstd, mean, *staged.read(slot), *weights.read(slot)
                    )
                    dx_row.store(staged.share.column(slot), dx)
                    dz_row.store(staged.share.column(slot), dz)
                    dw = self.added(dw, slot, terms)
            turn += 1

        if back.parts != 0:
            plain = norm.Backward(self.dtype, self.weight_dtype, self.result, False, self.teams)
            plain.write_part(team, dw, back.parts, 0)

    def clusters(self, call: Call) -> Int32:
        """How many serve each group."""
        return (call.plan.grid >> call.plan.block_bits) // call.groups

    def stage(
        self,
        call: Call,
        back: BackwardCall,
        team: Team,
        weights: Staged,
        number: Int32,
        start: Int32,
        turn: Int32,
    ) -> Staged:
        """The stage for x, z and dy of row `number`. Two follow the weights, and alternate."""
        place = Place(norm.row_of(number, call.plan), start)
        rows = [*self.inputs(call, place), self.given(call, self.result, back.grad, place)]
        after = weights.size + (turn & 1) * Staged.of(team, rows).size
        return Staged.of(team, rows, share=team.share(rows[0], number), after=after)

    def accumulate(self, sums: Sums, x: Values, z: Values, dy: Values, w: Values) -> Sums:
        """Adds a vector to the sums of u² and of h * w * u."""
        gate, _ = self.activated(z)
        u, h = self.before(x, gate), self.after(dy, gate)
        return Sums(sums.first + dot(u, u), sums.second + dot(times(h, w), u))

    def formula(
        self, rstd: Float32, mean: Float32, x: Values, z: Values, dy: Values, w: Values
    ) -> tuple[Values, Values, Values]:
        """Returns dx, dz and the terms of dw. `mean` is that of h * w * û."""
        gate, slope = self.activated(z)
        normal, h = scaled(self.before(x, gate), rstd), self.after(dy, gate)
        du = [(g - each * mean) * rstd for g, each in zip(times(h, w), normal, strict=True)]
        dgate = times(du, x) if self.gate_first else times(times(dy, w), normal)
        return self.before(du, gate), times(dgate, slope), times(h, normal)

    def added(self, dw: Values, slot: int, terms: Values) -> Values:
        dw = list(dw)
        for j, term in enumerate(terms):
            dw[slot * self.width + j] += term
        return dw
