"""The gated norm without a GPU: its fallback, its errors, its policy, and that it compiles."""

import itertools

import gated_norm_cases as cases
import pytest
import torch
from gated_norm_cases import Form, arguments

from dsl_kernels.ops.gated_rms_norm import formula
from dsl_kernels.ops.gated_rms_norm.binding import gated_rms_norm
from dsl_kernels.policy import gated_rms_norm as policy
from dsl_kernels.policy.gated_rms_norm import GatedNormCall
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.rows.arguments import PERSISTENT_DEPTH
from dsl_kernels.runtime.resolving.prewarm import prewarm


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("gate_first", [False, True])
def test_the_fallback_and_its_gradients_follow_the_definition(gate_first, groups):
    form = Form(torch.float64, gate_first)
    given = arguments(form, "transposed", (2, 5, 12), device="cpu")
    grad = torch.randn_like(given[0])
    exact = cases.both_passes(cases.definition, form, groups, grad, *given)
    torch.testing.assert_close(cases.both_passes(gated_rms_norm, form, groups, grad, *given), exact)
    found = formula.gradients(grad, *given, 1e-3, groups, gate_first, "xgw")
    torch.testing.assert_close(found, exact[1:])


def test_the_fallback_does_not_overflow_float16():
    x = torch.full((2, 8), 1000, dtype=torch.float16)
    out = gated_rms_norm(x, x, x.new_ones(8), gate_first=True)
    assert torch.equal(out, torch.ones_like(x))


def test_arguments_that_mean_nothing_are_refused():
    x, weight = torch.ones(2, 6), torch.ones(6)
    with pytest.raises(ValueError, match=r"one shape.*\[\[2, 6\], \[6\], \[6\]\]"):
        gated_rms_norm(x, weight, weight)
    with pytest.raises(ValueError, match="4 groups do not divide"):
        gated_rms_norm(x, x, weight, groups=4)
    with pytest.raises(TypeError, match="floating-point tensors"):
        gated_rms_norm(x, None, weight)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (GatedNormCall((4, 8), gate_dtype="float64"), "not float64"),
        (GatedNormCall((0, 8)), "empty"),
        (GatedNormCall((4, 8), groups=3), "must divide"),
        (GatedNormCall((4, 2**18), groups=2), "up to 65,536 elements"),
        (GatedNormCall((2**30, 8), groups=4), "groups"),
    ],
)
def test_a_decline_says_why(call, reason):
    assert reason in policy.decide(policy.FORWARD, call, "sm_90a").reason


@pytest.mark.parametrize(
    ("arch", "gpu"), [("sm_90a", Gpu(132, 227 << 10)), ("sm_86", Gpu(82, 99 << 10))]
)
def test_plans_fit_the_card_and_give_each_group_its_clusters(arch, gpu):
    sizes = [1, 77, 8192], [1, 7, 128, 4096, 5120, 65536], [1, 8, 200], [None, "float32"]
    for rows, n, groups, wide in itertools.product(*sizes):
        call = GatedNormCall((rows, n * groups), "bfloat16", groups, False, wide, wide, wide)
        if isinstance(policy.decide(policy.FORWARD, call, arch), policy.Decline):
            continue
        forward, backward = policy.forward_plan(call, gpu, arch), policy.backward_plan(call, gpu)
        for plan in forward, backward:
            assert plan.shared_bytes + 2048 <= gpu.shared_bytes
            assert plan.grid > 0 == (plan.grid >> plan.block_bits) % groups
        teams = (forward.grid >> forward.block_bits) * (forward.threads >> forward.lane_bits)
        assert teams >= rows * groups
        assert backward.depth <= PERSISTENT_DEPTH
        assert 8 * backward.depth << backward.lane_bits + backward.block_bits >= n


def test_both_kernels_compile_for_the_oldest_arch():
    ops = policy.FORWARD, policy.BACKWARD
    specs = [policy.decide(op, GatedNormCall((4, 8)), "sm_80") for op in ops]
    assert [outcome.error for outcome in prewarm(specs)] == [None, None]
