"""Which kernel serves layer norm or RMS norm, or its backward."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dsl_kernels.policy.rows import layouts, plans
from dsl_kernels.policy.rows.layouts import ITEM_SIZES, Matrix
from dsl_kernels.policy.spec import Decline, Spec


@dataclass(frozen=True)
class NormCall:
    shape: tuple[int, ...]
    dtype: str = "float32"
    dims: int = 1
    """How many of the last dimensions are normalised."""
    strides: tuple[int, ...] | None = None
    """None for a contiguous input."""
    order: tuple[int, ...] | None = None
    """The other dimensions in the results' memory, slowest first. None is their own order."""
    parameters: int = 1
    """How many of a weight and a bias there are."""
    weight_dtype: str | None = None
    out_dtype: str | None = None
    """Both are None where they are the input's."""
    eps: float = 1e-5
    weight_offset: float = 0.0
    round_before_weight: bool = False
    gradients: str = ""
    """Which are needed: `x` for the input's, `w` for the weight's, `b` for the bias's."""
    grad_strides: tuple[int, ...] | None = None
    """In a backward."""

    @property
    def matrix(self) -> Matrix:
        rank = len(self.shape)
        outer = self.order or tuple(range(rank - self.dims))
        return Matrix(self.shape, outer, tuple(range(rank - self.dims, rank)))


def memory_order(strides: Sequence[int]) -> tuple[int, ...] | None:
    """A `NormCall.order` that keeps the order of these strides, as elementwise ops do."""
    order = tuple(sorted(range(len(strides)), key=lambda i: -strides[i]))
    return None if order == tuple(range(len(strides))) else order


def decide(op: str, call: NormCall, arch: str) -> Spec | Decline:
    given, dtypes = (call.strides, call.grad_strides), (call.weight_dtype, call.out_dtype)
    if problem := layouts.outside_contract(call.shape, given, call.dtype, *dtypes):
        return Decline(problem)
    outer = len(call.shape) - call.dims
    if not 0 <= outer < len(call.shape) or sorted(call.matrix.outer) != list(range(outer)):
        return Decline("dims or order does not fit the shape")
    if problem := call.matrix.problem(call.strides):
        return Decline(problem)
    if op.endswith("backward"):
        if call.matrix.n > (most := plans.most_persistent_n(ITEM_SIZES[call.dtype], arch)):
            return Decline(f"rows may have up to {most:,} elements of {call.dtype}")
        if not (call.matrix.locate(call.grad_strides) or call.matrix.locate(None)):
            return Decline("the gradient's dimensions do not merge into three")
    if op.startswith("layer_norm"):
        if any(dtypes):
            return Decline("the input, the weight and the bias differ in dtype")
        return Spec.of(op, call.dtype, arch)
    weight, out = (each or call.dtype for each in dtypes)
    return Spec.of(op, call.dtype, arch, weight=weight, out=out)


def grid(op: str, arch: str) -> Iterator[Spec]:
    """Other mixes of dtypes are rare, and compile on first use."""
    mixes = (None, None), ("float32", None), ("float32", "float32")
    calls = (
        NormCall((1,), dtype, weight_dtype=w, out_dtype=out)
        for dtype in ITEM_SIZES
        for w, out in mixes
    )
    return (spec for call in calls if isinstance(spec := decide(op, call, arch), Spec))


def features(call: NormCall) -> dict[str, int | bool | str]:
    """Gradients are not among them, since a call must give the same bits with and without."""
    is_mixed = bool(call.weight_dtype or call.out_dtype)
    return layouts.features(call.matrix, call.dtype, call.strides) | {"mixed": is_mixed}
