"""Turns a spec into the function and placeholder arguments that the worker compiles."""

from typing import Any

from cutlass import Int64, cute

from dsl_kernels.ops.device.launch import can_start_early, name_kernel, placeholder
from dsl_kernels.ops.device.selection import SplitRounds
from dsl_kernels.ops.device.sorting.passes import PassesSort
from dsl_kernels.ops.topk.kernels.block import BlockTopK
from dsl_kernels.ops.topk.kernels.large import LargeTopK
from dsl_kernels.ops.topk.kernels.order import WordOrder
from dsl_kernels.ops.topk.kernels.team import TeamTopK
from dsl_kernels.policy.spec import Spec
from dsl_kernels.policy.strided_rows import Layout
from dsl_kernels.policy.topk.large_arguments import LargePlan
from dsl_kernels.policy.topk.plan import TopKPlan


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    rung = dict(spec.rung)
    order = WordOrder(spec.dtype, bool(rung["largest"]))
    early = can_start_early(spec.arch)
    address, stream = Int64(0), cute.runtime.make_fake_stream()
    layout, plan = placeholder(Layout), placeholder(TopKPlan)

    if rung["family"] == "team":
        lanes, per_lane = int(rung["lanes"]), int(rung["per_lane"])
        name_kernel(TeamTopK.kernel, "TopK_team", spec.dtype, f"{lanes}x{per_lane}")
        return TeamTopK(order, lanes, per_lane, early), (*[address] * 3, layout, stream)

    if rung["family"] == "large":
        return _large(order, early), (*[address] * 4, layout, placeholder(LargePlan), stream)

    name_kernel(BlockTopK.summarise, "TopK_summarise", spec.dtype)
    name_kernel(BlockTopK.select, "TopK_select", spec.dtype)
    return BlockTopK(order, bool(rung["strided"]), early), (*[address] * 4, layout, plan, stream)


def _large(order: WordOrder, early: bool) -> LargeTopK:
    for kernel, name in (
        (SplitRounds.clear, "clear"),
        (SplitRounds.tally, "tally"),
        (LargeTopK.settle, "settle"),
        (LargeTopK.count, "count"),
        (LargeTopK.choose, "choose"),
        (PassesSort.count, "sort_count"),
        (PassesSort.move, "sort_move"),
    ):
        name_kernel(kernel, "TopK", name, order.dtype)
    return LargeTopK(order, early)
