"""The arguments that the convolution's kernels take. They import this, so it holds no tuning."""

from __future__ import annotations

from typing import NamedTuple

from dsl_kernels.policy.sizes import Wide

THREADS = 128
MOST_WIDTH = 4
CHANNELS, TILE = 4, 4
"""The channels and the tokens that a thread takes at once, with the channels last."""


class Operand(NamedTuple):
    """A tensor of `[batch, channels, length]`. Strides count elements."""

    address: Wide
    batch_stride: Wide
    channel_stride: Wide
    token_stride: Wide


class Parameters(NamedTuple):
    """The addresses of a weight and a bias, or of their gradients. An absent one is at 0."""

    weight: Wide
    bias: Wide


class Plan(NamedTuple):
    """How a launch cuts each row of the batch into `spans` spans of `span` tokens."""

    batch: int
    channels: int
    length: int
    span: int
    spans: int
    lane_bits: int
    """With the length last, `1 << lane_bits` lanes share one channel of a span."""
    threads: int


class Call(NamedTuple):
    x: Operand
    out: Operand
    """The result, or in a backward the gradient of x."""
    parameters: Parameters
    seq_idx: Wide
    plan: Plan


class BackwardCall(NamedTuple):
    grad: Operand
    parts: Parameters
    """Each span's part of the gradients, in float32."""
    gradients: Parameters


class Update(NamedTuple):
    x: Operand
    state: Wide
    out: Wide
    parameters: Parameters
    batch: int
    channels: int
