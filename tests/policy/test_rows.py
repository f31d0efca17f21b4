"""The row-wise ops' layouts, plans and policies."""

import itertools
import math
from random import Random

import pytest
import torch

from dsl_kernels.policy import cross_entropy, group_norm, norm, softmax
from dsl_kernels.policy.cross_entropy import CrossEntropyCall
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.group_norm import GroupNormCall
from dsl_kernels.policy.norm import NormCall
from dsl_kernels.policy.rows import arguments, layouts, plans
from dsl_kernels.policy.rows.layouts import Matrix
from dsl_kernels.policy.softmax import SoftmaxCall
from dsl_kernels.policy.spec import Decline

ARCH = "sm_90a"
CARDS = {
    "sm_80": Gpu(108, 163 << 10),
    "sm_89": Gpu(24, 99 << 10),
    "sm_90a": Gpu(132, 227 << 10),
    "sm_120a": Gpu(170, 99 << 10),
}
STATIC_SHARED_BYTES = 2 << 10
each_card = pytest.mark.parametrize(("arch", "gpu"), CARDS.items())


def up_to(rng, most):
    """As likely in one octave as in another, and often next to a power of two."""
    size = 2 ** rng.uniform(0, math.log2(most))
    size = round(size) if rng.random() < 0.5 else 2 ** int(math.log2(size)) + rng.randint(-1, 1)
    return min(max(size, 1), most)


def works(item_sizes, most_n=layouts.MOST_N):
    rng = Random(0)
    for _ in range(1000):
        n = up_to(rng, most_n)
        rows = up_to(rng, min(layouts.MOST_ROWS, (1 << 36) // n))
        yield plans.Work(rows, n, item_sizes, may_lead=rng.random() < 0.5)


def assert_can_launch(plan, work, arch, gpu, *, reduces=True):
    lanes, blocks = 1 << plan.lane_bits, 1 << plan.block_bits
    assert plan.threads % 32 == 0 and lanes <= plan.threads <= arguments.MOST_THREADS
    assert plan.threads % lanes == 0 and (blocks == 1 or lanes == plan.threads)
    assert 0 < plan.grid < 1 << 31 and plan.grid % blocks == 0
    assert plan.threads * plan.depth * work.slot_bytes() <= plan.shared_bytes
    assert plan.shared_bytes + STATIC_SHARED_BYTES <= gpu.shared_bytes
    assert plan.alignment % work.width == 0 and plan.alignment.bit_count() == 1
    columns = work.n + (plan.alignment - 1 if work.may_lead else 0)
    assert plan.depth.bit_count() == 1 or lanes * blocks * plan.depth * work.width >= columns
    assert columns + 2 * lanes * blocks * work.width < 1 << 31
    if reduces and blocks > 1:
        assert arguments.has_clusters(arch) and lanes > 32
        assert blocks <= (arguments.MOST_CLUSTER_BLOCKS if arch == "sm_90a" else 8)


def teams_in(plan):
    return (plan.grid >> plan.block_bits) * (plan.threads >> plan.lane_bits)


@each_card
@pytest.mark.parametrize("item_sizes", [(2,), (4,), (2, 2), (4, 4)])
def test_a_plan_fits_the_card_and_has_a_team_for_each_row(arch, gpu, item_sizes):
    for work in works(item_sizes):
        for plan, reduces in (
            (plans.for_two_passes(work, gpu, arch), True),
            (plans.for_reducing(work, gpu, arch), True),
            (plans.for_mapping(work, gpu), False),
        ):
            assert_can_launch(plan, work, arch, gpu, reduces=reduces)
            assert work.rows <= teams_in(plan) < 1 << 31


@each_card
@pytest.mark.parametrize("sizes", list(itertools.product((2, 4), repeat=3)), ids=str)
def test_a_staying_team_holds_its_whole_row(arch, gpu, sizes):
    x, dy, weight = sizes
    for work in works((x, dy), plans.most_persistent_n(x, arch)):
        work = work._replace(may_lead=False)
        plan = plans.for_staying(work, weight, gpu)
        assert_can_launch(plan, work, arch, gpu)
        assert plan.threads <= arguments.PERSISTENT_THREADS
        assert plan.depth <= arguments.PERSISTENT_DEPTH
        assert (plan.depth << plan.lane_bits + plan.block_bits) * work.width >= work.n
        assert work.rows + 3 * teams_in(plan) < 1 << 31


def test_dense_rows_lead_only_if_some_start_off_the_alignment():
    for work in works((2,)):
        work = work.by_dense_result()
        assert work.may_lead or work.n % work.alignment == 0


def test_located_rows_start_where_the_strides_say():
    rng, located = Random(1), 0
    for _ in range(500):
        sizes = [rng.randint(1, 3) for _ in range(rng.randint(0, 5))]
        strides, step = [], 1
        for size in reversed(sizes):
            strides.insert(0, step := step + (rng.random() < 0.3))
            step *= size
        if (rows := layouts.rows_at(sizes, strides)) is None:
            assert sum(size > 1 for size in sizes) > 3
            continue
        located += 1
        for number, index in enumerate(itertools.product(*map(range, sizes))):
            rest, first = divmod(number, rows.size0)
            third, second = divmod(rest, rows.size1)
            found = first * rows.stride0 + second * rows.stride1 + third * rows.stride2
            assert found == sum(i * stride for i, stride in zip(index, strides, strict=True))
    assert located > 400


def test_shifted_logits_are_rows_but_transposed_ones_are_not():
    matrix = Matrix.along((4, 7, 100), -1)
    assert matrix.locate((800, 100, 1)) == (7, 4, 100, 800, 0)
    assert matrix.locate((700, 1, 7)) is None


@each_card
def test_no_chunk_of_a_channels_last_image_is_empty(arch, gpu):
    rng = Random(2)
    for _ in range(500):
        call = GroupNormCall((up_to(rng, 4096), 8 * up_to(rng, 256), up_to(rng, 1 << 22)), 8)
        images = group_norm.images(call, gpu)
        batch = arguments.IN_FLIGHT * (images.threads // call.vectors)
        assert 0 <= (images.chunks - 1) * batch < call.pixels
        assert call.vectors <= images.threads <= 512 and images.threads % 32 == 0


@pytest.mark.parametrize(
    ("policy", "op", "call", "reason"),
    [
        (softmax, "softmax", SoftmaxCall((4, 8), "float64"), "not float64"),
        (softmax, "softmax", SoftmaxCall((0, 8)), "empty"),
        (softmax, "softmax", SoftmaxCall((4, 8), dim=0), "last dimension"),
        (softmax, "softmax", SoftmaxCall((4, 8), dim=2), "out of range"),
        (softmax, "softmax", SoftmaxCall((1, 1 << 31)), "up to"),
        (softmax, "logsumexp", SoftmaxCall((4, 8), strides=(16, 2)), "stride of 1"),
        (cross_entropy, "cross_entropy", CrossEntropyCall((4, 8, 3)), "stride of 1"),
        (cross_entropy, "cross_entropy", CrossEntropyCall((4, 8), label_smoothing=2), "range"),
        (norm, "layer_norm", NormCall((4, 8), weight_dtype="bfloat16"), "differ in dtype"),
        (norm, "rms_norm", NormCall((4, 8), dims=3), "does not fit"),
        (norm, "rms_norm_backward", NormCall((4, 1 << 20)), "rows may have up to"),
        (norm, "general_rms_norm", NormCall((4, 1 << 20)), "rows may have up to"),
        (group_norm, "group_norm", GroupNormCall((2, 9, 4), 2), "do not divide"),
        (group_norm, group_norm.CHANNELS_LAST, GroupNormCall((2, 6, 4), 2), "16 bytes"),
    ],
)
def test_a_declined_call_is_told_why(policy, op, call, reason):
    answer = policy.decide(op, call, ARCH)
    assert isinstance(answer, Decline) and reason in answer.reason


@pytest.mark.parametrize("dtype", layouts.ITEM_SIZES)
def test_one_kernel_of_the_grid_serves_every_size(dtype):
    for policy, op, call_of in (
        (softmax, "softmax", lambda shape: SoftmaxCall(shape, dtype)),
        (softmax, "logsumexp_backward", lambda shape: SoftmaxCall(shape, dtype)),
        (cross_entropy, "cross_entropy", lambda shape: CrossEntropyCall(shape, dtype)),
        (norm, "layer_norm", lambda shape: NormCall(shape, dtype)),
        (norm, "general_rms_norm", lambda shape: NormCall(shape, dtype, weight_dtype="float32")),
        (group_norm, "group_norm", lambda shape: GroupNormCall(shape, 1, dtype)),
    ):
        shapes = (1, 1), (1 << 24, 5), (4096, 32001)
        (spec,) = {policy.decide(op, call_of(shape), ARCH) for shape in shapes}
        assert spec in policy.grid(op, ARCH)


def test_no_profile_can_tell_a_call_with_gradients_from_one_without():
    shape = 8, 64, 16
    for policy, one, other in (
        (softmax, SoftmaxCall(shape), SoftmaxCall(shape, gradients=True)),
        (cross_entropy, CrossEntropyCall(shape), CrossEntropyCall(shape, gradients=True)),
        (norm, NormCall(shape), NormCall(shape, gradients="xw")),
        (group_norm, GroupNormCall(shape, 2), GroupNormCall(shape, 2, gradients="xwb")),
    ):
        assert policy.features(one) == policy.features(other)


@pytest.mark.parametrize(("gradients", "frozen"), [("x", True), ("xw", False), ("b", False)])
def test_a_profile_can_tell_whether_a_norms_parameters_are_frozen(gradients, frozen):
    assert norm.backward_features(NormCall((8, 64), gradients=gradients))["frozen"] is frozen


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("broadcast", [None, 0, 1, 2])
def test_a_norms_result_is_laid_out_like_that_of_an_elementwise_op(order, broadcast):
    x = torch.empty(2, 3, 4, 8).permute(*order, 3)
    if broadcast is not None:
        x = x.narrow(broadcast, 0, 1).expand_as(x)
    found = norm.result_order(x.stride()[:3]) or (0, 1, 2)
    assert (*found, 3) == x.neg().dim_order()
