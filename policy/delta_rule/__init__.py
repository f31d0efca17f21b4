"""Which kernel serves the gated delta rule."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from dsl_kernels.policy import wording
from dsl_kernels.policy.delta_rule.arguments import CHUNK, MOST_STRIPS, STEP_COLUMNS, STRIP
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.profile import Features
from dsl_kernels.policy.sizes import ceil_div, round_up
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.policy.wording import described

FORWARD, BACKWARD, STEP = "gated_delta_rule", "gated_delta_rule_backward", "gated_delta_step"
DTYPES = ("bfloat16", "float16")
WIDTHS = (64, 128, 192, 256)
"""A kernel serves the key sizes that round up to its width."""
_CHUNKS_ARCH = "sm_90a"
_SIZE_MULTIPLE = 8
_MOST_COUNT = 1 << 30
"""Tokens and blocks are counted in 32 bits. Addresses have 64."""


@dataclass(frozen=True)
class DeltaCall:
    batch: int
    length: int
    key_heads: int
    heads: int
    key_size: int
    value_size: int
    dtype: str = "bfloat16"
    packed: int | None = None
    """How many sequences `cu_seqlens` describes, if it is given."""
    gradients: bool = False

    @property
    def width(self) -> int:
        return round_up(self.key_size, STRIP)

    @property
    def sequences(self) -> int:
        return self.batch if self.packed is None else self.packed

    @property
    def slots(self) -> int:
        """A bound on the number of chunks that needs no look at `cu_seqlens`."""
        if self.packed is None:
            return self.batch * ceil_div(self.length, CHUNK)
        return self.length // CHUNK + self.packed

    @property
    def is_step(self) -> bool:
        return self.length == 1 and self.packed is None and not self.gradients


def decide(op: str, call: DeltaCall, arch: str) -> Spec | Decline:
    if problem := _problem(call):
        return Decline(problem)
    family = "step" if op != BACKWARD and call.is_step else "chunks"
    if family not in _families(op, arch):
        return Decline(f"on {arch}, {op} serves only steps of one token, with no gradients")
    return Spec.of(op, call.dtype, arch, family=family, width=call.width)


@described(length=wording.LENGTH, heads="the number of heads in the batch", width=wording.HEAD_SIZE)
def features(call: DeltaCall) -> Features:
    return {"length": call.length, "heads": call.sequences * call.heads, "width": call.width}


def _families(op: str, arch: str) -> list[str]:
    return ["step"] * (op != BACKWARD) + ["chunks"] * (op != STEP and arch == _CHUNKS_ARCH)


def _problem(call: DeltaCall) -> str | None:
    sizes = call.key_size, call.value_size
    if call.dtype not in DTYPES:
        return f"{FORWARD} serves {' and '.join(DTYPES)}, not {call.dtype}"
    if min(call.batch, call.length, call.key_heads, call.heads, call.sequences, *sizes) < 1:
        return "the tensors are empty"
    if call.heads % call.key_heads:
        return "the value heads must be a multiple of the key heads"
    if any(size % _SIZE_MULTIPLE or size > WIDTHS[-1] for size in sizes):
        return f"the head sizes must be multiples of {_SIZE_MULTIPLE}, and at most {WIDTHS[-1]}"
    blocks = call.slots * call.heads * ceil_div(call.value_size, STEP_COLUMNS)
    if max(call.slots * CHUNK, blocks) > _MOST_COUNT:
        return "there are over 2^30 tokens or blocks"
    return None


def strips(call: DeltaCall, gpu: Gpu) -> int:
    """A strip runs fastest alone, so strips share a block only if multiprocessors run out."""
    total = call.sequences * call.heads * ceil_div(call.value_size, STRIP)
    return 1 if total <= gpu.multiprocessors else MOST_STRIPS


def grid(op: str, arch: str) -> Iterator[Spec]:
    for family, dtype, width in itertools.product(_families(op, arch), DTYPES, WIDTHS):
        yield Spec.of(op, dtype, arch, family=family, width=width)


def is_common(spec: Spec) -> bool:
    return spec.dtype == "bfloat16" and dict(spec.rung)["width"] == 128
