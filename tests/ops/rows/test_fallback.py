"""The formulas that stand in for the kernels, and the direct functions, on the CPU."""

import functools

import pytest
import torch
import torch.nn.functional as F

import dsl_kernels
from dsl_kernels.ops.cross_entropy import formula as loss
from dsl_kernels.ops.group_norm import channels_last
from dsl_kernels.ops.norm import formula as rms
from dsl_kernels.ops.softmax import logsumexp
from dsl_kernels.policy.rows.arguments import REDUCTIONS

assert_close = functools.partial(torch.testing.assert_close, atol=1e-5, rtol=1e-4)


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def backward(out, *inputs):
    """An upstream gradient, and what autograd makes of it."""
    grad = torch.randn_like(out)
    return grad, torch.autograd.grad(out, inputs, grad)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(("weighted", "smoothing"), [(False, 0.0), (True, 0.0), (True, 0.2)])
def test_cross_entropy_and_its_gradient(reduction, weighted, smoothing):
    (x,), target = leaves((3, 5, 2)), torch.tensor([[0, 4], [2, 1], [2, 3]])
    weight = torch.rand(5) if weighted else None
    options = {"ignore_index": 2, "reduction": reduction, "label_smoothing": smoothing}
    out = F.cross_entropy(x, target, weight, **options)
    assert torch.equal(dsl_kernels.cross_entropy(x, target, weight, **options), out)
    grad, (expected,) = backward(out, x)
    number = REDUCTIONS.index(reduction)
    kept = (
        expected / grad if reduction == "mean" else x
    )  # The forward of a mean keeps the gradient.
    found = loss.gradient(grad, kept, target, weight, None, number, 2, smoothing, None)
    assert_close(found, expected)


def test_rms_norm_and_its_gradients():
    x, weight = leaves((3, 4, 5), (4, 5))
    out = F.rms_norm(x, [4, 5], weight + 1, 1e-3)
    assert_close(dsl_kernels.rms_norm(x, [4, 5], weight, 1e-3, weight_offset=1.0), out)
    grad, expected = backward(out, x, weight)
    assert_close(rms.gradients(grad, x, weight, None, 2, 1e-3, 1.0, "xw"), expected)


def test_the_gradients_of_group_norm():
    x, weight, bias = leaves((2, 6, 3, 3), 6, 6)
    grad, expected = backward(F.group_norm(x, 3, weight, bias), x, weight, bias)
    assert_close(channels_last.gradients(grad, x, None, None, weight, 3, 1e-5, "xwb"), expected)


@pytest.mark.parametrize("keepdim", [False, True])
def test_the_gradient_of_logsumexp(keepdim):
    (x,) = leaves((3, 4, 5))
    out = x.logsumexp(1, keepdim)
    grad, (expected,) = backward(out, x)
    assert_close(logsumexp.gradient(grad, x, out, 1, keepdim), expected)


def test_direct_functions_say_what_is_wrong():
    x = torch.ones(3, 4)
    with pytest.raises(ValueError, match="reduction must be"):
        dsl_kernels.cross_entropy(x, torch.zeros(3, dtype=torch.int64), reduction="all")
    with pytest.raises(ValueError, match="does not end in"):
        dsl_kernels.rms_norm(x, [3])
    with pytest.raises(ValueError, match="the weight has shape"):
        dsl_kernels.rms_norm(x, [4], torch.ones(1))
    with pytest.raises(TypeError, match="floating point"):
        dsl_kernels.rms_norm(x.long(), [4])


def test_direct_functions_compile_into_one_graph(fresh_compiler):
    def step(x, weight, target):
        normal = dsl_kernels.rms_norm(x, [5], weight, round_before_weight=True)
        return dsl_kernels.cross_entropy(normal, target, dtype=torch.float32)

    inputs = *leaves((3, 5), 5), torch.tensor([0, 4, -100])
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    assert_close(compiled(*inputs), step(*inputs))
