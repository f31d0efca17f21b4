"""A fused layer lets its caller change in place whatever the original code does."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from fusion_cases import Mlp, Norm, rms, tokens, variant
from torch import nn
from torch.utils.checkpoint import checkpoint

import dsl_kernels
from dsl_kernels.fusion.patterns import gated, norm

BF16, F32 = torch.bfloat16, torch.float32


class Gate(nn.Module):
    def forward(self, gate, up):
        return F.silu(gate) * up


def saves(function, *inputs):
    """Whether stock's backward keeps each of these very tensors."""
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.data_ptr()), id):
        function(*inputs)
    return all(each.data_ptr() in kept for each in inputs)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(
    ("base", "forward"),
    [
        (Norm, Norm.forward),
        (Norm, lambda self, x: rms(x) * self.weight),
        (Norm, lambda self, x: rms(x.to(F32, copy=True)).to(x.dtype) * self.weight),
        (Norm, lambda self, x: rms(x.clone()) * self.weight),
        (Norm, lambda self, x: x * ((x * x).mean(-1, True) + 1e-6).rsqrt() * self.weight),
        (Gate, Gate.forward),
        (Gate, lambda self, gate, up: gate * gate.sigmoid() * up),
        (Gate, lambda self, gate, up: F.silu(gate.float()).to(up.dtype) * up),
        (Gate, lambda self, gate, up: (F.gelu(gate) * up.float()).to(up.dtype)),
    ],
)
def test_a_kernel_is_told_whether_the_original_keeps_its_inputs(
    base, forward, dtype, device, launches, monkeypatch
):
    layer, pattern = variant(base, forward).to(device, dtype), norm if base is Norm else gated
    inputs = [tokens(device, dtype) for _ in range(1 + (base is Gate))]
    expected, told = saves(layer, *inputs), []
    monkeypatch.setattr(pattern, "kernel", lambda *args: told.append(args[-1]))
    dsl_kernels.fuse(layer)
    layer(*inputs)
    assert told == [expected]


class Residual(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.norm, self.mlp = kind(), Mlp()

    def forward(self, x):
        x = x * 1
        x += self.mlp(self.norm(x))
        return x.square()


def gradients(loss, model):
    return torch.autograd.grad(loss, [*model.parameters()])


def assert_near(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.float() - theirs.float()).norm() <= 0.03 * theirs.float().norm()


def plainly(function, *args):
    return function(*args)


@pytest.mark.parametrize("run", [plainly, functools.partial(checkpoint, use_reentrant=False)])
def test_a_residual_may_be_added_in_place(run, device, launches):
    model, x = Residual(Norm).to(device, BF16), tokens(device, BF16)
    original = copy.deepcopy(model)
    dsl_kernels.fuse(model)
    expected = gradients(original(x).sum(), original)
    for _ in range(5):
        assert_near(gradients(run(model, x).sum(), model), expected)
    assert launches().keys() == {"norm", "gated"}


def test_a_norms_input_may_come_from_inference_mode(device, launches):
    layer = Norm().to(device, BF16)
    with torch.inference_mode():
        x = tokens(device, BF16).detach().clone()
    expected = gradients(layer(x).square().sum(), layer)
    dsl_kernels.fuse(layer)
    assert_near(gradients(layer(x).square().sum(), layer), expected)
    assert launches() == {"norm": 1}


@pytest.mark.parametrize("options", [{}, {"num_items_in_batch": 40}])
def test_the_logits_may_be_changed_before_the_backward(options, device, launches):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=500, num_hidden_layers=1, **sizes)
    model, ids = (
        LlamaForCausalLM(config).to(device, BF16),
        torch.randint(500, (2, 30), device=device),
    )

    def step():
        out = model(ids, labels=ids, **options)
        out.logits.div_(2)
        return gradients(out.loss + out.logits.float().square().mean(), model)

    expected = step()
    dsl_kernels.fuse(model)
    assert_near(step(), expected)
    assert launches()["loss"] == 1
