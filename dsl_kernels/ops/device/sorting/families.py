"""Maps the name of a kernel family, as the policy gives it, to its sort."""

from typing import Any

from dsl_kernels.ops.device.launch import name_kernel, placeholder
from dsl_kernels.ops.device.order import Order
from dsl_kernels.ops.device.sorting.block import BlockSort
from dsl_kernels.ops.device.sorting.network import NetworkSort
from dsl_kernels.ops.device.sorting.passes import PassesSort
from dsl_kernels.policy.sort.arguments import BlockPlan, NetworkPlan, PassesPlan


def sort_of(family: str, order: Order, early: bool) -> tuple[Any, Any]:
    """Names the family's kernels, and returns the sort and a placeholder for its plan."""
    if family == "network":
        name_kernel(NetworkSort.kernel, "Sort_network", order.dtype)
        return NetworkSort(order, early), placeholder(NetworkPlan)
    if family == "block":
        name_kernel(BlockSort.kernel, "Sort_block", order.dtype)
        return BlockSort(order, early), placeholder(BlockPlan)
    name_kernel(PassesSort.count, "Sort_count", order.dtype)
    name_kernel(PassesSort.move, "Sort_move", order.dtype)
    return PassesSort(order, early), placeholder(PassesPlan)
