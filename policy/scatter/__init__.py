"""Which kernel serves `index_add`, its in-place form, or an embedding's backward."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from dsl_kernels.policy import strided, strided_rows, wording
from dsl_kernels.policy.dtypes import FLOAT_SIZES
from dsl_kernels.policy.scatter.arguments import Slices
from dsl_kernels.policy.sort import plans as sorting
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.policy.strided import Strides
from dsl_kernels.policy.wording import Meaning, described

MOST_ELEMENTS = 1 << 32
MOST_SLICES = strided_rows.MOST_N


@dataclass(frozen=True)
class ScatterCall:
    shape: tuple[int, ...]
    """The shape of the result."""
    count: int
    """How many indices there are."""
    dtype: str = "float32"
    dim: int = 0
    index_dtype: str = "int64"
    index_step: int = 1
    strides: tuple[int, ...] | None = None
    source_strides: tuple[int, ...] | None = None
    """`strides` is for the tensor added to, and `source_strides` the source. None is contiguous."""
    alpha: float = 1.0
    deterministic: bool = False
    padding_idx: int = -1
    scale_grad_by_freq: bool = False
    copies: bool = False
    """The last three fields are for an embedding's backward.

    `copies` says whether it must first copy a gradient or indices that are not dense.
    """

    @property
    def axis(self) -> int:
        return range(len(self.shape))[self.dim]

    @property
    def slices(self) -> int:
        return self.shape[self.axis]

    @property
    def batches(self) -> int:
        return math.prod(self.shape[: self.axis])

    @property
    def width(self) -> int:
        return math.prod(self.shape[self.axis + 1 :])

    @property
    def source_shape(self) -> tuple[int, ...]:
        return (*self.shape[: self.axis], self.count, *self.shape[self.axis + 1 :])


def slices_of(shape: tuple[int, ...], strides: Strides | None, axis: int) -> Slices | None:
    """None unless the dimensions before `axis` merge into one, and those after it are dense."""
    strides = strides or strided.dense_strides(shape)
    before, after = (_step_of(shape[part], strides[part]) for part in _sides(axis))
    if before is None or after not in (0, 1) or (after == 0 and math.prod(shape[axis + 1 :]) > 1):
        return None
    return Slices(before, strides[axis])


def decide(op: str, call: ScatterCall, arch: str) -> Spec | Decline:
    if call.dtype not in FLOAT_SIZES or call.index_dtype not in ("int32", "int64"):
        return Decline(f"{op} serves {', '.join(FLOAT_SIZES)}, with int32 or int64 indices")
    for strides in call.strides, call.source_strides:
        if problem := strided_rows.outside_contract(call.shape, strides, call.dim):
            return Decline(problem)
    if call.count <= 0 or not math.isfinite(call.alpha):
        return Decline("there are no indices, or alpha is not finite")
    columns, most_slices = call.batches * call.width, max(call.slices, call.count)
    if max(most_slices, columns) > MOST_SLICES or most_slices * columns > MOST_ELEMENTS:
        return Decline(f"{op} serves up to {MOST_ELEMENTS:,} elements, in {MOST_SLICES:,} slices")
    tensors = (call.shape, call.strides), (call.source_shape, call.source_strides)
    if not all(slices_of(shape, strides, call.axis) for shape, strides in tensors):
        return Decline("the dimensions after dim must be dense, and those before it must merge")
    return Spec.of(op, call.dtype, arch, sort=sort_family(call))


def sort_family(call: ScatterCall) -> str:
    return "passes" if sorting.family(call.count, 4) == "passes" else "block"


def grid(op: str, arch: str) -> Iterator[Spec]:
    sorts = "block", "passes"
    return (Spec.of(op, dtype, arch, sort=each) for dtype in FLOAT_SIZES for each in sorts)


@described(
    indices="the number of indices",
    slices="the number of slices in the result",
    width=Meaning("a slice", "element"),
    elements=Meaning("the source", "element"),
    result_elements=Meaning("the result", "element"),
    item_size=wording.ITEM_SIZE,
    aligned=Meaning("a slice", true="aligned to 16 bytes"),
    indices_per_slice="the number of indices per slice",
    deterministic=Meaning("deterministic mode", true="on", false="off"),
)
def features(call: ScatterCall) -> dict[str, int | bool]:
    columns = call.batches * call.width
    return {
        "indices": call.count,
        "slices": call.slices,
        "width": call.width,
        "elements": call.count * columns,
        "result_elements": call.slices * columns,
        "item_size": FLOAT_SIZES[call.dtype],
        "aligned": call.width * FLOAT_SIZES[call.dtype] % strided.VECTOR_BYTES == 0,
        "indices_per_slice": call.count // call.slices,
        "deterministic": bool(call.deterministic),
    }


def _sides(axis: int) -> tuple[slice, slice]:
    return slice(axis), slice(axis + 1, None)


def _step_of(sizes: tuple[int, ...], strides: Strides) -> int | None:
    """The stride of these dimensions merged into one: None if they cannot merge, 0 if size 1."""
    rows = strided_rows.layout_of((*sizes, 1), (*strides, 1), len(sizes), 1)
    return rows.stride0 if rows and rows.size0 == rows.rows else None
