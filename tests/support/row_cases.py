"""Inputs for the row-wise ops, and the comparison of their errors with stock's."""

import math
from contextlib import contextmanager

import torch
import torch.nn.functional as F

from dsl_kernels import cutedsl
from dsl_kernels.ops.group_norm.channels_last import LAST_RELEASE
from dsl_kernels.runtime import compat

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
OPS = [
    "cross_entropy",
    "softmax",
    "log_softmax",
    "logsumexp",
    "layer_norm",
    "rms_norm",
    "group_norm",
]
# A few lanes, a warp, a block, a cluster, and tiles that pass through a cluster. Odd ones too.
SHAPES = [(1, 1), (1031, 5), (1025, 40), (67, 128), (33, 197), (9, 1000), (5, 4096), (3, 9001)]
LONG_SHAPES = [(3, 50257), (2, 151936), (1, 1_000_003)]

VIEWS = {
    "sliced": lambda x: x[:, :-1],
    "shifted": lambda x: x[:, 1:],
    "every other row": lambda x: x[::2],
    "three strides": lambda x: x.view(3, 4, 5, -1)[:, :3, 1:, 8:],
    "transposed": lambda x: x.view(3, 4, 5, -1).transpose(1, 2),
}


def randn(*shape, dtype=torch.float32, scale=1.0, mean=0.0):
    generator = torch.Generator("cuda").manual_seed(math.prod(shape) + len(shape))
    return (torch.randn(shape, device="cuda", generator=generator) * scale + mean).to(dtype)


def with_special_rows(x):
    """Eight rows or more."""
    x[0] = -math.inf
    x[1, :-1] = -math.inf
    x[2, 1::2] = -math.inf
    x[3, -1] = math.inf
    x[4, x.shape[1] // 2] = math.nan
    x[5] = torch.finfo(x.dtype).min
    x[6] += 1000
    return x


@contextmanager
def served(*ops):
    """Our kernels must serve each of these ops in the block."""
    cutedsl.stats(reset=True)
    with cutedsl.enabled(ops=OPS, strict=True):
        yield
        stats = cutedsl.stats()
    assert all(stats["calls"].get(op, {}).get("jit") for op in ops), (ops, stats)


def with_gradients(function, inputs, rounded_to=None):
    """The result, and then the gradient of each floating-point input."""
    leaves = [each.detach().requires_grad_(each.is_floating_point()) for each in inputs]
    out = function(*leaves)
    upstream = randn(*out.shape, 1, dtype=rounded_to or out.dtype).view(out.shape).to(out.dtype)
    wanted = [each for each in leaves if each.requires_grad]
    return [out.detach(), *torch.autograd.grad(out, wanted, upstream)]


def assert_as_accurate(ours, stock, exact, label=""):
    """No further from float64 than stock, give or take a rounding, and with stock's NaNs."""
    assert (ours.dtype, ours.shape) == (stock.dtype, stock.shape), label
    assert torch.equal(ours.isnan(), stock.isnan()), label
    is_finite = exact.to(ours.dtype).isfinite() & stock.isfinite()
    assert torch.equal(ours.isinf() & is_finite, torch.zeros_like(is_finite)), label
    assert torch.equal(ours[exact.isinf() & stock.isinf()], stock[exact.isinf() & stock.isinf()])
    ours_error, stock_error, size = (
        torch.linalg.vector_norm(each.where(is_finite, 0)).item()
        for each in (ours - exact, stock - exact, exact)
    )
    rounding = torch.finfo(ours.dtype).eps * (size + torch.finfo(ours.dtype).tiny)
    assert ours_error <= 1.25 * stock_error + rounding, (label, ours_error, stock_error, size)


def check(ops, function, *inputs, stock_function=None):
    """Compares the result and the gradients with stock's, and the result with one made without."""
    stock_function = stock_function or function
    with served(*ops):
        ours = with_gradients(function, inputs)
        with torch.no_grad():
            alone = function(*inputs)
    with cutedsl.disabled():
        stock = with_gradients(stock_function, inputs)
        wide = [each.double() if each.is_floating_point() else each for each in inputs]
        exact = with_gradients(stock_function, wide, rounded_to=stock[0].dtype)
    torch.testing.assert_close(alone, ours[0], rtol=0, atol=0, equal_nan=True)
    strides = zip(ours[0].stride(), stock[0].stride(), ours[0].shape, strict=True)
    assert all(one == other or size == 1 for one, other, size in strides)
    for number, results in enumerate(zip(ours, stock, exact, strict=True)):
        assert_as_accurate(*results, label=f"result {number} for {tuple(inputs[0].shape)}")
    return ours


def _of_images(x, weight):
    return F.group_norm(x, 2, weight[:16], weight[8:])


def _loss(x, weight):
    target = torch.arange(x.shape[:-1].numel(), device=x.device) % 24
    return F.cross_entropy((x * weight).flatten(0, -2), target, ignore_index=3, label_smoothing=0.1)


EVERY_OP = {
    "cross_entropy": _loss,
    "softmax": lambda x, weight: (x * weight).softmax(-1),
    "log_softmax": lambda x, weight: (x * weight).log_softmax(-1),
    "softmax_to_float32": lambda x, weight: (x * weight).bfloat16().softmax(-1, torch.float32),
    "logsumexp": lambda x, weight: (x * weight).logsumexp(-1),
    "layer_norm": lambda x, weight: F.layer_norm(x, [24], weight, weight),
    "rms_norm": lambda x, weight: F.rms_norm(x, [24], weight),
    "group_norm": _of_images,
}
"""Functions of a tensor of shape (any, 16, 24) and a weight of 24."""
if compat.RELEASE <= LAST_RELEASE:
    EVERY_OP["group_norm_channels_last"] = lambda x, w: _of_images(x.mT.contiguous().mT, w)
