"""Which kernel serves a call to `torch.cumsum`, and how it is launched."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from dsl_kernels.policy import strided_rows
from dsl_kernels.policy.cumsum.arguments import RUNS, THREADS, ScanPlan
from dsl_kernels.policy.dtypes import FLOAT_SIZES, KEY_SIZES
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.sizes import ceil_div, round_up
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.policy.strided import VECTOR_BYTES
from dsl_kernels.policy.strided_rows import Layout

ITEM_SIZES = KEY_SIZES | {"bool": 1}
DTYPE_PAIRS = (
    *((dtype, out) for dtype in FLOAT_SIZES for out in dict.fromkeys((dtype, "float32"))),
    *((dtype, out) for dtype in ("bool", "int32", "int64") for out in ("int64", "int32")),
)
"""The (input, result) dtypes that have kernels."""

_THREAD_BITS = THREADS.bit_length() - 1
_BLOCKS_PER_MULTIPROCESSOR = 8


@dataclass(frozen=True)
class CumsumCall:
    shape: tuple[int, ...]
    dtype: str = "float32"
    dim: int = -1
    out_dtype: str | None = None
    """None for PyTorch's default, which is int64 for integers and the input's dtype for floats."""
    strides: tuple[int, ...] | None = None
    """None for a contiguous tensor."""

    @property
    def result_dtype(self) -> str:
        return self.out_dtype or (self.dtype if self.dtype in FLOAT_SIZES else "int64")

    def layout(self) -> Layout | Decline:
        return strided_rows.locate(self.shape, self.strides, self.dim)


def decide(op: str, call: CumsumCall, arch: str) -> Spec | Decline:
    if (call.dtype, call.result_dtype) not in DTYPE_PAIRS:
        return Decline(f"cumsum does not serve sums of {call.dtype} in {call.result_dtype}")
    if isinstance(layout := call.layout(), Decline):
        return layout
    return Spec.of(op, call.dtype, arch, out=call.result_dtype)


def grid(op: str, arch: str) -> Iterator[Spec]:
    return (Spec.of(op, dtype, arch, out=out) for dtype, out in DTYPE_PAIRS)


def features(call: CumsumCall) -> dict[str, int | bool]:
    return strided_rows.features(strided_rows.accepted(call.layout()), ITEM_SIZES[call.dtype])


def plan(call: CumsumCall, gpu: Gpu) -> ScanPlan:
    """Plans the launch in integer arithmetic only, so that the native hook can repeat it."""
    layout = strided_rows.accepted(call.layout())
    item_size = max(ITEM_SIZES[call.dtype], ITEM_SIZES[call.result_dtype])
    per_thread = RUNS * VECTOR_BYTES // item_size
    column_bits = (_neighbouring_rows(layout) - 1).bit_length()
    slice_bits = min((ceil_div(layout.n, per_thread) - 1).bit_length(), _THREAD_BITS - column_bits)
    row_blocks, tile = ceil_div(layout.rows, THREADS >> slice_bits), per_thread << slice_bits

    # Splitting rows costs a launch and a second read, so it is for long rows that leave SMs idle.
    splits = layout.n > 2 * tile and 2 * row_blocks < 3 * gpu.multiprocessors
    wanted = _BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors // row_blocks if splits else 1
    chunk_size = round_up(ceil_div(layout.n, wanted), tile)
    return ScanPlan(column_bits, slice_bits, row_blocks, ceil_div(layout.n, chunk_size), chunk_size)


def _neighbouring_rows(layout: Layout) -> int:
    """How many rows to take side by side, so that a warp's accesses fill whole sectors."""
    if layout.inner > 1:
        return min(layout.inner, 32)
    return min(layout.size0, 8) if layout.step > 1 and layout.stride0 == 1 else 1
