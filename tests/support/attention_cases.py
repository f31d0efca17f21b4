"""Inputs for attention's tests, and the check of their results against float64."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from witness import served

from dsl_kernels.ops.attention.accuracy import attend, errors, masking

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
