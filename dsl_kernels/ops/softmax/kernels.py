"""The softmaxes. With m the row's maximum and s the sum of exp(x - m):

softmax      y = exp(x - m) / s       dx = y * (dy - sum(dy * y))
log_softmax  y = x - m - log(s)       dx = dy - exp(y) * sum(dy)
logsumexp    y = m + log(s)           dx = dy * exp(x - y)
"""

import math
from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int64, cute

from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.elements import FLOATS
from dsl_kernels.ops.device.launch import name_kernel, placeholder
from dsl_kernels.ops.device.rows.staging import Staged
from dsl_kernels.ops.device.rows.statistics import Exponentials, Sum, dot, exp, pairwise
from dsl_kernels.ops.device.rows.team import Team, Teams
from dsl_kernels.ops.device.rows.vectors import Dtype, Row, Values, offset_of, read, width_of, write
from dsl_kernels.policy.rows.arguments import RowPlan, Rows
from dsl_kernels.policy.spec import Spec


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    dtype, is_log = FLOATS[spec.dtype], spec.op.startswith("log")
    result = Float32 if dict(spec.rung).get("to_float32") else dtype
    rows, teams = placeholder(Rows), Teams(spec.arch)
    kernel: Any
    if spec.op == "logsumexp":
        kernel, arguments = LogSumExp(dtype, teams), [*[Int64(0)] * 2, rows]
    elif spec.op == "logsumexp_backward":
        kernel = LogSumExpBackward(dtype, Teams(spec.arch, reduces=False))
        arguments = [*[Int64(0)] * 4, rows]
    elif spec.op.endswith("backward"):
        kernel, arguments = (
            SoftmaxBackward(dtype, result, is_log, teams),
            [*[Int64(0)] * 3, rows, rows],
        )
    else:
        kernel, arguments = Softmax(dtype, result, is_log, teams), [*[Int64(0)] * 2, rows]
    name_kernel(type(kernel).kernel, spec.op, spec.dtype)
    return kernel, (*arguments, placeholder(RowPlan), cute.runtime.make_fake_stream())


@cute.jit
def exponentials(team: Team, staged: Staged) -> Exponentials:
    found = Exponentials.none()
    for i in cutlass.range(staged.share.count, unroll=1):
        found = found.plus(*staged.fetch(i))
    return team.reduce(found)


@dataclass(frozen=True)
class Softmax:
    dtype: Dtype
    result: Dtype
    is_log: bool
    teams: Teams

    @cute.jit
    def __call__(self, x: Int64, y: Int64, rows: Rows, plan: RowPlan, stream: CUstream) -> None:
        self.teams.launch(self.kernel(x, y, rows, plan), plan, stream)

    @cute.kernel
    def kernel(self, x: Int64, y: Int64, rows: Rows, plan: RowPlan) -> None:
        team = self.teams.join(plan)
        out = Row.at(self.result, width_of(self.dtype), y, team.dense_offset, plan.n).aligned(plan)
        source = out.beside(self.dtype, x, offset_of(rows, team.row))
        staged = Staged.of(team, [source], fill=-math.inf)
        maximum, total = exponentials(team, staged)
        norm = cute.math.log(total) if cutlass.const_expr(self.is_log) else 1 / total
        for back in cutlass.range(staged.share.count, unroll=1):
            i = staged.share.count - 1 - back
            out.store(staged.share.column(i), self.formula(maximum, norm, *staged.fetch_again(i)))

    def formula(self, maximum: Float32, norm: Float32, x: Values) -> Values:
        if self.is_log:
            return [each - maximum - norm for each in x]
        return [exp(each - maximum, exactly=self.result is Float32) * norm for each in x]


@dataclass(frozen=True)
class SoftmaxBackward:
    dtype: Dtype
    result: Dtype
    """The dtype of the forward's result, which `dy` and `y` both have."""
    is_log: bool
    teams: Teams

    @cute.jit
    def __call__(
        self,
        dy: Int64,
        y: Int64,
        dx: Int64,
        dy_rows: Rows,
        y_rows: Rows,
        plan: RowPlan,
        stream: CUstream,
    ) -> None:
        self.teams.launch(self.kernel(dy, y, dx, dy_rows, y_rows, plan), plan, stream)

    @cute.kernel
    def kernel(
        self, dy: Int64, y: Int64, dx: Int64, dy_rows: Rows, y_rows: Rows, plan: RowPlan
    ) -> None:
        team = self.teams.join(plan)
        out = Row.at(self.dtype, width_of(self.result), dx, team.dense_offset, plan.n).aligned(plan)
        dy_row = out.beside(self.result, dy, offset_of(dy_rows, team.row))
        staged = Staged.of(team, [dy_row, out.beside(self.result, y, offset_of(y_rows, team.row))])
        total = Float32(0)
        for i in cutlass.range(staged.share.count, unroll=1):
            total += self.term(*staged.fetch(i))
        (total,) = team.reduce(Sum(total))
        for back in cutlass.range(staged.share.count, unroll=1):
            i = staged.share.count - 1 - back
            out.store(staged.share.column(i), self.formula(total, *staged.fetch_again(i)))

    def term(self, dy: Values, y: Values) -> Float32:
        return pairwise(dy) if self.is_log else dot(dy, y)

    def formula(self, total: Float32, dy: Values, y: Values) -> Values:
        pairs = zip(dy, y, strict=True)
        if self.is_log:
            return [g - exp(each, exactly=self.dtype is Float32) * total for g, each in pairs]
        return [each * (g - total) for g, each in pairs]


@dataclass(frozen=True)
class LogSumExp:
    dtype: Dtype
    teams: Teams

    @cute.jit
    def __call__(self, x: Int64, y: Int64, rows: Rows, plan: RowPlan, stream: CUstream) -> None:
        self.teams.launch(self.kernel(x, y, rows, plan), plan, stream)

    @cute.kernel
    def kernel(self, x: Int64, y: Int64, rows: Rows, plan: RowPlan) -> None:
        team = self.teams.join(plan)
        source = Row.at(self.dtype, width_of(self.dtype), x, offset_of(rows, team.row), plan.n)
        maximum, total = exponentials(team, Staged.of(team, [source.aligned(plan)], fill=-math.inf))
        if team.is_leader:
            result = choose(maximum == math.inf, maximum, maximum + cute.math.log(total))
            write(y, team.row, result, self.dtype)


@dataclass(frozen=True)
class LogSumExpBackward:
    dtype: Dtype
    teams: Teams

    @cute.jit
    def __call__(
        self, dy: Int64, x: Int64, y: Int64, dx: Int64, rows: Rows, plan: RowPlan, stream: CUstream
    ) -> None:
        self.teams.launch(self.kernel(dy, x, y, dx, rows, plan), plan, stream)

    @cute.kernel
    def kernel(self, dy: Int64, x: Int64, y: Int64, dx: Int64, rows: Rows, plan: RowPlan) -> None:
        team = self.teams.join(plan)
        out = Row.at(self.dtype, width_of(self.dtype), dx, team.dense_offset, plan.n).aligned(plan)
        staged = Staged.of(team, [out.beside(self.dtype, x, offset_of(rows, team.row))])
        scale, result = read(dy, team.row, self.dtype), read(y, team.row, self.dtype)
        for i in cutlass.range(staged.share.count, unroll=1):
            out.store(staged.share.column(i), self.formula(result, scale, *staged.fetch(i)))

    def formula(self, result: Float32, scale: Float32, x: Values) -> Values:
        return [scale * exp(each - result, exactly=self.dtype is Float32) for each in x]
