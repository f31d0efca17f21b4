"""Which kernel serves layer norm or RMS norm, or its backward."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dsl_kernels.policy.gradients import check_gradients
from dsl_kernels.policy.order import memory_order
from dsl_kernels.policy.rows import layouts, plans
from dsl_kernels.policy.rows.layouts import ITEM_SIZES, Matrix
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.policy.wording import Meaning, described


@dataclass(frozen=True)
class NormCall:
    shape: tuple[int, ...]
    dtype: str = "float32"
    dims: int = 1
    """How many of the last dimensions are normalised."""
    strides: tuple[int, ...] | None = None
    """None for a contiguous input."""
    order: tuple[int, ...] | None = None
    """The results' memory order of the other dimensions, slowest first. None means contiguous."""
    parameters: int = 1
    """How many affine parameters (weight and bias) there are: 0, 1 or 2."""
    weight_dtype: str | None = None
    out_dtype: str | None = None
    """`weight_dtype` and `out_dtype` are None where they equal `dtype`."""
    eps: float = 1e-5
    weight_offset: float = 0.0
    round_before_weight: bool = False
    gradients: str = ""
    """The gradients that are needed: `x` for the input, `w` for the weight, `b` for the bias."""
    grad_strides: tuple[int, ...] | None = None
    """The strides of the incoming gradient, in a backward call."""

    def __post_init__(self) -> None:
        check_gradients(self.gradients, among="xwb")

    @property
    def matrix(self) -> Matrix:
        rank = len(self.shape)
        outer = self.order or tuple(range(rank - self.dims))
        return Matrix(self.shape, outer, tuple(range(rank - self.dims, rank)))


def result_order(strides: Sequence[int]) -> tuple[int, ...] | None:
    """A `NormCall.order` that keeps the order of these strides, as elementwise ops do."""
    order = memory_order(strides)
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
    # The general norm brings its own backward. Its forward has the backward's limits too, so that
    # it serves the same calls with and without gradients.
    is_general = op.startswith("general")
    if is_general or op.endswith("backward"):
        if call.matrix.n > (most := plans.most_persistent_n(ITEM_SIZES[call.dtype], arch)):
            return Decline(f"rows may have up to {most:,} elements of {call.dtype}")
        if not (call.matrix.locate(call.grad_strides) or call.matrix.locate(None)):
            return Decline("the gradient's dimensions do not merge into three")
    if not is_general:
        if any(dtypes):
            return Decline("the input and its parameters differ in dtype")
        return Spec.of(op, call.dtype, arch)
    weight, out = (each or call.dtype for each in dtypes)
    return Spec.of(op, call.dtype, arch, weight=weight, out=out)


def grid(op: str, arch: str) -> Iterator[Spec]:
    """The specs for the usual mixes of dtypes. The others are rare, and compile on first use."""
    mixes = (None, None), ("float32", None), ("float32", "float32")
    calls = (
        NormCall((1,), dtype, weight_dtype=w, out_dtype=out)
        for dtype in ITEM_SIZES
        for w, out in mixes
    )
    return (spec for call in calls if isinstance(spec := decide(op, call, arch), Spec))


@described(mixed=Meaning("the call", true="in mixed dtypes", false="in one dtype"))
def features(call: NormCall) -> dict[str, int | bool | str]:
    """`gradients` is not a feature, so results are bit-identical with and without autograd."""
    is_mixed = bool(call.weight_dtype or call.out_dtype)
    return layouts.features(call.matrix, call.dtype, call.strides) | {"mixed": is_mixed}


@described(frozen=Meaning("the weight", true="frozen", false="trained"))
def backward_features(call: NormCall) -> dict[str, int | bool | str]:
    """Where the parameters are frozen, as under LoRA, stock skips the slower of its two kernels."""
    return features(call) | {"frozen": not call.gradients.strip("x")}
