"""`act(gate) * up` and its gradients, against float64 and against stock's chain of ops."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from witness import served

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.cases.passes import both_passes
from dsl_kernels.ops.gated import formula
from dsl_kernels.policy.gated import ACTIVATIONS
from dsl_kernels.runtime.resolving.prewarm import prewarm

OP, BACKWARD = "gated_activation", "gated_activation_backward"
LAYOUTS = {
    "dense": lambda x: (x[0], x[1]),
    "halves": lambda x: x.view(-1, 2 * x.shape[-1]).chunk(2, -1),
    "unaligned": lambda x: (x[0, :, 1:], x[1, :, :-1]),
    "transposed": lambda x: (x[0].t(), x[1].t()),
    "odd": lambda x: (x.flatten()[:1003], x.flatten()[-1003:]),
}


def operands(layout="dense", dtype=torch.bfloat16):
    torch.manual_seed(0)
    x = (3 * torch.randn(2, 67, 264, device="cuda")).to(dtype)
    return [each.requires_grad_() for each in LAYOUTS[layout](x)]


def test_both_kernels_compile():
    ops = dsl_kernels.registered_ops()
    specs = [ops[OP].specs("sm_80")[1], ops[BACKWARD].specs("sm_90a")[0]]
    assert [outcome.error for outcome in prewarm(specs)] == [None, None]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_fallback_gradients_are_those_of_autograd(activation):
    grad, gate, up = torch.randn(3, 50, dtype=torch.float64, requires_grad=True)
    out = dsl_kernels.gated_activation(gate, up, activation)
    expected = torch.autograd.grad(out, (gate, up), grad)
    torch.testing.assert_close(formula.gradients(grad, gate, up, activation), expected)


def test_an_unknown_activation_is_refused():
    with pytest.raises(ValueError, match="silu, gelu, gelu_tanh, not 'relu'"):
        dsl_kernels.gated_activation(torch.ones(2), torch.ones(2), "relu")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_error_is_no_greater_than_stocks(activation, dtype):
    ours, stock = (
        both_passes(functools.partial(function, activation=activation))
        for function in (dsl_kernels.gated_activation, formula.gated_activation)
    )
    slack = 1.2 if dtype == torch.float32 else 1  # There, both round at every step.
    for layout in LAYOUTS:
        inputs = operands(layout, dtype)
        before = [each.clone() for each in inputs]
        with served(OP), served(BACKWARD):
            results = ours(*inputs)
        exact, theirs = stock(*(each.double() for each in inputs)), stock(*inputs)
        for result, their, right in zip(results, theirs, exact, strict=True):
            assert result.stride() == their.stride()
            assert (result - right).norm() <= slack * (their - right).norm()
        assert all(map(torch.equal, inputs, before))


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_extreme_values_give_what_stock_gives(activation):
    values = [0, -0.0, 1e-30, 30, -30, 200, -200, 1e10, -1e10, torch.inf, -torch.inf, torch.nan]
    gate = torch.tensor(values, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    results = []
    for switch in served(OP), cutedsl.disabled():
        with switch:
            out = dsl_kernels.gated_activation(gate, torch.ones_like(gate), activation)
            results.append((out, *torch.autograd.grad(out.sum(), gate)))
    torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.gpu
def test_a_second_derivative_is_right():
    def second(function):
        gate, up = operands(dtype=torch.float32)
        (first,) = torch.autograd.grad(function(gate, up).sum(), gate, create_graph=True)
        return torch.autograd.grad(first.square().sum(), (gate, up))

    with served(OP):
        ours = second(dsl_kernels.gated_activation)
    torch.testing.assert_close(ours, second(formula.gated_activation), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_a_checkpoint_recomputes_by_the_route_of_its_first_pass():
    inputs = operands()
    expected = torch.autograd.grad(dsl_kernels.gated_activation(*inputs).sum(), inputs)
    out = checkpoint(dsl_kernels.gated_activation, *inputs, use_reentrant=False)
    with cutedsl.disabled():
        gradients = torch.autograd.grad(out.sum(), inputs)
    torch.testing.assert_close(gradients, expected, rtol=0.05, atol=0.05)
