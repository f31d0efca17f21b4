"""Moves a strip of a state between global memory and a fragment of its transpose."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.memory import as_array, global_pointer
from dsl_kernels.ops.device.tensor_cores import fragment
from dsl_kernels.policy.delta_rule.arguments import STRIP, Problem


def offset_of(problem: Problem, key: Int32 | int, value: Int32 | int) -> Int32:
    """An element's place in its head's state."""
    is_transposed = problem.values_first != 0
    key_stride = choose(is_transposed, Int32(1), problem.value_size)
    return key * key_stride + value * choose(is_transposed, problem.key_size, Int32(1))


@dataclass(frozen=True)
class StatePlace:
    """Both head sizes are multiples of 8, so each 8 x 8 square is all inside or all outside."""

    problem: Problem
    number: Int32
    """The state's index among [sequences, heads]."""
    strip: Int32
    thread: Int32

    @cute.jit
    def load(self, state: cute.Tensor, address: Int64) -> None:
        state.fill(0.0)
        if address != 0:
            items = self._items(address)
            for i in cutlass.range_constexpr(0, cute.size(state), 2):
                if self._is_inside(i):
                    state[i], state[i + 1] = items[self._offset(i)], items[self._offset(i + 1)]

    @cute.jit
    def store(self, state: cute.Tensor, address: Int64) -> None:
        if address != 0:
            items = self._items(address)
            for i in cutlass.range_constexpr(0, cute.size(state), 2):
                if self._is_inside(i):
                    items[self._offset(i)], items[self._offset(i + 1)] = state[i], state[i + 1]

    @property
    def _value(self) -> Int32:
        return self.strip * STRIP + fragment.first_row(self.thread)

    def _items(self, address: Int64) -> cute.Tensor:
        keys, values = self.problem.key_size, self.problem.value_size
        corner = offset_of(self.problem, fragment.first_column(self.thread), self._value)
        start = Int64(self.number) * Int64(keys * values) + Int64(corner)
        return as_array(global_pointer(Float32, address + 4 * start))

    def _offset(self, position: int) -> Int32:
        return offset_of(self.problem, fragment.column_of(position), 8 * fragment.row_of(position))

    def _is_inside(self, position: int) -> Boolean:
        has_value = self._value + 8 * fragment.row_of(position) < self.problem.value_size
        return has_value & (fragment.column_of(position) < self.problem.key_size)
