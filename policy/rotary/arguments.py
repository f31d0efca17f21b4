"""What the rotary kernel takes. HeadStrides count elements."""

from typing import NamedTuple

from dsl_kernels.policy.sizes import Wide

HEADS_PER_THREAD = 4


class HeadStrides(NamedTuple):
    """A tensor's strides, once its dimensions are taken as batch, position and head."""

    batch: Wide
    position: Wide
    head: Wide


class Operand(NamedTuple):
    """The layout of q or k. `heads` is 0 if the tensor is absent."""

    heads: int
    source: HeadStrides
    result: HeadStrides


class Problem(NamedTuple):
    threads: int
    positions: int
    width: int
    """The size of a head."""
    rotated: int
    """How many of a head's first elements are rotated."""
    q: Operand
    k: Operand
    cos: HeadStrides
    sin: HeadStrides
