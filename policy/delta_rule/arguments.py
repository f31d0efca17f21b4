"""What the gated delta rule's kernels take. Strides count elements."""

from typing import NamedTuple

from dsl_kernels.policy.sizes import Wide

CHUNK = 64
"""The tokens that one turn of a scan takes."""
STRIP = 64
"""The value columns whose state one warpgroup holds."""
MOST_STRIPS = 2
"""How many warpgroups can share a block's keys and queries."""
STEP_COLUMNS = 32
"""The value columns that one block of a decoding step takes."""
FACTORS = 3 * CHUNK + 4
"""The floats that describe a chunk's gates: three for each token, its decay, and padding."""


class Rows(NamedTuple):
    """A tensor of [batch, length, heads, size], whose last dimension is contiguous."""

    address: Wide
    batch_stride: Wide
    token_stride: Wide
    head_stride: Wide


class Problem(NamedTuple):
    batch: int
    length: int
    key_heads: int
    heads: int
    key_size: int
    value_size: int
    sequences: int
    slots: int
    """How many chunks the scratch memory has room for, for each head."""
    offsets: Wide
    """`cu_seqlens`, or 0 if each row of the batch is one sequence."""
    offset_words: int
    """The 32-bit words from one offset to the next."""
    values_first: int
    """Whether a state is [value size, key size] in memory."""


class Vectors(NamedTuple):
    q: Rows
    k: Rows
    v: Rows


class Numbers(NamedTuple):
    """A contiguous tensor of float32, or else of the vectors' dtype."""

    address: Wide
    is_float32: int


class Gating(NamedTuple):
    g: Numbers
    """Only a step takes any but float32."""
    beta: Numbers
    normalises: int
    scale: float
    erasure: float
    """How much of what the state knows of a key is taken from its value: 1, or 0 in Mamba-2."""


class Rates(NamedTuple):
    """One number for each head. Unless the addresses are 0, a step's g and beta are logits."""

    a_log: Numbers
    dt_bias: Numbers


class States(NamedTuple):
    """Where a scan's state comes from and goes to. An absent one's address is 0."""

    first: Wide
    last: Wide


class Prepared(NamedTuple):
    """Scratch memory, for each slot and head."""

    matrices: Wide
    """T and P side by side, as [CHUNK, 2 * CHUNK]."""
    factors: Wide


class Call(NamedTuple):
    problem: Problem
    vectors: Vectors
    gating: Gating
    states: States
    out: Rows
    prepared: Prepared
    strips: int
    """How many strips a block of the scan takes."""
    copies: Vectors
    makes_copies: int = 0
    """Whether the forward writes q, k and v to `copies`, for its backward."""
    snapshots: Wide = 0
    """For a backward: the state that each chunk is given, transposed and in 16 bits."""


class StepCall(NamedTuple):
    problem: Problem
    vectors: Vectors
    gating: Gating
    rates: Rates
    states: States
    out: Rows


class BackwardCall(NamedTuple):
    replay: Call
    """The forward's call, whose `out` gets Z."""
    reverse: Call
    """The same, with the gradients of o and v as `v` and `out`, and those of the states."""
    grad_q: Wide
    """Like `grad_k`, it has a row for each value head."""
    grad_k: Wide
    grad_g: Wide
    grad_beta: Wide
