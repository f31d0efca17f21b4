"""Which kernel serves a causal depthwise convolution, its backward, or its one-token update."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from dsl_kernels.policy import wording
from dsl_kernels.policy.causal_conv1d import plans
from dsl_kernels.policy.causal_conv1d.arguments import MOST_WIDTH, Plan
from dsl_kernels.policy.dtypes import FLOAT_SIZES
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.gradients import check_gradients
from dsl_kernels.policy.profile import Features
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.policy.strided import VECTOR_BYTES, Strides, dense_strides
from dsl_kernels.policy.wording import Meaning, described

FORWARD, BACKWARD, UPDATE = "causal_conv1d", "causal_conv1d_backward", "causal_conv1d_update"
ITEM_SIZES = FLOAT_SIZES
MOST_CHANNELS, MOST_ROWS, MOST_LENGTH, MOST_ELEMENTS = 1 << 24, 1 << 28, 1 << 30, 1 << 33
"""Offsets have 64 bits, but the numbers of tokens and of threads have 32."""

Layout = Literal["channels_last", "length_last"]
LAYOUTS: tuple[Layout, ...] = get_args(Layout)

_USUAL_FORMS = (4, True), (3, False)
"""The widths, each with or without SiLU, that models have. Others compile on first use."""


@dataclass(frozen=True)
class ConvCall:
    batch: int
    channels: int
    length: int
    dtype: str = "bfloat16"
    width: int = 4
    layout: Layout = "channels_last"
    """That of the results. An input with any other is copied first."""
    silu: bool = True
    bias: bool = False
    packed: bool = False
    weight_dtype: str | None = None
    """None where it equals `dtype`."""
    gradients: str = ""
    """The gradients that are needed: `x` for the input, `w` for the weight, `b` for the bias."""

    def __post_init__(self) -> None:
        check_gradients(self.gradients, among="xwb")

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.batch, self.channels, self.length

    @property
    def strides(self) -> Strides:
        return dense_strides(self.shape, (1, 2, 0) if self.layout == "channels_last" else None)

    def can_read(self, strides: Strides, is_aligned: bool) -> bool:
        """Whether the kernels can read such a tensor where it lies."""
        if self.layout == "length_last":
            return strides[2] == 1
        row, token = strides[0] if self.batch > 1 else 0, strides[2] if self.length > 1 else 0
        is_aligned = is_aligned and (row | token) % _vector(self.dtype) == 0
        return is_aligned and strides[1] == 1 and token <= MOST_CHANNELS


@dataclass(frozen=True)
class UpdateCall:
    batch: int
    channels: int
    dtype: str = "bfloat16"
    width: int = 4
    kept: int = 4
    """The tokens that the state holds."""
    silu: bool = True
    weight_dtype: str | None = None


def layout_for(channels: int, strides: Strides, item_size: int) -> Layout:
    """Channels last needs whole vectors of channels. The other kernels serve any size."""
    is_whole = channels * item_size % VECTOR_BYTES == 0
    return "channels_last" if strides[1] == 1 and is_whole else "length_last"


def decide(op: str, call: ConvCall, arch: str) -> Spec | Decline:
    """The spec does not depend on the gradient's layout, so it is known at the forward call."""
    if problem := _problem(call, call.length):
        return Decline(problem)
    if call.layout == "channels_last" and call.channels % (vector := _vector(call.dtype)):
        return Decline(f"with the channels last, they must be a multiple of {vector}")
    return _spec(op, call, arch, packed=call.packed, layout=call.layout)


def decide_update(call: UpdateCall, arch: str) -> Spec | Decline:
    if problem := _problem(call, 1):
        return Decline(problem)
    if not call.width - 1 <= call.kept <= MOST_WIDTH:
        return Decline(f"the state must hold from width - 1 to {MOST_WIDTH} tokens")
    return _spec(UPDATE, call, arch, kept=call.kept)


def plan(op: str, call: ConvCall, gpu: Gpu) -> Plan:
    backward: plans.Pass = "learning" if call.gradients.strip("x") else "frozen"
    kind: plans.Pass = "forward" if op == FORWARD else backward
    if call.layout == "channels_last":
        return plans.channels_last(call.shape, call.width, kind, call.packed, gpu)
    return plans.length_last(call.shape, _vector(call.dtype), kind, call.packed, gpu)


def grid(op: str, arch: str) -> Iterator[Spec]:
    forms = itertools.product(ITEM_SIZES, _USUAL_FORMS, LAYOUTS, (False, True))
    for dtype, (width, silu), layout, packed in forms:
        call = ConvCall(1, 8, 1, dtype, width, layout, silu, packed=packed)
        if isinstance(spec := decide(op, call, arch), Spec):
            yield spec


def update_grid(arch: str) -> Iterator[Spec]:
    for dtype, (width, silu) in itertools.product(ITEM_SIZES, _USUAL_FORMS):
        yield _spec(UPDATE, UpdateCall(1, 1, dtype, width, silu=silu), arch, kept=width)


@described(
    bytes=wording.BYTES,
    length=wording.LENGTH,
    channels_last=Meaning("the input", true="channels-last"),
    packed=Meaning("the batch", true="packed"),
)
def features(call: ConvCall) -> Features:
    return {
        "bytes": math.prod(call.shape) * ITEM_SIZES[call.dtype],
        "length": call.length,
        "channels_last": call.layout == "channels_last",
        "packed": call.packed,
    }


@described(bytes=wording.BYTES)
def update_features(call: UpdateCall) -> Features:
    return {"bytes": call.batch * call.channels * ITEM_SIZES[call.dtype]}


def _problem(call: ConvCall | UpdateCall, length: int) -> str | None:
    for dtype in call.dtype, call.weight_dtype or call.dtype:
        if dtype not in ITEM_SIZES:
            return f"kernels serve {', '.join(ITEM_SIZES)}, not {dtype}"
    if not 2 <= call.width <= MOST_WIDTH:
        return f"the width must be from 2 to {MOST_WIDTH}"
    if min(sizes := (call.batch, call.channels, length)) < 1:
        return "the input is empty"
    if call.channels > MOST_CHANNELS or call.batch * call.channels > MOST_ROWS:
        return "kernels serve up to 2**24 channels, and 2**28 in the whole batch"
    if length > MOST_LENGTH or math.prod(sizes) > MOST_ELEMENTS:
        return "kernels serve a length of up to 2**30, and 2**33 elements"
    return None


def _spec(op: str, call: ConvCall | UpdateCall, arch: str, **rung: bool | int | str) -> Spec:
    weight = call.weight_dtype or call.dtype
    return Spec.of(op, call.dtype, arch, weight=weight, width=call.width, silu=call.silu, **rung)


def _vector(dtype: str) -> int:
    return VECTOR_BYTES // ITEM_SIZES[dtype]
