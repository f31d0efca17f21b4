"""What the rotary kernel takes. Strides count elements."""

from typing import NamedTuple

from dsl_kernels.policy.sizes import Wide

HEADS_PER_THREAD = 4


class Steps(NamedTuple):
    """A tensor's strides, once its dimensions are taken as batch, position and head."""

    batch: Wide
    position: Wide
    head: Wide


class Operand(NamedTuple):
    """The layout of q or k. `heads` is 0 if the tensor is absent."""

    heads: int
    source: Steps
    result: Steps


class Problem(NamedTuple):
    threads: int
    positions: int
    width: int
    """The size of a head."""
    rotated: int
    """How many of a head's first elements are rotated."""
    q: Operand
    k: Operand
    cos: Steps
    sin: Steps
