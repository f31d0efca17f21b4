"""Additive masks that hide keys with finite values, and biases whose keys lie apart."""

import pytest
import torch
from attention_cases import (
    LONG,
    additive,
    check,
    check_gradients,
    deterministic,
    operands,
    positions,
    trained,
)
from torch.nn.functional import scaled_dot_product_attention as sdpa
from witness import served

from dsl_kernels.ops.attention.accuracy import gradients

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("repeatable")]


LENGTH = 1536
LEAST = torch.finfo(torch.bfloat16).min


def inputs(dtype=torch.bfloat16, size=64):
    """Enough work for the mask's tiles to be sorted."""
    return operands(LENGTH, LENGTH, size, dtype, heads=6)


def documents():
    q, kv = positions(LENGTH, LENGTH)
    return (kv <= q) & (q // 330 == kv // 330)


def both_passes(tensors, mask, grad_out):
    with deterministic(), trained():
        return [sdpa(*tensors, mask), *gradients(lambda *qkv: sdpa(*qkv, mask), tensors, grad_out)]


@pytest.mark.parametrize(
    ("dtype", "mask_dtype", "hidden"),
    [
        (torch.bfloat16, torch.bfloat16, LEAST),
        (torch.bfloat16, torch.bfloat16, -1e4),
        (torch.bfloat16, torch.float32, -1e9),
        (torch.float16, torch.float16, torch.finfo(torch.float16).min),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["padding", "window"])
def test_tiles_of_large_negative_values_are_not_even_loaded(kind, dtype, mask_dtype, hidden):
    tensors, (q, kv) = inputs(dtype), positions(LENGTH, LENGTH)
    visible = (kv < 700)[None] if kind == "padding" else (kv < 700) & ((q // 3 - kv).abs() < 150)
    mask, grad_out = additive(visible, mask_dtype, hidden), torch.randn_like(tensors[0])
    check(*tensors, mask)
    check_gradients(*tensors, mask)
    expected = both_passes(tensors, mask, grad_out)
    tensors[2][:, :, 768:] = torch.nan
    assert all(map(torch.equal, both_passes(tensors, mask, grad_out), expected))


@pytest.mark.parametrize("hidden", [LEAST, -1e4])
@pytest.mark.parametrize("row", [0, 127, 700, LENGTH - 1])
def test_a_row_that_has_nothing_else_still_sees_every_key(row, hidden):
    visible = documents()
    visible[row] = False
    mask, tensors = additive(visible, torch.bfloat16, hidden), inputs()
    check(*tensors, mask)
    check_gradients(*tensors, mask)


def test_a_whole_sequence_of_padding_beside_one_that_has_keys():
    visible = positions(1, LENGTH)[1] < torch.tensor([0, 300], device="cuda").view(2, 1, 1, 1)
    q, k, v = inputs()
    result = check(q, k, v, additive(visible, torch.bfloat16, LEAST))
    mean = v[0].mean(1, keepdim=True).expand_as(result[0])
    torch.testing.assert_close(result[0], mean, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("hidden", "score"), [(-1e4, 2e4), (-1e9, 4e9), (-200, 256)])
def test_a_score_that_outweighs_the_mask_is_not_skipped(hidden, score):
    q, k, v = inputs()
    q[..., 0], k[..., 0] = 0, 0
    q[1, 5, 1000, 0], k[1, 5, 1400, 0] = 8, score
    mask = additive(documents(), torch.bfloat16, hidden)
    with served("attention"):
        assert torch.equal(sdpa(q, k, v, mask)[1, 5, 1000], v[1, 5, 1400])
    grad_out = torch.zeros_like(q)
    grad_out[1, 5, 1000] = 1
    assert (both_passes((q, k, v), mask, grad_out)[3][1, 5, 1400] == 1).all()


def test_a_nan_among_large_negative_values_spoils_its_row():
    mask = additive(documents(), torch.bfloat16, LEAST)
    mask[5, 1400] = torch.nan
    with served("attention"):
        result = sdpa(*inputs(), mask)
    assert result[:, :, 5].isnan().all() and result.isnan().sum() == result[:, :, 5].numel()


@pytest.mark.parametrize("size", [64, 96, 128, 192, 256])
@pytest.mark.parametrize("kv_len", [776, 777], ids=["aligned", "unaligned"])
def test_a_bias_of_each_shape_at_each_width(size, kv_len):
    tensors = operands(LONG, kv_len, size, batch=3, heads=16)
    for shape in (3, 16, LONG), (1, 16, LONG), (3, 1, LONG), (3, 1, 1), (1, 16, 1):
        check(*tensors, torch.randn(*shape, kv_len, dtype=torch.bfloat16, device="cuda"))


@pytest.mark.parametrize("size", [64, 128, 256])
def test_a_bias_that_falls_with_distance(size):
    q, kv = positions(LENGTH, LENGTH)
    bias, tensors = ((q - kv).abs() * -0.5).bfloat16(), inputs(size=size)
    check(*tensors, bias)
    check_gradients(*tensors, bias, wanted="qkvm")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kv_len", [77, 512, 515])
@pytest.mark.parametrize("batch", [1, 3])
def test_a_bias_with_its_heads_innermost(batch, kv_len, dtype):
    bias = torch.randn(batch, LONG, kv_len, 6, device="cuda").to(dtype).permute(0, 3, 1, 2)
    tensors = operands(LONG, kv_len, batch=3, heads=6)
    assert torch.equal(check(*tensors, bias), check(*tensors, bias.contiguous()))
    check_gradients(*tensors, bias)


def test_a_shared_bias_with_an_odd_number_of_keys(kernel_names):
    aligned = torch.randn(6, 577, 584, device="cuda").bfloat16()[..., :577]
    bias, tensors = aligned.contiguous(), operands(577, 577, 64, batch=18, heads=6)
    assert any("gather" in name for name in kernel_names(lambda: check(*tensors, bias)))
    assert torch.equal(check(*tensors, bias), check(*tensors, aligned))
    check_gradients(*tensors, bias, wanted="qkvm")
