"""Tensor layouts that the kernels can use, and copies of tensors that have other layouts.

The kernels load and store rows as aligned 16-byte vectors.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from dsl_kernels import address
from dsl_kernels.ops import host
from dsl_kernels.policy.attention.arguments import Problem, RowStrides
from dsl_kernels.policy.strided import dense_strides

Layout = tuple[tuple[int, ...], tuple[int, ...]]
"""A shape and its strides."""


def layout_of(tensor: Tensor) -> Layout:
    return tensor.shape, tensor.stride()


def problem_of(layouts: Sequence[Layout], causal: bool) -> Problem:
    """Builds a `Problem` from the layouts of q, k, v and the output."""
    query, _, value, _ = layouts
    (batch, heads, q_len, head_dim), (_, kv_heads, kv_len, value_dim) = query[0], value[0]
    sizes = batch, heads, heads // kv_heads, q_len, kv_len, head_dim, value_dim, int(causal)
    return Problem(*sizes, *map(row_strides, layouts))


def forward_problem(layouts: Sequence[Layout], causal: bool) -> Problem:
    """Like `problem_of`, but leaves out the keys that the forward pass need not read."""
    problem = problem_of(layouts, causal)
    if problem.key.head == 0 and problem.value.head == 0:  # K and V are one head, expanded.
        problem = problem._replace(group=problem.heads)
    if causal:
        problem = problem._replace(kv_len=min(problem.kv_len, problem.q_len))
    return problem


def row_strides(layout: Layout) -> RowStrides:
    """Gives dimensions of size 1 a stride of 8, since TMA might refuse their arbitrary strides."""
    shape, strides = layout
    return RowStrides(*(strides[dim] if shape[dim] > 1 else 8 for dim in range(3)))


def is_usable(layout: Layout) -> bool:
    return layout[1][3] == 1 and all(stride % 8 == 0 for stride in row_strides(layout))


def usable_or_new(tensor: Tensor) -> Tensor:
    if is_usable(layout_of(tensor)) and address(tensor) % 16 == 0:
        return tensor
    return host.allocate(tuple(tensor.shape), dense_strides(tensor.shape), tensor.dtype)


def usable_copy(tensor: Tensor) -> Tensor:
    usable = usable_or_new(tensor)
    return tensor if usable is tensor else usable.copy_(tensor)
