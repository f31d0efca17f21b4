"""How a scatter is launched. It uses only integers, so that the native hook can repeat it."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.scatter import ScatterCall, slices_of, sort_family
from dsl_kernels.policy.scatter.arguments import SEGMENT_WORDS, Indices, Problem, ScatterPlan
from dsl_kernels.policy.sizes import ceil_div, round_up
from dsl_kernels.policy.sort import plans as sorting
from dsl_kernels.policy.sort.arguments import DIGIT_BITS, BlockPlan, PassesPlan
from dsl_kernels.policy.strided_rows import Layout

_ITEMS_PER_THREAD = 8
_MANY_ELEMENTS, _MOST_THREADS = 1 << 24, 1 << 30


class Constants(NamedTuple):
    """The kernel's arguments that follow its addresses."""

    indices: Indices
    problem: Problem
    plan: ScatterPlan
    sort_layout: Layout
    sort_plan: BlockPlan | PassesPlan


def constants(call: ScatterCall, gpu: Gpu, *, in_place: bool) -> tuple[Constants, int]:
    """The kernel's constant arguments, and the bytes of scratch that the launch needs."""
    count = call.count
    sort_plan, sort_bytes = _sort(call, gpu)
    by_position = in_place and count < call.slices
    items = count if by_position else call.slices
    columns = call.batches * call.width
    # Small pieces shorten each thread's chain of loads, and large ones take less scratch.
    piece_bits = 6 if columns >= 1024 else 5
    levels = (count.bit_length() - 1) // piece_bits
    piece_bytes = count // ((1 << piece_bits) - 1) * columns * 4
    # A thread takes several items if there are many and most have hardly any terms, or if thread
    # numbers would otherwise overflow.
    takes_several = items * columns > (_MANY_ELEMENTS if count <= items else _MOST_THREADS)
    item_stride = ceil_div(items, _ITEMS_PER_THREAD) if takes_several else items
    sizes = piece_bytes, 8 * count, 4 * count, 4 * count, 4 * SEGMENT_WORDS * items, sort_bytes
    *offsets, size = itertools.accumulate(round_up(each, 16) for each in sizes)

    plan = ScatterPlan(items, item_stride, int(by_position), piece_bits, levels, *offsets)
    keys = Layout(1, count, count, 1, 1, 1, 1, 1, 0, 0, 0, 0)
    return Constants(_indices(call), _problem(call, in_place), plan, keys, sort_plan), size


def _sort(call: ScatterCall, gpu: Gpu) -> tuple[BlockPlan | PassesPlan, int]:
    if sort_family(call) == "block":
        return sorting.for_block(call.count, descending=False), 0
    passes = sorting.for_passes(1, call.count, 4, gpu, descending=False, is_float=False)
    # No key exceeds the number of slices, so higher digits need no radix pass.
    digits = ceil_div(call.slices.bit_length(), DIGIT_BITS)
    return passes._replace(digits=digits, skips=0), passes.scratch_pitch


def _indices(call: ScatterCall) -> Indices:
    """In deterministic mode stock goes through `index_put_`, which takes negative indices."""
    is_wide = call.index_dtype == "int64"
    return Indices(call.index_step, int(is_wide), call.padding_idx, int(call.deterministic))


def _problem(call: ScatterCall, in_place: bool) -> Problem:
    base = slices_of(call.shape, call.strides, call.axis)
    source = slices_of(call.source_shape, call.source_strides, call.axis)
    out = base if in_place else slices_of(call.shape, None, call.axis)
    assert base and source and out
    sizes = call.count, call.slices, call.batches, call.width
    return Problem(*sizes, base, source, out, call.alpha, int(call.scale_grad_by_freq))
