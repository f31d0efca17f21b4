"""Which kernel serves `act(gate) * up`, or its backward."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from dsl_kernels.policy import strided, wording
from dsl_kernels.policy.dtypes import FLOAT_SIZES
from dsl_kernels.policy.order import memory_order
from dsl_kernels.policy.profile import Features
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.policy.strided import Strides, Sweep
from dsl_kernels.policy.wording import Meaning, described

ITEM_SIZES = FLOAT_SIZES
Activation = Literal["silu", "gelu", "gelu_tanh"]
ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)
FORWARD, BACKWARD = "gated_activation", "gated_activation_backward"


@dataclass(frozen=True)
class GatedCall:
    """Strides are None for a contiguous tensor."""

    shape: tuple[int, ...]
    dtype: str = "bfloat16"
    activation: Activation = "silu"
    gate_strides: tuple[int, ...] | None = None
    up_strides: tuple[int, ...] | None = None
    grad_strides: tuple[int, ...] | None = None
    aligned: bool = True
    """Whether every tensor starts at a multiple of 16 bytes."""
    gradients: bool = False

    @property
    def result_strides(self) -> Strides:
        """Results and gradients are dense, in the gate's order of dimensions."""
        order = self.gate_strides and memory_order(self.gate_strides)[::-1]
        return strided.dense_strides(self.shape, order)

    @functools.cached_property
    def sweep(self) -> Sweep | None:
        """The pass over `(out, gate, up)`."""
        return self._sweep(self.result_strides)

    @functools.cached_property
    def backward_sweep(self) -> Sweep | None:
        """The pass over `(grad_gate, grad_up, grad, gate, up)`."""
        return self._sweep(self.result_strides, self.result_strides, self.grad_strides)

    def _sweep(self, *first: Strides | None) -> Sweep | None:
        contiguous, item_size = strided.dense_strides(self.shape), ITEM_SIZES[self.dtype]
        layouts = [each or contiguous for each in (*first, self.gate_strides, self.up_strides)]
        alignment = strided.VECTOR_BYTES if self.aligned else item_size
        return strided.sweep(strided.merge(self.shape, layouts), item_size, alignment)


def decide(op: str, call: GatedCall, arch: str) -> Spec | Decline:
    """The spec does not depend on layouts, so the backward's spec is known at the forward call."""
    if call.dtype not in ITEM_SIZES:
        return Decline(f"{op} serves {', '.join(ITEM_SIZES)}, not {call.dtype}")
    if call.activation not in ACTIVATIONS:
        return Decline(f"the activation must be one of {', '.join(ACTIVATIONS)}")
    layouts = call.gate_strides, call.up_strides, call.grad_strides
    if problem := strided.malformed(call.shape, layouts):
        return Decline(problem)
    if 0 in call.shape:
        return Decline("the tensors are empty")
    if (call.sweep if op == FORWARD else call.backward_sweep) is None:
        return Decline(strided.OUT_OF_REACH)
    return Spec.of(op, call.dtype, arch, activation=call.activation)


def grid(op: str, arch: str) -> Iterator[Spec]:
    for dtype in ITEM_SIZES:
        yield from (Spec.of(op, dtype, arch, activation=each) for each in ACTIVATIONS)


@described(
    bytes=Meaning("the gate", "byte"),
    item_size=wording.ITEM_SIZE,
    by_vectors=Meaning("the input", true="readable 16 bytes at a time"),
    training=wording.TRAINING,
)
def features(call: GatedCall) -> Features:
    return {
        "bytes": math.prod(call.shape) * ITEM_SIZES[call.dtype],
        "item_size": ITEM_SIZES[call.dtype],
        "by_vectors": bool(call.sweep and call.sweep.by_vectors),
        "training": call.gradients,
    }
