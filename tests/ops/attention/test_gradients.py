"""Attention's gradients on the GPU, against float64."""

import pytest
import torch
from attention_cases import (
    LONG,
    additive,
    both_families,
    check_gradients,
    deterministic,
    operands,
    patchy,
    positions,
    trained,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention as sdpa
from witness import served

from dsl_kernels.ops.attention.accuracy import gradients
from dsl_kernels.policy import attention

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("repeatable")]

both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
every_width = pytest.mark.parametrize("size", attention.WIDTHS["long"])
both_modes = pytest.mark.parametrize("ordered", [False, True], ids=["usual", "deterministic"])


@pytest.mark.parametrize("size", range(8, 257, 8))
def test_every_head_size(size):
    check_gradients(*operands(LONG, 700, size), patchy(2, 1, LONG, 700))


@both_families
@both_dtypes
@every_width
def test_both_dtypes_after_both_forward_families(size, dtype, q_len):
    check_gradients(*operands(q_len, 515, size, dtype), patchy(q_len, 515), scale=0.2)


@pytest.mark.parametrize(("size", "value_size"), [(192, 128), (64, 128), (128, 8)])
def test_values_of_another_size(size, value_size):
    q, k, _ = operands(LONG, 700, size)
    check_gradients(q, k, operands(LONG, 700, value_size)[2], patchy(LONG, 700))


@every_width
@both_modes
def test_causal_and_unmasked(size, ordered):
    with deterministic(ordered):
        for q_len, kv_len in [(64, 64), (64, 10), (20, 500), (500, 130), (130, 500), (1100, 1100)]:
            check_gradients(*operands(q_len, kv_len, size), causal=True)
        check_gradients(*operands(LONG, 777, size))


@both_modes
@pytest.mark.parametrize(("batch", "heads", "kv_heads"), [(1, 14, 1), (2, 6, 2), (40, 6, 3)])
def test_grouped_keys_with_a_mask_for_each_head(batch, heads, kv_heads, ordered):
    tensors = operands(LONG, 600, 128, batch=batch, heads=heads, kv_heads=kv_heads)
    with deterministic(ordered):
        check_gradients(*tensors, patchy(batch, heads, LONG, 600))


def test_many_queries_on_few_keys_are_split():
    check_gradients(*operands(5000, 77, batch=1, heads=2), patchy(5000, 77))


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("wanted", ["q", "k", "v", "qv", "kv"])
def test_only_the_gradients_that_are_needed(wanted, size):
    check_gradients(*operands(LONG, 700, size), patchy(LONG, 700), wanted=wanted)


@both_families
@pytest.mark.parametrize("kind", ["bool", "additive"])
def test_hidden_rows_and_unseen_keys_get_zeros(kind, q_len):
    mask = patchy(2, 1, q_len, 3000)
    mask[0], mask[1, :, 1], mask[..., 5], mask[..., 1000:2000] = False, False, False, False
    given = mask if kind == "bool" else additive(mask, torch.bfloat16)
    dq, dk, dv = check_gradients(*operands(q_len, 3000), given)
    assert not dq[0].any() and not dq[1, :, 1].any() and dq[1, :, 0].any()
    for gradient in (dk, dv):
        assert not gradient[0].any() and not gradient[:, :, [5, *range(1000, 2000)]].any()


def test_hidden_tiles_are_not_even_loaded():
    q, k, v = operands(LONG, 1024)
    mask, grad_out = (positions(LONG, 1024)[1] // 256 == 2)[None], torch.randn_like(q)
    with deterministic():
        expected = check_gradients(q, k, v, mask, grad_out=grad_out)
        k, v = (x.masked_fill(~mask.mT, torch.nan) for x in (k, v))
        with trained():
            found = gradients(lambda *qkv: sdpa(*qkv, mask), (q, k, v), grad_out)
    assert all(map(torch.equal, found, expected))


@both_families
@both_dtypes
@pytest.mark.parametrize("constant", [4, 20, 300, 20_000])
def test_inputs_that_are_all_one_constant(constant, dtype, q_len):
    """dQ and dK are 0, up to float32's rounding of dP and D, which grow with the constant."""
    q, k, v = (each.fill_(constant) for each in operands(q_len, 300, dtype=dtype))
    mask, grad_out = patchy(q_len, 300), torch.randn_like(q)
    with trained():
        dq, dk, dv = gradients(lambda *qkv: sdpa(*qkv, mask), (q, k, v), grad_out)
    p = mask.double() / mask.sum(1, keepdim=True).clamp(min=1)
    exact = p.mT @ grad_out.double()
    assert (dv - exact).abs().max() <= 2 * torch.finfo(dtype).eps * exact.abs().max()
    assert max(dq.abs().max(), dk.abs().max()) <= 2e-6 * constant**2


@both_families
@both_dtypes
@pytest.mark.parametrize("score", [-100, -2000, 2000])
def test_scores_far_from_zero(score, dtype, q_len):
    q, k, v = operands(q_len, 333, dtype=dtype)
    q[..., 0], k[..., 0] = 16, score / 2
    check_gradients(q, k, v, patchy(q_len, 333))


@both_families
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_row_of_nothing_but_the_least_finite_value_weighs_its_keys_equally(dtype, q_len):
    mask = patchy(q_len, 500)
    mask[1] = False
    q, k, v = operands(q_len, 500)
    grad_out = torch.zeros_like(q)
    grad_out[:, :, 1] = 500
    given = additive(mask, dtype, torch.finfo(dtype).min)
    dv = check_gradients(q, k, v, given, grad_out=grad_out)[2]
    torch.testing.assert_close(dv, torch.ones_like(dv), atol=0.01, rtol=0)


@every_width
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_additive_masks(dtype, size):
    mask = additive(patchy(2, 1, LONG, 515), dtype)
    tensors = operands(LONG, 515, size)
    check_gradients(*tensors, mask)
    check_gradients(*tensors, mask + torch.randn(4, LONG, 515, device="cuda").to(dtype))


@both_modes
@pytest.mark.parametrize(
    ("size", "dtype"), [(64, torch.bfloat16), (128, torch.float32), (256, torch.bfloat16)], ids=str
)
@pytest.mark.parametrize("kv_len", [49, 512, 515])
def test_the_gradient_of_a_mask_however_it_is_broadcast(kv_len, size, dtype, ordered):
    tensors = operands(200, kv_len, size, batch=3)
    shapes = [(3, 4, 200), (1, 4, 200), (3, 1, 200), (200,), (3, 1, 1), (4, 1)]
    for shape in ((*each, kv_len) for each in shapes):
        bias = additive(patchy(*shape), dtype) + torch.randn(shape, device="cuda").to(dtype)
        with deterministic(ordered):
            check_gradients(*tensors, bias, wanted="qkvm")


def test_the_gradient_of_a_mask_alone_and_of_a_strided_one():
    bias = torch.randn(1, 200, 300, 4, device="cuda").bfloat16().permute(0, 3, 1, 2)
    check_gradients(*operands(200, 300), bias, wanted="m")
    check_gradients(*operands(200, 300), bias.expand(2, -1, -1, -1), wanted="qkvm")


@both_families
@every_width
def test_dropout(size, q_len):
    tensors = operands(q_len, 515, size, heads=6, kv_heads=2)
    check_gradients(*tensors, patchy(q_len, 515), dropout_p=0.3)


def test_dropout_with_a_learned_bias():
    bias = torch.randn(4, LONG, 300, device="cuda").bfloat16()
    check_gradients(*operands(LONG, 300), bias, dropout_p=0.1, wanted="qkvm")


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16], ids=str)
def test_masks_of_every_shape_and_stride(dtype):
    def made(*shape):
        return patchy(*shape) if dtype == torch.bool else additive(patchy(*shape), dtype)

    tensors = operands(LONG, 400)
    for mask in (
        made(2, 1, 1, 400),
        made(4, LONG, 400),
        made(2, 1, 1, 400).expand(2, 4, LONG, 400),
        made(2, 4, LONG, 1),
        made(400, LONG).mT,
        made(LONG + 1, 403)[1:, 3:],
        made(2 * LONG, 800)[::2, ::2],
    ):
        check_gradients(*tensors, mask)


def test_transposed_sliced_and_expanded_tensors():
    mask, (q, k, v) = patchy(LONG, 400), operands(LONG, 400, 80)
    grad_out = torch.randn_like(q)
    for rearranged in (
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: torch.cat([x, x, x], dim=3)[..., 80:160],
        lambda x: torch.cat([x, x], dim=2)[:, :, ::2],
        lambda x: x[:1, :1].expand_as(x),
        lambda x: x[:, :, :1].expand_as(x) if x is grad_out else x,
        lambda x: x[:1, :1, :1, :1].expand_as(x) if x is grad_out else x,
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.cat([x, x], dim=3)[..., 1:81],
    ):
        check_gradients(*map(rearranged, (q, k, v)), mask, grad_out=rearranged(grad_out))


def test_what_lies_past_the_ends_is_never_used():
    def framed(x):
        padded = torch.nn.functional.pad(x, (0, 24, 0, 200), value=torch.nan)
        return padded[..., : x.shape[-2], : x.shape[-1]]

    tensors, mask = operands(LONG, 203, 72), additive(patchy(LONG, 203), torch.bfloat16)
    grad_out = framed(torch.randn_like(tensors[0]))
    check_gradients(*map(framed, tensors), framed(mask), grad_out=grad_out)


@both_modes
def test_a_mask_of_over_two_billion_elements(ordered):
    length, tail = 47_000, 500
    tensors, grad_out = (
        operands(length, length, batch=1, heads=1),
        operands(length, 1, 64)[0][:1, :1],
    )
    mask = torch.zeros(length, length, dtype=torch.bool, device="cuda")
    mask[-tail:, -tail:] = patchy(tail, tail)
    with deterministic(ordered), trained():
        found = gradients(lambda *qkv: sdpa(*qkv, mask), tensors, grad_out)
    small = [each[:, :, -tail:] for each in (*tensors, grad_out)]
    expected = check_gradients(*small[:3], mask[-tail:, -tail:], grad_out=small[3])
    for whole, part in zip(found, expected, strict=True):
        assert not whole[:, :, :-tail].any()
        torch.testing.assert_close(whole[:, :, -tail:], part, atol=0.03, rtol=0.03)


@both_modes
@pytest.mark.parametrize("size", [64, 128, 256])
def test_thousands_of_launches_agree(size, ordered):
    """Scratch is full of NaN each time, so a term that was added to no stored one would show."""
    leaves = [each.requires_grad_() for each in operands(1000, 1000, size, heads=9)]
    mask, grad_out = patchy(2, 9, 1000, 1000), torch.randn_like(leaves[0])
    worst = torch.zeros((), device="cuda")
    with deterministic(ordered):
        expected = check_gradients(*leaves, mask, grad_out=grad_out)
        with trained():
            out = sdpa(*leaves, mask)
            for _ in range(1000):
                torch.full((size * 20_000,), torch.nan, device="cuda")
                found = torch.autograd.grad(out, leaves, grad_out, retain_graph=True)
                differences = [(a - b).abs().max() for a, b in zip(found, expected, strict=True)]
                worst = torch.stack([worst, *differences]).max()
    assert worst <= (0 if ordered else 2**-7 * expected[0].abs().max())


def test_a_broadcast_masks_gradient_repeats_bit_for_bit():
    inputs = [*operands(49, 49, 32, batch=600), torch.randn(4, 49, 49, device="cuda")]
    grad_out = torch.randn_like(inputs[0])
    with deterministic(), trained():
        runs = [gradients(sdpa, inputs, grad_out)[3] for _ in range(20)]
    assert all(torch.equal(run, runs[0]) for run in runs)


@both_modes
def test_an_infinite_gradient_reaches_every_result(ordered):
    """Loss scaling looks for it there."""
    inputs = [*operands(100, 100), torch.randn(4, 100, 100, device="cuda").bfloat16()]
    grad_out = torch.randn_like(inputs[0])
    grad_out[0, 0, 0, 0] = torch.inf
    with deterministic(ordered), trained():
        assert not any(each.isfinite().all() for each in gradients(sdpa, inputs, grad_out))


@both_families
@pytest.mark.parametrize("kind", ["bool", "additive", "causal", "dropout"])
def test_the_output_has_the_same_bits_with_and_without_gradients(kind, q_len):
    q, k, v = operands(q_len, 2100)
    masks = {"additive": additive(patchy(q_len, 2100), q.dtype), "causal": None}
    options = masks.get(kind, patchy(q_len, 2100)), 0.2 * (kind == "dropout"), kind == "causal"
    results = []
    with served("attention"):
        for query in (q, q.clone().requires_grad_()):
            torch.manual_seed(1)
            results.append(sdpa(query, k, v, *options))
    assert torch.equal(*results) and results[1].requires_grad


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(
    st.one_of(st.integers(1, 70), st.integers(1, 900)),
    st.one_of(st.integers(1, 300), st.integers(1, 3000)),
    st.sampled_from([40, 64, 96, 128, 192, 256]),
    st.sampled_from([(1, 1), (3, 3), (6, 2), (20, 1)]),
    st.sampled_from([torch.bfloat16, torch.float16]),
    st.sampled_from([1, 9]),
    st.booleans(),
)
def test_any_lengths(q_len, kv_len, size, heads, dtype, batch, ordered):
    torch.manual_seed(q_len)
    tensors = operands(q_len, kv_len, size, dtype, batch, *heads)
    with deterministic(ordered):
        check_gradients(*tensors, patchy(batch, 1, q_len, kv_len), slack=1e-4)
