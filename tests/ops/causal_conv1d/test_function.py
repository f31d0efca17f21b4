"""The convolution without a GPU: its fallback, its errors, its policy, and that it compiles."""

import itertools

import conv_cases as cases
import pytest
import torch
from conv_cases import Form, arguments

from dsl_kernels.ops.causal_conv1d import formula
from dsl_kernels.ops.causal_conv1d.function import causal_conv1d, causal_conv1d_update
from dsl_kernels.policy import causal_conv1d as policy
from dsl_kernels.policy.causal_conv1d import LAYOUTS, ConvCall, UpdateCall
from dsl_kernels.policy.causal_conv1d.arguments import THREADS, TILE
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.runtime.resolving.prewarm import prewarm


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_the_fallback_and_its_gradients_follow_the_definition(activation, packed):
    for width, length in itertools.product([1, 2, 4, 5], [1, 3, 12]):
        form = Form(torch.float64, width, activation, packed)
        given = arguments(form, "channels last", (2, 3, length), device="cpu")
        grad = torch.randn_like(given[0])
        exact = cases.both_passes(cases.definition, activation, grad, *given)
        torch.testing.assert_close(
            cases.both_passes(causal_conv1d, activation, grad, *given), exact
        )
        found = formula.gradients(grad, *given, bool(activation), "xwb")
        torch.testing.assert_close(found, exact[1:])


@torch.no_grad()
@pytest.mark.parametrize("kept", [3, 4, 6])
def test_the_fallbacks_steps_agree_with_one_pass(kept):
    x, weight, bias, _ = arguments(Form(torch.float64), "length last", (2, 5, 9), device="cpu")
    state = x.new_zeros(2, 5, kept)
    steps = [
        causal_conv1d_update(each, state, weight, bias, "silu") for each in x.split([1, 7, 1], 2)
    ]
    torch.testing.assert_close(torch.cat(steps, 2), cases.definition(x, weight, bias, "silu"))
    assert torch.equal(state, x[..., -kept:])


@pytest.mark.parametrize("shape", [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
def test_an_empty_input_gives_an_empty_result(shape):
    assert causal_conv1d(torch.ones(shape), torch.ones(shape[1], 4)).shape == shape


def test_arguments_that_mean_nothing_are_refused():
    x, weight = torch.ones(2, 3, 5), torch.ones(3, 4)
    with pytest.raises(ValueError, match=r"weight must be \[channels, width\].*\[3, 1, 4\]"):
        causal_conv1d(x, weight[:, None])
    with pytest.raises(ValueError, match="bias must be"):
        causal_conv1d(x, weight, torch.ones(1))
    with pytest.raises(ValueError, match="seq_idx must be"):
        causal_conv1d(x, weight, seq_idx=torch.zeros(5, dtype=torch.int32))
    with pytest.raises(TypeError, match="seq_idx must hold integers"):
        causal_conv1d(x, weight, seq_idx=torch.zeros(2, 5))
    with pytest.raises(ValueError, match="not 'relu'"):
        causal_conv1d(x, weight, None, "relu")
    with pytest.raises(ValueError, match="at least width - 1"):
        causal_conv1d_update(x[..., 0], torch.ones(2, 3, 2), weight)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (ConvCall(1, 8, 8, "float64"), "not float64"),
        (ConvCall(1, 8, 8, width=5), "from 2 to 4"),
        (ConvCall(1, 8, 0), "empty"),
        (ConvCall(1, 12, 8), "multiple of 8"),
        (ConvCall(1, 2**14, 2**21), "elements"),
        (UpdateCall(1, 8, kept=5), "the state must hold"),
    ],
)
def test_a_decline_says_why(call, reason):
    if isinstance(call, UpdateCall):
        assert reason in policy.decide_update(call, "sm_90a").reason
    else:
        assert reason in policy.decide(policy.FORWARD, call, "sm_90a").reason


@pytest.mark.parametrize("op", [policy.FORWARD, policy.BACKWARD])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_spans_cover_each_row_and_threads_fit_32_bits(op, layout):
    sizes = [1, 3, 2**14, 2**15], [8, 8192], [*range(1, 70), 1023, 8192, 2**21 + 1, 2**30]
    for *shape, dtype, gradients in itertools.product(*sizes, ["bfloat16", "float32"], ["x", "w"]):
        call = ConvCall(*shape, dtype, layout=layout, gradients=gradients)
        if isinstance(policy.decide(op, call, "sm_90a"), policy.Decline):
            continue
        plan, vector = policy.plan(op, call, Gpu(132, 227 << 10)), 16 // policy.ITEM_SIZES[dtype]
        lead = vector - 1 if layout == "length_last" and call.length % vector else 0
        assert plan.span * plan.spans >= call.length + lead
        assert plan.threads + THREADS < 2**31
        if layout == "channels_last":
            assert plan.span * (plan.spans - 1) < call.length
            assert (plan.span + (3 if op == policy.FORWARD else 6)) % TILE == 0


def test_each_kernel_compiles_for_the_oldest_arch():
    specs = [policy.decide_update(UpdateCall(1, 8), "sm_80")]
    for op, layout in itertools.product([policy.FORWARD, policy.BACKWARD], LAYOUTS):
        specs.append(policy.decide(op, ConvCall(1, 8, 8, layout=layout, packed=True), "sm_80"))
    assert [outcome.error for outcome in prewarm(specs)] == [None] * 5
