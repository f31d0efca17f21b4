"""The policies and plans of sort, the order statistics, cumsum and scatter."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dsl_kernels.policy import Decline, cumsum, scatter, selection, sort
from dsl_kernels.policy.cumsum import CumsumCall
from dsl_kernels.policy.cumsum import arguments as scan
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.histogram import BINS_PER_THREAD
from dsl_kernels.policy.scatter import ScatterCall
from dsl_kernels.policy.scatter import plans as scatter_plans
from dsl_kernels.policy.scatter.arguments import THREADS, Slices
from dsl_kernels.policy.selection import SelectCall
from dsl_kernels.policy.selection import plans as selection_plans
from dsl_kernels.policy.sort import SortCall, arguments
from dsl_kernels.policy.sort import plans as sort_plans
from dsl_kernels.policy.strided_rows import layout_of
from dsl_kernels.policy.topk.large_plan import large_plan

ARCH = "sm_90a"
LEAST_SHARED_BYTES = 99 << 10
GPUS = st.sampled_from([Gpu(132, 227 << 10), Gpu(8, LEAST_SHARED_BYTES), Gpu(1, 99 << 10)])
SIZES = st.integers(0, 27).flatmap(lambda bits: st.integers(1 << bits, 2 << bits))
ITEM_SIZES = st.sampled_from([2, 4, 8])
quick = settings(derandomize=True, deadline=None, max_examples=300)


def assert_covers(count, size, n):
    """Every element is in a chunk, and no chunk is empty."""
    assert (count - 1) * size < n <= count * size < 2**31


def assert_fit(starts, sizes, end):
    """The parts of a buffer are aligned for vectors, and none reaches into the next."""
    for start, size, limit in zip(starts, sizes, [*starts[1:], end], strict=True):
        assert start % 16 == 0 and start + size <= limit


@quick
@given(SIZES, SIZES, ITEM_SIZES, GPUS)
def test_a_sorts_plan_holds_the_row(rows, n, item_size, gpu):
    match sort_plans.family(n, item_size):
        case "network":
            lanes = 1 << sort_plans.for_network(n, False).lane_bits
            assert lanes <= 32 and n <= lanes * arguments.NETWORK_ITEMS <= 256
        case "block":
            threads = sort_plans.for_block(n, False).threads
            assert threads % 32 == 0 and n <= threads * arguments.BLOCK_ITEMS <= 1 << 16
            assert arguments.block_bytes(threads, item_size) <= LEAST_SHARED_BYTES
        case _:
            plan = sort_plans.for_passes(rows, n, item_size, gpu, descending=False, is_float=True)
            count, size = plan.chunks
            assert_covers(count, size, n)
            assert size % arguments.TILE == 0 and rows * count < 2**31
            assert arguments.tile_bytes(item_size) <= LEAST_SHARED_BYTES
            starts = 0, plan.indices_offset, plan.counts_offset, plan.masks_offset
            sizes = n * item_size, 4 * n, 4 * arguments.RADIX * count, 4 * count
            assert_fit(starts, sizes, plan.scratch_pitch)
            assert plan.scratch_pitch <= n * (item_size + 5)


@quick
@given(SIZES, SIZES, ITEM_SIZES, GPUS)
def test_a_selections_rounds_settle_every_bit(rows, n, item_size, gpu):
    plan = selection_plans.plan(0, 1, rows, n, item_size, gpu)
    assert plan.threads in (32, 64, 128, 256, 512)
    assert (plan.threads * BINS_PER_THREAD) ** plan.rounds >= 1 << 8 * item_size
    if plan.chunks:
        assert_covers(plan.chunks, plan.chunk_size, n)
    assert 4 * selection_plans.scratch_words(rows, plan) <= min(rows * n * item_size / 5, 7 << 20)


@quick
@given(SIZES, SIZES, SIZES, st.sampled_from([2, 4]), GPUS)
def test_the_scratch_of_a_large_top_k(rows, more, k, item_size, gpu):
    k = min(k + 4096, 1 << 26)
    n = min(k + more, 1 << 27)
    plan, size = large_plan(layout_of((rows, n), (n, 1), 1, k), item_size, gpu)
    starts = 0, plan.indices_offset, plan.windows_offset, plan.counts_offset, plan.shared_offset
    shared = max(4 * selection_plans.scratch_words(1, plan.selection), plan.sort.scratch_pitch)
    each_row = k * item_size, 4 * k, 8, 4 * arguments.RADIX * plan.partition.per_row, shared
    assert_fit(starts, [rows * each for each in each_row], size)
    assert_covers(plan.partition.per_row, plan.partition.size, n)


@quick
@given(st.tuples(SIZES, SIZES), st.integers(0, 1), st.sampled_from(cumsum.DTYPE_PAIRS), GPUS)
def test_a_cumsums_plan_covers_every_row(shape, dim, dtypes, gpu):
    call = CumsumCall(shape, dtypes[0], dim, dtypes[1])
    if isinstance(cumsum.decide("cumsum", call, ARCH), Decline):
        return
    plan, run = cumsum.plan(call, gpu), 16 // max(map(cumsum.ITEM_SIZES.get, dtypes))
    assert plan.column_bits <= 5 and 1 << plan.column_bits + plan.slice_bits <= scan.THREADS
    assert_covers(plan.row_blocks, scan.THREADS >> plan.slice_bits, shape[1 - dim])
    assert_covers(plan.chunks, plan.chunk_size, shape[dim])
    assert plan.chunk_size % (scan.RUNS * run << plan.slice_bits) == 0


@quick
@given(SIZES, SIZES, SIZES, st.booleans(), GPUS)
def test_a_scatters_scratch_and_grids(slices, width, count, in_place, gpu):
    call = ScatterCall((slices, width), count)
    if isinstance(scatter.decide("index_add", call, ARCH), Decline):
        return
    (_, _, plan, _, sorting), size = scatter_plans.constants(call, gpu, in_place=in_place)
    *by_level, above = (count >> (i + 1) * plan.piece_bits for i in range(plan.levels + 1))
    assert all(by_level) and not above
    pieces = sum(by_level)
    sizes = 4 * pieces * width, 8 * count, 4 * count, 4 * count, 16 * plan.items
    assert_fit([0, *plan[5:]], [*sizes, getattr(sorting, "scratch_pitch", 0)], size)
    assert max(pieces, plan.item_stride) * width + THREADS < 2**31
    assert slices < 256 ** getattr(sorting, "digits", 4)


@quick
@given(st.data(), st.lists(st.integers(2, 4), min_size=1, max_size=4))
def test_a_sorts_results_have_stocks_strides(data, shape):
    x = torch.empty(shape).permute(data.draw(st.permutations(range(len(shape)))))
    x = x[..., :: data.draw(st.integers(1, 2))]
    if data.draw(st.booleans()):
        x = x.narrow(data.draw(st.integers(0, x.ndim - 1)), 0, 1).expand_as(x)
    ours = SortCall(tuple(x.shape), strides=None if x.is_contiguous() else x.stride())
    pairs = zip(x.shape, ours.result_strides(), x.sort().values.stride(), strict=True)
    assert all(size == 1 or stride == stock for size, stride, stock in pairs)


@pytest.mark.parametrize(
    ("shape", "strides", "axis", "expected"),
    [
        ((5,), (3,), 0, Slices(0, 3)),
        ((2, 3, 5, 4), None, 2, Slices(20, 4)),
        ((5, 1), (7, 99), 0, Slices(0, 7)),
        ((5, 4), (1, 5), 0, None),
        ((5, 4), (1, 0), 0, None),
        ((2, 3, 5), (5, 10, 1), 2, None),
    ],
)
def test_a_tensor_as_slices(shape, strides, axis, expected):
    assert scatter.slices_of(shape, strides, axis) == expected


@pytest.mark.parametrize(
    ("policy", "op", "call", "reason"),
    [
        (sort, "sort", SortCall((4, 4), "float64"), "not float64"),
        (sort, "sort", SortCall((4, 0)), "empty"),
        (sort, "sort", SortCall((4, 4), dim=2), "out of range"),
        (sort, "sort", SortCall((4, 4), strides=(1,)), "differ in length"),
        (sort, "sort", SortCall((2**28 + 1,)), "rows of up to"),
        (sort, "sort", SortCall((2, 2**28), dim=0), "apart"),
        (selection, "median", SelectCall((1,) * 24 + (4,)), "more than 24 dimensions"),
        (selection, "kthvalue", SelectCall((4, 4), k=0), "k is out of range"),
        (selection, "kthvalue", SelectCall((4, 4), k=5), "k is out of range"),
        (selection, "median", SelectCall((4, 4), dim=None, strides=(8, 1)), "merge into one"),
        (selection, "median", SelectCall((4, 4), deterministic=True), "deterministic"),
        (cumsum, "cumsum", CumsumCall((4, 4), "float32", out_dtype="int64"), "float32 in int64"),
        (cumsum, "cumsum", CumsumCall(()), "scalar"),
        (scatter, "index_add", ScatterCall((4, 4), 0), "no indices"),
        (scatter, "index_add", ScatterCall((4, 4), 2, "int64"), "serves float32"),
        (scatter, "index_add", ScatterCall((4, 4), 2, alpha=math.inf), "not finite"),
        (scatter, "index_add", ScatterCall((2**20, 2**13), 2), "serves up to"),
        (scatter, "index_add", ScatterCall((4, 4), 2, source_strides=(1, 2)), "must be dense"),
    ],
)
def test_what_is_declined(policy, op, call, reason):
    assert reason in policy.decide(op, call, ARCH).reason
