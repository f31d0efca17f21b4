"""A backward reads only what stock's would also keep, or what we made."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import (
    checkpoint,
    create_selective_checkpoint_contexts,
    set_checkpoint_early_stop,
)
from torch.utils.flop_counter import FlopCounterMode

import dsl_kernels
from dsl_kernels import cutedsl, installed
from dsl_kernels.runtime import compat

WITH_BACKWARD = {
    op.name: op for op in installed.load_all_ops() if op.backward and op.device == "cuda"
}
sdpa = F.scaled_dot_product_attention


def learned(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda").requires_grad_()


def frozen(*shape, dtype=torch.bfloat16):
    return learned(*shape, dtype=dtype).detach()


def targets(*shape):
    return torch.randint(100, shape, device="cuda")


def visible(*shape):
    return (torch.rand(shape, device="cuda") < 0.7).tril(130) | torch.eye(
        *shape[-2:], device="cuda"
    ).bool()


def heads(*shape):
    return [learned(*shape) for _ in "qkv"]


def loss(**options):
    return functools.partial(F.cross_entropy, **options)


def norm(x, weight, **form):
    function = functools.partial(dsl_kernels.rms_norm, **form) if form else F.rms_norm
    return function(x, x.shape[-1:], weight, 1e-6)


def delta_rule(q, k, v, g, beta):
    return dsl_kernels.gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)[0]


def gates(*shape):
    rates = torch.rand(2, *shape, device="cuda")
    return [each.requires_grad_() for each in (-rates[0], rates[1].clone())]


def convolved(x, weight, bias, seq_idx=None):
    return dsl_kernels.causal_conv1d(x.mT, weight, bias, "silu", seq_idx=seq_idx)


def biased(q, k, v, table):
    return flex_attention(q, k, v, lambda score, b, h, i, j: score + table[j])


f32, f16 = torch.float32, torch.float16

# For each op, functions that give a function and its arguments.
EXAMPLES = {
    "minimum_forward": [lambda: (torch.minimum, learned(64, 64), frozen(64))],
    "maximum_forward": [lambda: (torch.maximum, learned(64, 64), learned(64, 64))],
    "attention": [
        lambda: (sdpa, *heads(4, 16, 300, 64), visible(300, 300)),
        lambda: (sdpa, *heads(1, 2, 100, 64), visible(100, 100)),
        lambda: (sdpa, *heads(8, 3, 49, 32), visible(8, 1, 49, 49)),
        lambda: (sdpa, *heads(64, 300, 64), visible(300, 300)),
        lambda: (sdpa, *heads(2, 2, 3, 49, 32), learned(3, 49, 49)),
        lambda: (sdpa, *heads(4, 16, 304, 64), frozen(304, 304)),
        lambda: (sdpa, *heads(4, 16, 301, 64), frozen(301, 301)),
        lambda: (sdpa, *heads(4, 16, 301, 64), learned(16, 301, 301)),
        lambda: (sdpa, *heads(4, 16, 304, 64), learned(1, 16, 304, 304)),
    ],
    "flex_attention": [lambda: (biased, *heads(1, 2, 200, 64), frozen(200, dtype=f32))],
    "cross_entropy": [
        lambda: (loss(), learned(64, 1000), targets(64)),
        lambda: (loss(), learned(64, 1000, dtype=f16), targets(64)),
        lambda: (
            loss(reduction="sum"),
            learned(64, 1000, dtype=f32),
            targets(64),
            frozen(1000, dtype=f32).abs(),
        ),
        lambda: (loss(reduction="none"), learned(64, 1000), targets(64), frozen(1000).abs()),
        lambda: (lambda x, y: loss()(x.mT, y.T), learned(4, 16, 1000), targets(16, 4)),
    ],
    "softmax_to_float32": [lambda: (lambda x: x.softmax(-1, f32), learned(64, 500))],
    "log_softmax_to_float32": [lambda: (lambda x: x.log_softmax(-1, f32), learned(64, 500))],
    "logsumexp_node": [lambda: (lambda x: x.logsumexp(-1), learned(64, 500, dtype=f32))],
    "general_rms_norm": [
        lambda: (norm, learned(64, 512), learned(512, dtype=f32)),
        lambda: (norm, frozen(64, 512), learned(512, dtype=f32)),
        lambda: (lambda x, w: norm(x[:, :512], w), learned(64, 520), learned(512)),
        lambda: (functools.partial(norm, weight_offset=1.0), learned(64, 512), learned(512)),
        lambda: (
            functools.partial(norm, weight_offset=1.0),
            learned(64, 512, dtype=f32),
            learned(512),
        ),
        lambda: (
            functools.partial(norm, weight_offset=1.0),
            frozen(64, 512, dtype=f32),
            learned(512),
        ),
    ],
    "group_norm_channels_last": [
        lambda: (
            lambda x, w, b: F.group_norm(x.permute(0, 3, 1, 2), 8, w, b),
            learned(4, 8, 8, 64),
            learned(64),
            learned(64),
        ),
    ],
    "gated_activation": [
        lambda: (dsl_kernels.gated_activation, learned(64, 512), learned(64, 512)),
        lambda: (dsl_kernels.gated_activation, learned(64, 512), frozen(64, 512)),
        lambda: (dsl_kernels.gated_activation, frozen(64, 512), learned(64, 512)),
    ],
    "experts": [
        lambda: (
            dsl_kernels.experts,
            learned(50, 64),
            torch.randint(4, (50, 2), device="cuda"),
            *(learned(*shape) for shape in [(50, 2), (4, 48, 64), (4, 64, 24), (4, 48), (4, 64)]),
        )
    ],
    "gated_delta_rule": [lambda: (delta_rule, *heads(1, 100, 2, 64), *gates(1, 100, 2))],
    "causal_conv1d": [
        lambda: (convolved, learned(2, 50, 64), learned(64, 4), learned(64)),
        lambda: (
            convolved,
            learned(2, 50, 64),
            frozen(64, 4),
            frozen(64),
            targets(2, 50).int() // 50,
        ),
    ],
    "gated_rms_norm": [
        lambda: (dsl_kernels.gated_rms_norm, learned(64, 512), learned(64, 512), learned(512)),
        lambda: (dsl_kernels.gated_rms_norm, frozen(64, 512), learned(64, 512), learned(512)),
    ],
    "rotary_embedding": [
        lambda: (
            dsl_kernels.rotary_embedding,
            *heads(2, 4, 50, 64)[:2],
            frozen(50, 64),
            frozen(50, 64),
        ),
        lambda: (
            functools.partial(dsl_kernels.rotary_embedding, per_pair=True),
            *heads(2, 4, 50, 64)[:2],
            frozen(50, 32),
            frozen(50, 32),
        ),
    ],
}
each_example = pytest.mark.parametrize(
    ("name", "number"), [(name, i) for name, each in EXAMPLES.items() for i in range(len(each))]
)


def test_every_op_with_a_backward_has_examples():
    assert EXAMPLES.keys() == WITH_BACKWARD.keys()


@pytest.fixture
def example(name, number):
    if name == "group_norm_channels_last" and compat.RELEASE > (2, 14):
        pytest.skip("this PyTorch has its own kernel")
    torch.manual_seed(0)
    return EXAMPLES[name][number]()


def step(function, change, *leaves):
    """A loss of `function`. Afterwards the input or the result at place `change` is overwritten."""
    inputs = [each if each.is_inference() else each.clone() for each in leaves]
    results = function(*inputs)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    pulls = (torch.arange(x.numel(), device="cuda").view(x.shape).sin() + 1.5 for x in results)
    total = sum((result * pull).sum() for result, pull in zip(results, pulls, strict=True))
    for tensor in [*inputs, *results][change : change + 1]:
        tensor.detach().copy_(tensor.detach().flip(-1) if tensor.ndim else 0)
    return total


def gradients(run, function, change, leaves):
    with set_checkpoint_early_stop(False):
        total = run(step, function, change, *leaves)
    return torch.autograd.grad(total, [each for each in leaves if each.requires_grad])


def plainly(function, *args):
    return function(*args)


checkpointed = functools.partial(checkpoint, use_reentrant=False)
NOTHING = 99


def check(name, ours, stock):
    for found, wanted in zip(ours, stock, strict=True):
        assert (found.float() - wanted.float()).norm() <= 0.03 * wanted.float().norm()
    assert cutedsl.stats(reset=True)["calls"][WITH_BACKWARD[name].backward.op.name]["jit"]


@pytest.mark.gpu
@each_example
@pytest.mark.filterwarnings("ignore:Mismatch dtype", "ignore:flex_attention called without")
def test_whatever_stock_lets_the_caller_change_may_be_changed(name, example):
    function, *leaves = example
    for change in range(len(leaves) + 2):
        try:
            with cutedsl.disabled():
                stock = gradients(plainly, function, change, leaves)
        except RuntimeError as error:
            assert "modified" in str(error) and "inplace" in str(error)
            continue
        for run in plainly, checkpointed:
            with cutedsl.enabled(ops=[WITH_BACKWARD[name].public_name], strict=True):
                check(name, gradients(run, function, change, leaves), stock)


@pytest.mark.gpu
@each_example
@pytest.mark.filterwarnings("ignore:Mismatch dtype", "ignore:flex_attention called without")
def test_an_input_may_come_from_inference_mode(name, example):
    function, *leaves = example
    with cutedsl.disabled():
        stock = gradients(plainly, function, NOTHING, leaves)
    with torch.inference_mode():
        leaves = [each if each.requires_grad else each.clone() for each in leaves]
    with cutedsl.enabled(ops=[WITH_BACKWARD[name].public_name], strict=True):
        for _ in range(5):  # The native hook's node takes over.
            ours = gradients(plainly, function, NOTHING, leaves)
    check(name, ours, stock)


@pytest.mark.gpu
@each_example
@pytest.mark.filterwarnings("ignore:Mismatch dtype", "ignore:flex_attention called without")
def test_a_mode_may_watch_a_checkpoint(name, example):
    function, *leaves = example
    with cutedsl.disabled():
        stock = gradients(plainly, function, NOTHING, leaves)
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    selectively = functools.partial(checkpointed, context_fn=contexts)
    with cutedsl.enabled(ops=[WITH_BACKWARD[name].public_name], strict=True):
        check(name, gradients(selectively, function, NOTHING, leaves), stock)
        total = checkpointed(step, function, NOTHING, *leaves)
        with FlopCounterMode(display=False):
            ours = torch.autograd.grad(total, [each for each in leaves if each.requires_grad])
    for found, wanted in zip(ours, stock, strict=True):
        assert (found.float() - wanted.float()).norm() <= 0.03 * wanted.float().norm()


@pytest.mark.gpu
def test_a_selective_checkpoint_that_saves_stocks_attention_saves_ours(kernel_names):
    leaves = *heads(4, 16, 300, 64), visible(300, 300)
    names = (f"_scaled_dot_product_{each}_attention" for each in ("flash", "efficient", "cudnn"))
    saved = [getattr(torch.ops.aten, name).default for name in names]
    found = []
    with cutedsl.enabled(ops=["attention"], strict=True):
        expected = gradients(plainly, sdpa, NOTHING, leaves)
        for ops in saved, []:
            contexts = functools.partial(create_selective_checkpoint_contexts, ops)
            total = checkpointed(step, sdpa, NOTHING, *leaves, context_fn=contexts)
            ran = kernel_names(functools.partial(total.backward, inputs=leaves[:3]))
            found.append(sum("dsl_kernels" in name for name in ran))
    assert found[0] < found[1]
    torch.testing.assert_close(leaves[1].grad, 2 * expected[1])
