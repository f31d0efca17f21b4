"""The fallback and the direct function's options. None of this needs a GPU."""

from dataclasses import replace

import pytest
import torch
from delta_cases import CASES, USUAL, errors, in_float64, leaves, make, passes

from dsl_kernels.ops.delta_rule import formula
from dsl_kernels.ops.delta_rule.benchmarks import ours
from dsl_kernels.ops.delta_rule.function import gated_delta_rule

SMALL = replace(USUAL, length=70, key_heads=1, key_size=8, value_size=16)


def small(name="usual", gradients=False):
    call, change = CASES[name]
    call = replace(call, key_size=8, value_size=8)
    return make(call, change, device="cpu", gradients=gradients)


@pytest.mark.parametrize(
    "name",
    [
        "length-65",
        "grouped",
        "stateless",
        "resets",
        "packed",
        "packed-with-padding",
        "step",
        "mamba",
    ],
)
def test_the_fallback_is_the_recurrence(name):
    given = small(name, gradients=True)
    assert all(x < 1e-12 for x in errors(passes(ours, in_float64(given)), given).values())


def test_the_recurrence_stores_a_value_and_then_replaces_it():
    key, values = torch.eye(2)[:1].expand(1, 2, 1, 2), torch.tensor([3.0, 5.0]).view(1, 2, 1, 1)
    g, beta = torch.tensor([[[0.0], [0.5]]]).log().clamp(-9), torch.tensor([[[1.0], [0.5]]])
    out, state = formula.recurrence(key, key, values, g, beta, 2.0, None, True)
    torch.testing.assert_close(out.flatten(), torch.tensor([6.0, 6.5]))
    torch.testing.assert_close(state.flatten(), torch.tensor([3.25, 0.0]))


@pytest.mark.parametrize("name", ["length-65", "stateless", "mamba"])
def test_the_backwards_fallback_gives_autograds_gradients(name):
    given = in_float64(small(name, gradients=True))
    out, _ = formula.gated_delta_rule(*given)
    inputs, grad = [x for _, x in leaves(given)], torch.randn_like(out)
    found = formula.gradients(grad, None, *given)
    torch.testing.assert_close(found[: len(inputs)], torch.autograd.grad(out, inputs, grad))
    assert len(found) == 6 and found[0].requires_grad


def test_nan_in_padding_reaches_no_gradient():
    given = small("packed-with-padding", gradients=True)
    for _, x in leaves(given)[:5]:
        x.detach()[:, 190:] = torch.nan
    assert all(x.isfinite().all() for x in passes(ours, given).values())


def test_autocast_does_not_change_the_fallback():
    given = make(SMALL, device="cpu")
    with torch.autocast("cpu", torch.bfloat16):
        found = ours(*given)
    assert all(map(torch.equal, found, ours(*given)))


def test_flas_options_for_gates_and_states():
    q, k, v, raw_g, raw_beta, _, state, *_ = in_float64(make(SMALL, device="cpu"))
    a_log, dt_bias = torch.randn(2, SMALL.heads)
    g = -a_log.exp() * torch.nn.functional.softplus(raw_g + dt_bias)
    expected = gated_delta_rule(q, k, v, g, 2 * raw_beta.sigmoid(), None, state, True, True)
    out, transposed = gated_delta_rule(
        *(q, k, v, raw_g, raw_beta, None, state.mT, True, True),
        use_beta_sigmoid_in_kernel=True,
        allow_neg_eigval=True,
        state_v_first=True,
        use_gate_in_kernel=True,
        A_log=a_log,
        dt_bias=dt_bias,
        position_ids=None,
    )
    torch.testing.assert_close((out, transposed.mT), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head_first": True}, "not supported"),
        ({"allow_neg_eigval": True}, "needs use_beta_sigmoid_in_kernel"),
        ({"use_gate_in_kernel": True}, "needs A_log"),
        ({"cu_seqlens": torch.tensor([0, 70])}, "a batch of 1"),
        ({"initial_state": torch.zeros(2, 2, 16, 8)}, "key size, value size"),
    ],
)
def test_a_call_that_means_nothing_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        gated_delta_rule(*make(SMALL, device="cpu")[:5], **options)
