"""Chooses how many tokens a thread, or a team of lanes, takes.

Short spans are fastest, since their blocks then move through memory in order. But each span reads
margins, and where the parameters learn it also leaves partial sums. A plan is a run-time argument,
so changing one recompiles no kernel.
"""

from __future__ import annotations

from typing import Literal

from dsl_kernels.policy.causal_conv1d.arguments import CHANNELS, TILE, Plan
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.sizes import ceil_div, round_up

Shape = tuple[int, int, int]
Pass = Literal["forward", "frozen", "learning"]
"""The last two are backwards, without and with the parameters' gradients."""

_RESIDENT_THREADS = 512
"""About how many threads a multiprocessor holds. Spans are shortened until there are that many."""
_MOST_BUSY_THREADS = 1 << 29
"""With the lanes that whole teams add, the threads then stay below 2**31."""
_MOST_TOKENS = {"forward": (13, 29), "frozen": (18, 58), "learning": (250, 250)}
"""A thread's longest span with the channels last, without and with packing."""
_MOST_VECTORS = {"forward": (2, 4), "frozen": (4, 8), "learning": (4, 8)}
"""The most vectors that a lane takes with the length last, likewise."""


def channels_last(shape: Shape, width: int, kind: Pass, packed: bool, gpu: Gpu) -> Plan:
    """A thread takes a few channels of a span. With its margins, a span is whole tiles."""
    batch, channels, length = shape
    columns, margins = batch * (channels // CHANNELS), (width - 1) * (1 if kind == "forward" else 2)
    resident = gpu.multiprocessors * _RESIDENT_THREADS
    # The spans fill whole waves, since a few threads left over would take a wave's time.
    waves = ceil_div(columns * ceil_div(length, _MOST_TOKENS[kind][packed]), resident)
    wanted = max(ceil_div(length, waves * resident // columns), 2 * margins)
    span = round_up(wanted + margins, TILE) - margins
    spans = ceil_div(length, span)
    return Plan(*shape, span, spans, 0, columns * spans)


def length_last(shape: Shape, vector: int, kind: Pass, packed: bool, gpu: Gpu) -> Plan:
    """A team takes one channel of a span, in vectors of `vector` tokens."""
    batch, channels, length = shape
    # A row's first vector starts at an aligned address, which may lie before the row.
    vectors = ceil_div(length + (vector - 1 if length % vector else 0), vector)
    total = batch * channels * vectors
    filling = ceil_div(total, gpu.multiprocessors * _RESIDENT_THREADS)
    each = max(min(filling, _MOST_VECTORS[kind][packed]), ceil_div(total, _MOST_BUSY_THREADS))
    lane_bits = min((ceil_div(vectors, each) - 1).bit_length(), 5)
    spans = ceil_div(vectors, each << lane_bits)
    span = round_up(ceil_div(vectors, spans), 1 << lane_bits) * vector
    return Plan(*shape, span, spans, lane_bits, batch * channels * spans << lane_bits)
