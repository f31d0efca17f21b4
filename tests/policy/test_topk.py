import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsl_kernels.policy import Decline, Spec, topk
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.strided_rows import layout_of
from dsl_kernels.policy.topk import TopKCall
from dsl_kernels.policy.topk import plan as topk_plan

ARCH = "sm_90a"
GRID = set(topk.grid(ARCH))
seeded = settings(max_examples=400, deadline=None, derandomize=True, database=None)


def spread(most_bits):
    return st.integers(0, most_bits).flatmap(lambda bits: st.integers(1, 1 << bits))


@st.composite
def calls(draw):
    n = draw(spread(27))
    dtype = draw(st.sampled_from(list(topk.ITEM_SIZES)))
    return TopKCall((draw(spread(20)), n), min(draw(spread(12)), n), dtype, -1, draw(st.booleans()))


@seeded
@given(calls())
def test_every_plain_call_gets_a_spec_of_the_grid_whatever_its_rows(call):
    spec = topk.decide(call, ARCH)
    one_row = topk.decide(TopKCall(call.shape[1:], call.k, call.dtype, 0, call.largest), ARCH)
    assert spec in GRID and one_row == spec
    rung = dict(spec.rung)
    if rung["family"] == "team":
        assert call.k <= rung["lanes"] and call.shape[1] <= rung["lanes"] * rung["per_lane"]


@pytest.mark.parametrize(
    ("n", "k", "family"),
    [
        (2048, 24, "team"),
        (512, 32, "team"),
        (513, 25, "block"),
        (2049, 1, "block"),
        (64, 33, "block"),
    ],
)
def test_families(n, k, family):
    assert dict(topk.decide(TopKCall((8, n), k), ARCH).rung)["family"] == family


@pytest.mark.parametrize("k", [1, 8, 16, 64, 4096])
def test_a_sweep_of_n_needs_few_kernels(k):
    sizes = [*range(1, 4200), *range(4200, 262_145, 997)]
    answers = {topk.decide(TopKCall((8, n), k), ARCH) for n in sizes}
    assert 1 <= sum(isinstance(answer, Spec) for answer in answers) <= 10


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (TopKCall((4, 8), 2, "float64"), "not float64"),
        (TopKCall((4, 8), 0), "k is 0"),
        (TopKCall((0, 8), 2), "empty"),
        (TopKCall((), 1), "scalar"),
        (TopKCall((4, 8), 9), "larger than the dimension"),
        (TopKCall((4, 8), 2, dim=2), "dim is out of range"),
        (TopKCall((4, 8), 2, strides=(1,)), "differ in length"),
        (TopKCall((4, 8), 2, strides=(-8, 1)), "negative"),
        (TopKCall((8000, 1 << 28), 4097, dim=0), "apart"),
        (TopKCall((1, 1 << 28), 4), "elements"),
        (TopKCall((4, 800), 8, deterministic=True), "deterministic"),
        (TopKCall((4, 800), 64, sorted=False, deterministic=True), "deterministic"),
        (TopKCall((2,) * 6, 1, strides=(243, 81, 27, 9, 3, 1)), "contiguous"),
    ],
)
def test_reasons(call, words):
    answer = topk.decide(call, ARCH)
    assert isinstance(answer, Decline) and words in answer.reason


@seeded
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 9)), min_size=1, max_size=5), st.data())
def test_a_layout_finds_every_row(dimensions, data):
    shape, strides = zip(*dimensions, strict=True)
    dim = data.draw(st.integers(0, len(shape) - 1))
    layout = layout_of(shape, strides, dim, 1)
    firsts = itertools.product(*(range(1 if i == dim else n) for i, n in enumerate(shape)))
    expected = [sum(map(math.prod, zip(index, strides, strict=True))) for index in firsts]

    def offset(row):
        row, a = divmod(row, layout.size0)
        row, b = divmod(row, layout.size1)
        d, c = divmod(row, layout.size2)
        return a * layout.stride0 + b * layout.stride1 + c * layout.stride2 + d * layout.stride3

    assert [offset(row) for row in range(layout.rows)] == expected


@seeded
@given(calls(), st.sampled_from([Gpu(132, 232448), Gpu(108, 166912), Gpu(84, 101376)]))
def test_a_plan_fits_the_device_and_the_scratch_limit(call, gpu):
    if call.k <= 32 and call.shape[1] <= 512:
        return
    layout, size = call.layout(), topk.ITEM_SIZES[call.dtype]
    plan = topk_plan.plan(layout, size, gpu)
    assert plan.shared_bytes <= gpu.shared_bytes and plan.splits < 1 << 16
    assert plan.threads in (32, 64, 128, 256, 512, 1024)
    assert min(plan.room, plan.group_room) >= call.k
    assert 1 << plan.group_bits <= 32 * topk_plan.LOADS
    assert layout.rows * plan.scratch_pitch <= max(layout.rows * layout.n * size // 10, 4 << 20)
