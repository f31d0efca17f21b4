"""The gradient of an additive mask, which is dS, summed wherever the mask is broadcast."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from dsl_kernels.ops.attention.kernels.call import ITEM_SIZE, Query, offset_of
from dsl_kernels.ops.attention.kernels.scores import Scoring
from dsl_kernels.ops.device.elements import FLOATS
from dsl_kernels.ops.device.memory import add_to_global, as_array, global_pointer, store_vector
from dsl_kernels.ops.device.tensor_cores import fragment


@dataclass(frozen=True)
class MaskGradientWriter:
    scoring: Scoring
    place: Any
    """The fragment's position: the backward's or the window's `Place`. Both have `elements`."""

    @cute.jit
    def write(self, ds: cute.Tensor) -> None:
        """Writes a transposed fragment of dS.

        Its `Place` allows two shortcuts: summing over queries in registers, and vector stores.
        """
        rung, call = self.scoring.variant.rung, self.scoring.call
        if cutlass.const_expr(rung.mask_gradient == "summed"):
            if call.mask_gradient.strides.row == 0:
                self._add(ds, self._send_totals)
            else:
                self.write_each(ds)
        elif cutlass.const_expr(rung.mask == "float32"):
            self.write_each(ds)
        elif (call.problem.kv_len & 7) == 0:
            self._store_runs(fragment.rounded(ds, FLOATS[rung.mask]))
        else:
            self.write_each(ds)

    def write_each(self, ds: cute.Tensor) -> None:
        rung = self.scoring.variant.rung
        if rung.mask_gradient == "full":
            self._send([FLOATS[rung.mask](ds[i]) for i in range(cute.size(ds))], _store)
        else:
            self._add(ds, partial(self._send, send=add_to_global))

    @cute.jit
    def _store_runs(self, words: list[Uint32]) -> None:
        problem, target = self.scoring.call.problem, self.scoring.call.mask_gradient
        runs = self.place.runs(4 * len(words))
        for i in cutlass.range_constexpr(len(runs)):
            query, key = runs[i]
            run = fragment.runs_across(words[4 * i : 4 * i + 4], self.place.thread)
            address = target.address + (offset_of(target.strides, *query) + key) * ITEM_SIZE
            if (query.row < problem.q_len) & (key < problem.kv_len):
                store_vector(global_pointer(Uint32, address), run)

    @cute.jit
    def _add(self, ds: cute.Tensor, add: cutlass.Constexpr[Callable[..., None]]) -> None:
        fixed_point = self.scoring.call.mask_gradient.fixed_point
        terms = [Float32(ds[position]) for position in range(cute.size(ds))]
        if fixed_point != 0:
            # Integers give the same sum in any order.
            factor = as_array(global_pointer(Float32, fixed_point))[0]
            add([Int64(term * factor) for term in terms])
        else:
            add(terms)

    def _send(self, terms: list[Any], send: Callable[..., None]) -> None:
        for term, (query, key) in zip(terms, self.place.elements(len(terms)), strict=True):
            self._send_one(term, query, key, send)

    def _send_totals(self, terms: list[Any]) -> None:
        """Adds one sum for each of the thread's two keys, where all queries share the mask."""
        for row in range(2):
            total = sum(term for i, term in enumerate(terms) if fragment.row_of(i) == row)
            self._send_one(total, *self.place.element(2 * row), add_to_global)

    @cute.jit
    def _send_one(
        self, term: Any, query: Query, key: Int32, send: cutlass.Constexpr[Callable[..., None]]
    ) -> None:
        problem, target = self.scoring.call.problem, self.scoring.call.mask_gradient
        first = self.place.query
        # Written this way, only the last product differs between a thread's queries.
        offset = offset_of(target.strides, *first) + Int64(key) * target.key_stride
        offset += Int64(query.row - first.row) * target.strides.row
        pointer = global_pointer(type(term), target.address) + offset
        if (query.row < problem.q_len) & (key < problem.kv_len):
            send(pointer, term)


def _store(pointer: cute.Pointer, value: Any) -> None:
    as_array(pointer)[0] = value
