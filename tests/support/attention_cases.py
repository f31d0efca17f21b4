"""Inputs for attention's tests, and the check of their results against float64."""

from contextlib import contextmanager

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from witness import served

from dsl_kernels import cutedsl
from dsl_kernels.ops.attention import dropout
from dsl_kernels.ops.attention.accuracy import attend, errors, gradient_errors, gradients, masking
from dsl_kernels.policy.cards import Card

H100 = Card("sm_90a", "NVIDIA H100 80GB HBM3")

# With four heads or more, these numbers of queries are served by the two kernel families.
SHORT, LONG = 3, 420
both_families = pytest.mark.parametrize("q_len", [SHORT, LONG], ids=["short", "long"])


def operands(q_len, kv_len, size=64, dtype=torch.bfloat16, batch=2, heads=4, kv_heads=None):
    shapes = [(batch, heads, q_len, size), *[(batch, kv_heads or heads, kv_len, size)] * 2]
    return [torch.randn(shape, dtype=dtype, device="cuda") for shape in shapes]


def positions(q_len, kv_len):
    return torch.arange(q_len, device="cuda")[:, None], torch.arange(kv_len, device="cuda")


def patchy(*shape):
    """A mask with empty, full and partial tiles, whatever the tile size."""
    *_, q_len, kv_len = shape
    q, kv = positions(q_len, kv_len)
    shift = torch.randint(3, (*shape[:-2], 1, 1), device="cuda")
    kind = (q // 128 + kv // 128 + shift) % 3
    return (kind == 0) | ((kind == 1) & (torch.rand(shape, device="cuda") < 0.5))


def additive(mask, dtype, hidden=-torch.inf):
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, hidden)


def assert_accurate(result, q, k, v, modify, scale=None):
    """At most twice the error of PyTorch's own arithmetic in the same dtype."""
    assert result.dtype == q.dtype and result.isfinite().all()
    ours, plain = errors(result, q, k, v, modify, scale)
    assert ours <= 2 * plain + 1e-6, (ours, plain)


def assert_close_to_exact(result, q, k, v, modify):
    """For large scores, which PyTorch's own arithmetic rounds too coarsely to be a standard."""
    exact = attend(q.double(), k.double(), v.double(), modify, None)
    assert (result - exact).abs().max() <= 2 * torch.finfo(q.dtype).eps * v.abs().max()


def check(q, k, v, mask=None, *, causal=False, scale=None):
    with served("attention"):
        result = scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )
    if causal:
        rows, columns = positions(q.shape[2], k.shape[2])
        mask = columns <= rows
    assert_accurate(result, q, k, v, masking(mask), scale)
    return result


@contextmanager
def trained():
    """Both passes of every attention call inside must run our kernels."""
    with served("attention"):
        yield
    calls = cutedsl.stats()["calls"].get("attention_backward", {})
    assert calls.get("jit") and not calls.get("stock"), cutedsl.stats()["reasons"]


@contextmanager
def deterministic(on=True):
    torch.use_deterministic_algorithms(on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def dropping(probability, q, k, seed):
    """What the next call after `torch.manual_seed(seed)` does to its probabilities."""
    torch.manual_seed(seed)
    scores = (*q.shape[:3], k.shape[2])
    kept = dropout.kept(dropout.new_seed(q.device), probability, scores, slice(None))
    torch.manual_seed(seed)
    return lambda p: p * kept / (1 - probability)


def assert_gradients_accurate(found, formula, inputs, grad_out, slack=1e-5):
    """Where the plain formula is exact, as with one key, float32's own rounding is allowed."""
    for gradient, like in zip(found, inputs, strict=True):
        assert (gradient.shape, gradient.dtype) == (like.shape, like.dtype)
    pairs = gradient_errors(found, formula, inputs, grad_out)
    assert all(ours <= 2 * plain + slack for ours, plain in pairs), pairs


def check_gradients(
    q,
    k,
    v,
    mask=None,
    *,
    causal=False,
    scale=None,
    dropout_p=0.0,
    wanted="qkv",
    grad_out=None,
    **kw,
):
    """Returns the gradients of those among q, k, v and the mask that are `wanted`."""
    given = dict(zip("qkvm", (q, k, v, mask), strict=True))
    if grad_out is None:
        grad_out = torch.randn(*q.shape[:3], v.shape[3], dtype=q.dtype, device="cuda")
    drop = dropping(dropout_p, q, k, seed=5) if dropout_p else lambda p: p

    def arguments(leaves):
        return (given | dict(zip(wanted, leaves, strict=True))).values()

    def ours(*leaves):
        options = {"scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}
        return scaled_dot_product_attention(*arguments(leaves), dropout_p, causal, **options)

    def formula(*leaves):
        *tensors, mask = arguments(leaves)
        dtype = torch.float64 if leaves[0].dtype == torch.float64 else q.dtype
        if causal:
            rows, columns = positions(q.shape[2], k.shape[2])
            mask = columns <= rows
        return attend(*(each.to(dtype) for each in tensors), masking(mask), scale, drop).to(dtype)

    inputs = [given[name] for name in wanted]
    with trained():
        found = gradients(ours, inputs, grad_out)
    assert_gradients_accurate(found, formula, inputs, grad_out, **kw)
    return found
