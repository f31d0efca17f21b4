"""Turns a spec into the sort that the worker compiles. The kernels are in `device/sorting/`."""

from typing import Any

from cutlass import Int64, cute

from dsl_kernels.ops.device.launch import can_start_early, placeholder
from dsl_kernels.ops.device.order import SortOrder
from dsl_kernels.ops.device.sorting.families import sort_of
from dsl_kernels.policy.spec import Spec
from dsl_kernels.policy.strided_rows import Layout


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    family = str(dict(spec.rung)["family"])
    sort, plan = sort_of(family, SortOrder(spec.dtype), can_start_early(spec.arch))
    return sort, (*[Int64(0)] * 4, placeholder(Layout), plan, cute.runtime.make_fake_stream())
