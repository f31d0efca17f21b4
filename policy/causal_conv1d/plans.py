"""Chooses how many tokens a thread, or a team of lanes, takes.

A plan is a run-time argument, so changing one recompiles no kernel.
"""

from __future__ import annotations

from dsl_kernels.policy.causal_conv1d.arguments import TILE, Plan
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.sizes import ceil_div, round_up

Shape = tuple[int, int, int]

_RESIDENT_THREADS = 512
"""About how many threads a multiprocessor holds. Spans are shortened until there are that many."""
_MOST_TOKENS = {False: 29, True: 250}
"""A thread's longest span, by whether it is in a backward, where each span leaves partial sums."""
_MOST_VECTORS = {False: 4, True: 8}
"""The same for the vectors that a lane takes, with the length last."""


def channels_last(shape: Shape, width: int, vector: int, is_backward: bool, gpu: Gpu) -> Plan:
    """A thread takes `vector` channels of a span. With its margins, a span is whole tiles."""
    batch, channels, length = shape
    columns, margins = batch * (channels // vector), (width - 1) * (2 if is_backward else 1)
    resident = gpu.multiprocessors * _RESIDENT_THREADS
    # The spans fill whole waves, since a few threads left over would take a wave's time.
    waves = ceil_div(columns * ceil_div(length, _MOST_TOKENS[is_backward]), resident)
    wanted = max(ceil_div(length, waves * resident // columns), 2 * margins)
    span = round_up(wanted + margins, TILE) - margins
    spans = ceil_div(length, span)
    return Plan(*shape, span, spans, 0, columns * spans)


def length_last(shape: Shape, vector: int, is_backward: bool, gpu: Gpu) -> Plan:
    """A team takes one channel of a span, in vectors of `vector` tokens."""
    batch, channels, length = shape
    # A row's first vector starts at an aligned address, which may lie before the row.
    vectors = ceil_div(length + (vector - 1 if length % vector else 0), vector)
    filling = ceil_div(batch * channels * vectors, gpu.multiprocessors * _RESIDENT_THREADS)
    each = min(filling, _MOST_VECTORS[is_backward])
    lane_bits = min((ceil_div(vectors, each) - 1).bit_length(), 5)
    spans = ceil_div(vectors, each << lane_bits)
    span = round_up(ceil_div(vectors, spans), 1 << lane_bits) * vector
    return Plan(*shape, span, spans, lane_bits, batch * channels * spans << lane_bits)
