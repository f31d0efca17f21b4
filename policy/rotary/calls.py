"""Which kernel serves a rotary embedding, or its backward, and with what arguments."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from dsl_kernels.policy import strided, wording
from dsl_kernels.policy.dtypes import FLOAT_SIZES
from dsl_kernels.policy.order import memory_order
from dsl_kernels.policy.profile import Features
from dsl_kernels.policy.rotary.arguments import HEADS_PER_THREAD, HeadStrides, Operand, Problem
from dsl_kernels.policy.sizes import ceil_div
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.policy.strided import VECTOR_BYTES, Strides
from dsl_kernels.policy.wording import Meaning, described

ITEM_SIZES = FLOAT_SIZES
FORWARD, BACKWARD = "rotary_embedding", "rotary_embedding_backward"
_RANK = 4


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: Strides

    @classmethod
    def of(cls, shape: tuple[int, ...], strides: Strides | None) -> Layout:
        """The layout padded to rank 4, with a stride of 0 in each dimension of size 1."""
        added = _RANK - len(shape)
        own = zip(shape, strides or strided.dense_strides(shape), strict=True)
        steps = tuple(stride if size > 1 else 0 for size, stride in own)
        return cls((1,) * added + shape, (0,) * added + steps)


@dataclass(frozen=True)
class RotaryCall:
    """Strides are None for a contiguous tensor. In a backward call, q and k are gradients."""

    q_shape: tuple[int, ...]
    table_shape: tuple[int, ...]
    """The shape of cos and of sin, which broadcast over q and k."""
    k_shape: tuple[int, ...] | None = None
    dtype: str = "bfloat16"
    table_dtype: str | None = None
    out_dtype: str | None = None
    """`table_dtype` and `out_dtype` are None where they equal `dtype`."""
    interleaved: bool = False
    per_pair: bool = False
    """Whether the tables hold a value for each pair of elements, and not for each element."""
    q_strides: tuple[int, ...] | None = None
    k_strides: tuple[int, ...] | None = None
    cos_strides: tuple[int, ...] | None = None
    sin_strides: tuple[int, ...] | None = None
    q_out_strides: tuple[int, ...] | None = None
    k_out_strides: tuple[int, ...] | None = None
    alignment: int = VECTOR_BYTES
    """The greatest power of two, up to 16, that divides every address."""
    gradients: bool = False

    @property
    def dtypes(self) -> tuple[str, str, str]:
        return self.dtype, self.table_dtype or self.dtype, self.out_dtype or self.dtype

    @functools.cached_property
    def plan(self) -> RotaryPlan | Decline:
        return _plan(self)


class RotaryPlan(NamedTuple):
    vector: int
    """How many elements a thread moves in one access."""
    problem: Problem


def decide(op: str, call: RotaryCall, arch: str) -> Spec | Decline:
    if isinstance(chosen := call.plan, Decline):
        return chosen
    return _spec(op, call.dtypes, call.interleaved, call.per_pair, chosen.vector, arch)


def backward_call(call: RotaryCall) -> RotaryCall | None:
    """The backward call, or None if no gradient is needed.

    Incoming gradients are taken to have the results' layout. Outgoing gradients are dense, with the
    dimension order of q and k.
    """
    if not call.gradients:
        return None
    source, table, result = call.dtypes
    return replace(
        call,
        dtype=result,
        table_dtype=table,
        out_dtype=source,
        q_strides=call.q_out_strides,
        k_strides=call.k_out_strides,
        q_out_strides=dense_like(call.q_shape, call.q_strides),
        k_out_strides=call.k_shape and dense_like(call.k_shape, call.k_strides),
    )


def grid(op: str, arch: str) -> Iterator[Spec]:
    """The specs with the widest vectors, for heads whose rotated part is a multiple of 16."""
    mixes = [("float32",) * 3]
    for half in ("bfloat16", "float16"):
        widening = (half, "float32", "float32") if op == FORWARD else ("float32", "float32", half)
        mixes += [(half,) * 3, (half, "float32", half), widening]
    for dtypes, interleaved, per_pair in itertools.product(mixes, (False, True), (False, True)):
        yield _spec(op, dtypes, interleaved, per_pair, _widest_vector(dtypes), arch)


def is_common(spec: Spec) -> bool:
    rung = dict(spec.rung)
    return not (rung["interleaved"] or rung["per_pair"])


@described(
    bytes="the size of q and k in bytes",
    item_size=wording.ITEM_SIZE,
    vector=Meaning("a thread's load", "element"),
    heads="the number of query heads",
    training=wording.TRAINING,
)
def features(call: RotaryCall) -> Features:
    chosen, item_size = call.plan, ITEM_SIZES[call.dtype]
    assert isinstance(chosen, RotaryPlan)
    return {
        "bytes": sum(map(math.prod, filter(None, (call.q_shape, call.k_shape)))) * item_size,
        "item_size": item_size,
        "vector": chosen.vector,
        "heads": chosen.problem.q.heads,
        "training": call.gradients,
    }


def dense_like(shape: tuple[int, ...], strides: Strides | None) -> Strides:
    """Dense strides that keep the order of the dimensions."""
    return strided.dense_strides(shape, strides and (-1, *memory_order(strides[:-1])[::-1]))


def _plan(call: RotaryCall) -> RotaryPlan | Decline:
    if refusal := _refusal(call):
        return refusal
    k_shape, k_strides, k_out_strides = (
        (call.k_shape, call.k_strides, call.k_out_strides)
        if call.k_shape
        else (call.q_shape, call.q_strides, call.q_out_strides)
    )
    q, q_out = (Layout.of(call.q_shape, each) for each in (call.q_strides, call.q_out_strides))
    k, k_out = (Layout.of(k_shape, each) for each in (k_strides, k_out_strides))
    cos, sin = (Layout.of(call.table_shape, each) for each in (call.cos_strides, call.sin_strides))
    layouts = q, q_out, k, k_out, cos, sin
    if any(each.shape[-1] > 1 and each.strides[-1] != 1 for each in layouts):
        return Decline("the last dimension of every tensor must be contiguous")
    if (roles := _roles(q, k, cos)) is None:
        return Decline("cos and sin must broadcast over q and k, and be the same for every head")

    width, rotated = q.shape[-1], cos.shape[-1] * (2 if call.per_pair else 1)
    if rotated > width or rotated % 2 or width % 2:
        return Decline("the rotated part must fit in a head, and both must have an even size")
    widest = _widest_vector(call.dtypes)
    steps = [stride for each in layouts for stride in each.strides[:-1]]
    start = widest * call.alignment // VECTOR_BYTES
    bits = functools.reduce(operator.or_, (rotated // 2, width // 2, start, *steps))
    vector = bits & -bits  # the greatest power of two that divides them all
    if vector < 2 or not start:
        return Decline("half of a head, of its rotated part, and each stride must be even")

    batch, positions, q_heads = (q.shape[dim] for dim in roles)
    k_heads = k.shape[roles[2]] if call.k_shape else 0
    groups = ceil_div(q_heads, HEADS_PER_THREAD) + ceil_div(k_heads, HEADS_PER_THREAD)
    threads = batch * positions * groups * (width // 2 // vector)
    if threads > strided.MOST_ACCESSES // 2:
        return Decline("q and k are too large for one launch")
    walks = [HeadStrides(*(each.strides[dim] for dim in roles)) for each in layouts]
    operands = Operand(q_heads, *walks[:2]), Operand(k_heads, *walks[2:4])
    return RotaryPlan(vector, Problem(threads, positions, width, rotated, *operands, *walks[4:]))


def _refusal(call: RotaryCall) -> Decline | None:
    if unknown := [dtype for dtype in call.dtypes if dtype not in ITEM_SIZES]:
        return Decline(f"rotary embedding serves {', '.join(ITEM_SIZES)}, not {unknown[0]}")
    tensors = {
        "q": (call.q_shape, (call.q_strides, call.q_out_strides)),
        "cos": (call.table_shape, (call.cos_strides, call.sin_strides)),
    }
    if call.k_shape is not None:
        tensors["k"] = call.k_shape, (call.k_strides, call.k_out_strides)
    for name, (shape, layouts) in tensors.items():
        if problem := strided.malformed(shape, layouts):
            return Decline(problem)
        if not 0 < len(shape) <= min(_RANK, len(call.q_shape)) or 0 in shape:
            return Decline(f"{name} must not be empty, nor have more dimensions than q or {_RANK}")
    if call.k_shape and (len(call.k_shape), call.k_shape[-1]) != (
        len(call.q_shape),
        call.q_shape[-1],
    ):
        return Decline("q and k must have one rank and one head size")
    return None


def _roles(q: Layout, k: Layout, table: Layout) -> tuple[int, int, int] | None:
    """Which dimensions are the batch, the position and the head. Only k's heads may differ."""
    for head in sorted(range(_RANK - 1), key=lambda dim: -q.shape[dim]):
        batch, position = (dim for dim in range(_RANK - 1) if dim != head)
        if table.shape[head] == 1 and all(
            k.shape[dim] == q.shape[dim] and table.shape[dim] in (1, q.shape[dim])
            for dim in (batch, position)
        ):
            return batch, position, head
    return None


def _widest_vector(dtypes: tuple[str, ...]) -> int:
    return VECTOR_BYTES // max(ITEM_SIZES[dtype] for dtype in dtypes)


def _spec(
    op: str, dtypes: tuple[str, ...], interleaved: bool, per_pair: bool, vector: int, arch: str
) -> Spec:
    source, table, out = dtypes
    pairing = {"interleaved": interleaved, "per_pair": per_pair}
    return Spec.of(op, source, arch, table=table, out=out, vector=vector, **pairing)
