"""Which kernel serves a call to `torch.sort` or `torch.argsort`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from dsl_kernels.policy import strided_rows
from dsl_kernels.policy.dtypes import FLOAT_SIZES, KEY_SIZES
from dsl_kernels.policy.order import memory_order
from dsl_kernels.policy.sort import plans
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.policy.strided import Strides, dense_strides
from dsl_kernels.policy.strided_rows import Layout
from dsl_kernels.policy.wording import Meaning, described


@dataclass(frozen=True)
class SortCall:
    shape: tuple[int, ...]
    dtype: str = "float32"
    dim: int = -1
    descending: bool = False
    strides: tuple[int, ...] | None = None
    """None for a contiguous tensor."""

    def layout(self) -> Layout | Decline:
        if problem := strided_rows.outside_contract(self.shape, self.strides, self.dim):
            return Decline(problem)
        if self.strides is None:
            return strided_rows.locate(self.shape, None, self.dim)
        order = memory_order(self.strides)
        shape, strides = (tuple(each[i] for i in order) for each in (self.shape, self.strides))
        return strided_rows.locate(shape, strides, order.index(range(len(order))[self.dim]))

    def result_strides(self) -> Strides:
        """As in stock, the results' dimensions lie in memory in the order of the input's."""
        return dense_strides(self.shape, self.strides and memory_order(self.strides)[::-1])


def decide(op: str, call: SortCall, arch: str) -> Spec | Decline:
    if call.dtype not in KEY_SIZES:
        return Decline(f"sort serves {', '.join(KEY_SIZES)}, not {call.dtype}")
    if isinstance(layout := call.layout(), Decline):
        return layout
    return Spec.of(op, call.dtype, arch, family=plans.family(layout.n, KEY_SIZES[call.dtype]))


def grid(op: str, arch: str) -> Iterator[Spec]:
    return (Spec.of(op, dtype, arch, family=each) for dtype in KEY_SIZES for each in plans.FAMILIES)


@described(float=Meaning("the dtype", true="floating-point"))
def features(call: SortCall) -> dict[str, int | bool]:
    shared = strided_rows.features(strided_rows.accepted(call.layout()), KEY_SIZES[call.dtype])
    return shared | {"float": call.dtype in FLOAT_SIZES}
