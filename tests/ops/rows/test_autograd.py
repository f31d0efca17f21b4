"""What PyTorch can do with a row-wise op's gradients, it can still do under our hooks."""

import pytest
import torch
from row_cases import DTYPES, EVERY_OP, OPS, randn, served, with_gradients
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from dsl_kernels import cutedsl

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("op", EVERY_OP)]


def inputs():
    return randn(6, 16, 24), randn(24, mean=1)


def assert_as_in_stock(op, compute, *served_ops):
    with served(*served_ops):
        ours = compute(EVERY_OP[op], *inputs())
    with cutedsl.disabled():
        stock = compute(EVERY_OP[op], *inputs())
    tolerance = 5e-2 if "to_float32" in op else 1e-4
    for one, other in zip(ours, stock, strict=True):
        assert (one - other).norm() <= tolerance * other.norm()


def test_double_backward(op):
    def second_derivatives(function, x, weight):
        leaves = x.requires_grad_(), weight.requires_grad_()
        first = torch.autograd.grad(function(*leaves).sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    assert_as_in_stock(op, second_derivatives, op)


def test_forward_mode(op):
    def tangent(function, x, weight):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()), weight))

    assert_as_in_stock(op, tangent)


def test_torch_func(op):
    def per_sample(function, x, weight):
        gradient = torch.func.grad(lambda *leaves: function(*leaves).sin().sum(), (0, 1))
        return torch.func.vmap(gradient, (0, None))(torch.stack([x, 2 * x]), weight)

    assert_as_in_stock(op, per_sample)


def test_batched_gradients(op):
    def batched(function, x, weight):
        out = function(x.requires_grad_(), weight)
        return torch.autograd.grad(out, x, randn(3, *out.shape), is_grads_batched=True)

    assert_as_in_stock(op, batched, op)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_whose_backward_comes_after_the_block(op, reentrant):
    leaves = [each.requires_grad_() for each in inputs()]
    with served(op):
        out = checkpoint(EVERY_OP[op], *leaves, use_reentrant=reentrant)
    out.sin().sum().backward()
    expected = torch.autograd.grad(EVERY_OP[op](*leaves).sin().sum(), leaves)
    for leaf, other in zip(leaves, expected, strict=True):
        assert (leaf.grad - other).norm() <= 1e-2 * other.norm()


@pytest.mark.parametrize("hook", ["offload", "round"])
def test_saved_tensor_hooks(op, hook):
    def rounded(tensor):
        return tensor.half() if tensor.dtype in DTYPES else tensor, tensor.dtype

    def gradients(function, *leaves):
        graph = torch.autograd.graph
        rounding = graph.saved_tensors_hooks(rounded, lambda pair: pair[0].to(pair[1]))
        with graph.save_on_cpu(pin_memory=True) if hook == "offload" else rounding:
            return with_gradients(function, leaves)

    with served(op):
        ours = gradients(EVERY_OP[op], *inputs())
    for one, other in zip(ours, with_gradients(EVERY_OP[op], inputs()), strict=True):
        assert (one - other).norm() <= 2e-2 * other.norm()


def test_inference_mode_gives_the_bits_of_training(op):
    with served(op), torch.inference_mode():
        alone = EVERY_OP[op](*inputs())
    with cutedsl.enabled(ops=OPS):
        assert torch.equal(alone, with_gradients(EVERY_OP[op], inputs())[0])
