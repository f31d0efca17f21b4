"""Shows the kernels any tensor as four dimensions of rows, or has it copied so that they can.

The kernels load and store rows as aligned 16-byte vectors.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from dsl_kernels import Buffer
from dsl_kernels.policy.attention import Shape
from dsl_kernels.policy.attention.arguments import Problem, RowStrides
from dsl_kernels.policy.order import memory_order
from dsl_kernels.policy.strided import dense_strides


class View(NamedTuple):
    """An input or a buffer, with the shape and strides by which a kernel accesses it."""

    memory: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, memory: Any) -> View:
        strides = memory.strides if isinstance(memory, Buffer) else memory.stride()
        return cls(memory, tuple(memory.shape), tuple(strides))

    @property
    def rows(self) -> RowStrides:
        """A dimension of size 1 gets a stride of 8, since TMA might refuse its arbitrary one."""
        return RowStrides(*(self.strides[dim] if self.shape[dim] > 1 else 8 for dim in range(3)))

    @property
    def is_usable(self) -> bool:
        return self.strides[3] == 1 and all(stride % 8 == 0 for stride in self.rows)

    def expanded(self, shape: Sequence[int]) -> View:
        own = (step if size > 1 else 0 for size, step in zip(self.shape, self.strides, strict=True))
        return View(self.memory, tuple(shape), (*[0] * (len(shape) - len(self.shape)), *own))

    def reshaped(self, shape: tuple[int, ...]) -> View | None:
        """None if that would take a copy."""
        if shape == self.shape:
            return self
        runs: list[list[int]] = []  # the size and stride of each stretch with one stride
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size != 1 and runs and runs[-1][1] == size * stride:
                runs[-1] = [runs[-1][0] * size, stride]
            elif size != 1:
                runs.append([size, stride])
        strides, left, stride = [], 1, 1
        for size in reversed(shape):
            if left == 1 and size != 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return View(self.memory, shape, tuple(reversed(strides)))


def by_query(call: Shape, x: Any) -> tuple[int, ...]:
    """The four dimensions of a tensor that has a row for each query."""
    return call.batch, call.heads, call.q_len, x.shape[-1]


def by_key(call: Shape, x: Any) -> tuple[int, ...]:
    return call.batch, call.kv_heads or call.heads, call.kv_len, x.shape[-1]


def operands(call: Shape, query: Any, key: Any, value: Any) -> list[View]:
    keys = (readable(each, by_key(call, each)) for each in (key, value))
    return [readable(query, by_query(call, query)), *keys]


def readable(x: Any, shape: tuple[int, ...]) -> View:
    view = View.of(x).reshaped(shape)
    if view and view.is_usable and not x.misalignment:
        return view
    return View(Buffer.copy_of(x), shape, dense_strides(shape))


def writable(result: Buffer, shape: tuple[int, ...]) -> tuple[View, Buffer]:
    """What the kernel writes, and the result, which is a copy of that if its layout will not do."""
    if (view := View.of(result).reshaped(shape)) and view.is_usable:
        return view, result
    dense = Buffer.dense(result.shape, result.dtype)
    return View(dense, shape, dense_strides(shape)), Buffer.copy_of(dense, result.strides)


def like(x: Any) -> tuple[int, ...]:
    """Dense strides with the same order of dimensions as those of `x`."""
    return dense_strides(x.shape, memory_order(x.stride())[::-1])


def problem_of(query: View, key: View, value: View, out: View, causal: bool) -> Problem:
    (batch, heads, q_len, head_dim), (_, kv_heads, kv_len, value_dim) = query.shape, value.shape
    sizes = batch, heads, heads // kv_heads, q_len, kv_len, head_dim, value_dim, int(causal)
    return Problem(*sizes, query.rows, key.rows, value.rows, out.rows)
