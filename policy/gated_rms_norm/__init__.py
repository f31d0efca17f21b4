"""Which kernel serves a gated RMS norm, or its backward."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.gradients import check_gradients
from dsl_kernels.policy.profile import Features
from dsl_kernels.policy.rows import layouts, plans
from dsl_kernels.policy.rows.arguments import RowPlan
from dsl_kernels.policy.rows.layouts import ITEM_SIZES, MOST_N, MOST_ROWS, Matrix
from dsl_kernels.policy.sizes import ceil_div
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.policy.wording import described

FORWARD, BACKWARD = "gated_rms_norm", "gated_rms_norm_backward"


@dataclass(frozen=True)
class GatedNormCall:
    shape: tuple[int, ...]
    dtype: str = "bfloat16"
    groups: int = 1
    """The last dimension is cut into this many parts, and each is normalised by itself."""
    gate_first: bool = False
    gate_dtype: str | None = None
    weight_dtype: str | None = None
    out_dtype: str | None = None
    """These three are None where they equal `dtype`."""
    gradients: str = ""
    """The gradients that are needed: `x` for the input, `g` for the gate, `w` for the weight."""

    def __post_init__(self) -> None:
        check_gradients(self.gradients, among="xgw")

    @property
    def matrix(self) -> Matrix:
        return Matrix.along(self.shape, -1)

    @property
    def dtypes(self) -> dict[str, str]:
        others = {"gate": self.gate_dtype, "weight": self.weight_dtype, "out": self.out_dtype}
        return {name: dtype or self.dtype for name, dtype in others.items()}


def decide(op: str, call: GatedNormCall, arch: str) -> Spec | Decline:
    """The forward has the backward's limits, so it serves the same calls without gradients."""
    if problem := layouts.outside_contract(call.shape, (), call.dtype, *call.dtypes.values()):
        return Decline(problem)
    if call.groups < 1 or call.matrix.n % call.groups:
        return Decline("the groups must divide the last dimension")
    if (
        call.matrix.n
        > (most := plans.most_persistent_n(ITEM_SIZES[call.dtype], arch)) * call.groups
    ):
        return Decline(f"a group may have up to {most:,} elements of {call.dtype}")
    if call.matrix.n > MOST_N or call.matrix.rows * call.groups > MOST_ROWS:
        return Decline(f"kernels serve up to {MOST_ROWS:,} groups, in rows of up to {MOST_N:,}")
    return Spec.of(op, call.dtype, arch, gate_first=call.gate_first, **call.dtypes)


def grid(op: str, arch: str) -> Iterator[Spec]:
    """Weights of the input's dtype or of float32. Other mixes compile on first use."""
    for dtype, weight, gate_first in itertools.product(
        ITEM_SIZES, (None, "float32"), (False, True)
    ):
        call = GatedNormCall((1,), dtype, gate_first=gate_first, weight_dtype=weight)
        if weight != dtype and isinstance(spec := decide(op, call, arch), Spec):
            yield spec


@described(groups="the number of groups")
def features(call: GatedNormCall) -> Features:
    group = Matrix.along((call.matrix.rows * call.groups, call.matrix.n // call.groups), -1)
    return layouts.features(group, call.dtype) | {"groups": call.groups}


def forward_plan(call: GatedNormCall, gpu: Gpu, arch: str) -> RowPlan:
    plan = plans.for_two_passes(_work(call, "gate"), gpu, arch)
    return _by_groups(call, plan, _clusters_for_rows(call, plan))


def backward_plan(call: GatedNormCall, gpu: Gpu) -> RowPlan:
    plan = plans.for_staying(_work(call, "gate", "out"), ITEM_SIZES[call.dtypes["weight"]], gpu)
    resident = max((plan.grid >> plan.block_bits) // call.groups, 1)
    return _by_groups(call, plan, min(resident, _clusters_for_rows(call, plan)))


def _work(call: GatedNormCall, *staged: str) -> plans.Work:
    sizes = tuple(ITEM_SIZES[each] for each in (call.dtype, *map(call.dtypes.__getitem__, staged)))
    return plans.Work(call.matrix.rows * call.groups, call.matrix.n // call.groups, sizes)


def _clusters_for_rows(call: GatedNormCall, plan: RowPlan) -> int:
    return ceil_div(call.matrix.rows, plan.threads >> plan.lane_bits)


def _by_groups(call: GatedNormCall, plan: RowPlan, clusters: int) -> RowPlan:
    """The plan with this many clusters for each group."""
    return plan._replace(rows=call.matrix.rows, grid=clusters * call.groups << plan.block_bits)
